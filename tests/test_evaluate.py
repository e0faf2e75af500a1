import json

import pytest
import torch
import torch.nn.functional as F
from helpers import Process, run, saved, stories, write_jsonl, write_text

from parts.checkpoint import load_model


def test_a_stride_gives_each_token_more_context_and_still_counts_it_once(trained, tmp_path):
    model, tokenizer = load_model(str(trained))
    ids = torch.tensor([1] + [token for text in stories(3, 5) for token in [*tokenizer.model.encode(text), 1]])
    losses = []
    for target in range(1, len(ids)):
        start = max(0, -((20 - target) // 7)) * 7  # of the first window of 20 that reaches it
        with torch.no_grad():
            losses.append(F.cross_entropy(model.logits(ids[None, start:target])[0, -1], ids[target]).item())
    text = write_text(tmp_path / "a.txt", stories(3, 5))
    result = json.loads(run("evaluate.py", "--json", ckpt=trained, input=text, block_size=20, stride=7).out)
    assert result["tokens"] == len(losses) and result["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)
    assert (result["checkpoint"], result["step"]) == (str(trained / "best.pt"), saved(trained, "best.pt")["step"])
    Process("evaluate.py", ckpt=trained, block_size=33).is_refused("at most the model's 32")


def test_the_training_text_is_recognised_in_any_format(trained, tmp_path):
    part = write_jsonl(tmp_path / "a.jsonl", [{"body": text} for text in stories(400)[100:200]])
    said = run("evaluate.py", ckpt=trained, input=part).err
    assert "was trained on this text" in said and "as jsonl: documents from body" in said
    assert (
        "was trained on"
        not in run("evaluate.py", ckpt=trained, input=write_text(tmp_path / "b.txt", stories(99, 1))).err
    )
