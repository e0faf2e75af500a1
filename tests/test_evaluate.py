import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from helpers import Process, run, saved, stories, train, write_jsonl, write_text

from parts.assembly import build_model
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


def test_the_training_text_is_recognised_in_any_format(trained, tmp_path):
    part = write_jsonl(tmp_path / "a.jsonl", [{"body": text} for text in stories(400)[100:200]])
    said = run("evaluate.py", ckpt=trained, input=part).err
    assert "was trained on this text" in said and "as jsonl: documents from body" in said
    assert (
        "was trained on"
        not in run("evaluate.py", ckpt=trained, input=write_text(tmp_path / "b.txt", stories(99, 1))).err
    )


@pytest.mark.parametrize("settings", [{}, {"variants": "ssm", "window": 8}, {"variants": "classic"}], ids=str)
def test_a_model_is_scored_beyond_its_context_if_it_can_be(dataset, tmp_path, settings):
    train(dataset, tmp_path / "run", max_iters=4, **settings)
    (tmp_path / "a.txt").write_text(" ".join(stories(3, 5)))
    process = Process("evaluate.py", "--json", ckpt=tmp_path / "run", input=tmp_path / "a.txt", block_size=512)
    if settings.get("variants") == "classic":
        process.is_refused("made for 16 positions")
        return
    stored, tokenizer = saved(tmp_path / "run"), load_model(str(tmp_path / "run"))[1]
    ids = torch.tensor([1, *tokenizer.encode(" ".join(stories(3, 5))), 1])
    loss = F.cross_entropy(
        build_model(stored["settings"] | {"block_size": 512}, stored["model"])(ids[None, :-1])[0], ids[1:]
    )
    assert len(ids) > 64 and json.loads(process.succeeds().out)["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_a_dataset_that_was_prepared_anew_is_not_scored_as_the_runs_own(dataset, tmp_path):
    train(data := shutil.copytree(dataset, tmp_path / "data"), tmp_path / "run", max_iters=1)
    run(
        "prepare.py",
        "--overwrite",
        input=write_text(tmp_path / "a.txt", stories(99, 3)),
        out_dir=data,
        tokenizer=dataset,
    )
    Process("evaluate.py", ckpt=tmp_path / "run").is_refused("no longer holds", "--dataset")
    run("evaluate.py", ckpt=tmp_path / "run", dataset=data)
    Process("evaluate.py", ckpt=tmp_path / "run", limit=5).is_refused("--limit has no effect without --tasks")


def test_the_training_text_of_a_fine_tunes_base_is_recognised(trained, corpus, domains, tmp_path):
    tuned = trained
    for name in ("once", "twice"):
        run("train.py", init_from=tuned, dataset=f"{domains}:maths", out_dir=(tuned := tmp_path / name), max_iters=1)
    assert "was trained on this text" in run("evaluate.py", ckpt=tuned, input=corpus).err
