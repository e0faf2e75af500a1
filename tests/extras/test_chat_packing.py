"""Conversations from shards to batches and scores."""

import json
import shutil
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Process, column, metrics, open_data, run, saved, stories, train, wait_until, write_jsonl

from model import IGNORE
from parts.batches import Batch
from parts.checkpoint import load_model
from parts.datasets import open_dataset
from parts.errors import UserError

PAIRS = [(f"What about {n}?", text[: 5 + n % 40].strip()) for n, text in enumerate(stories(120))]


def messages(*said, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(said)]
    return [{"role": "system", "content": system}, *turns] if system else turns


# Each opening prompt begins two conversations, one of them with a system turn and a second exchange.
CHATS = [messages(*pair) for pair in PAIRS] + [
    messages(*pair, "And?", "No more.", system="Be brief.") for pair in PAIRS
]


@pytest.fixture(scope="module")
def chats(tmp_path_factory, dataset):
    folder = tmp_path_factory.mktemp("chats")
    source = write_jsonl(folder / "chats.jsonl", [{"messages": chat} for chat in CHATS])
    process = run(
        "prepare.py", input=source, out_dir=folder / "d", tokenizer=dataset, val_fraction=0.1, shard_tokens=999
    )
    assert "conversations from messages" in process.err and "conversations," in process.out
    return folder / "d"


def opened(dataset, rank=0, size=1, **settings):
    return open_data(dataset, rank, size, **{"batch_size": 1} | settings)


def spelt(tokenizer, ids):
    """With | for the boundary and $ for the end token."""
    return b"".join({1: b"|", 2: b"$"}.get(index) or tokenizer.pieces[index] for index in ids).decode()


def rendered(chat):
    return "|" + "".join(f" {turn['role']}\n{turn['content']}$" for turn in chat)


def test_an_epoch_shows_each_conversation_once_and_scores_only_replies(chats):
    data, seen = opened(chats, block_size=256, epochs=1), []
    for step in range(data.cfg.max_iters):
        (batch,) = data.read_step(step)
        tokens, targets = batch.tokens[0].tolist(), batch.targets[0].tolist()
        assert all(target in (IGNORE, token) for token, target in zip(tokens[1:], targets, strict=False))
        before, *texts = spelt(data.tokenizer, [*tokens, max(0, targets[-1])]).split("|")
        here = [next(chat for chat in CHATS if rendered(chat) == "|" + text) for text in texts]
        replies = "".join(f"{turn['content']}$" for chat in here for turn in chat if turn["role"] == "assistant")
        assert before == "" and spelt(data.tokenizer, [t for t in targets if t != IGNORE]) == replies
        seen += here
    meta = json.loads((chats / "meta.json").read_text())
    assert meta["format"] == 2 and len(seen) == len(set(map(rendered, seen))) == meta["splits"]["train"]["documents"]
    held_out = [chat for chat in CHATS if chat not in seen]
    assert held_out and not {chat[-2]["content"] for chat in held_out if len(chat) == 2} & {
        t["content"] for chat in seen for t in chat
    }
    padding = 1 - meta["splits"]["train"]["tokens"] / (data.cfg.max_iters * 257)
    assert padding < 0.05 and f"{padding:.1%} padding" in data.describe()[0]


@pytest.mark.parametrize("length", [1, 8, 25, 60])
@pytest.mark.parametrize("packed", [True, False])
def test_every_reply_token_is_scored_once_and_after_its_own_context_however_short_the_window(chats, length, packed):
    (source,) = open_dataset(str(chats))[1]

    def scored(length, packed):
        """Each target, with the token before it."""
        windows = source.val.in_windows(length, packed)
        batches = [
            Batch.of(windows.read(np.array([at]), length + 1), np.zeros(1)) for at in range(0, windows.targets, length)
        ]
        pairs = [pair for b in batches for pair in zip(b.tokens[0].tolist(), b.targets[0].tolist(), strict=True)]
        return [pair for pair in pairs if pair[1] != IGNORE]

    whole = scored(999, packed=False)
    assert sorted(scored(length, packed)) == sorted(whole) and len(whole) == source.val.scored
    assert "take several windows" in source.val.in_windows(length, packed).describe()


def test_a_later_window_of_a_long_reply_keeps_half_its_length_as_context(chats):
    windows = open_dataset(str(chats))[1][0].train.in_windows(16, packed=False)
    assert all(first - begin >= 8 for begin, first, _ in windows.pieces) and len(windows.pieces) > 400


def test_by_default_the_context_follows_the_conversations_and_all_tokens_are_counted(dataset, tmp_path):
    records = [{"prompt": tale, "completion": " ".join(stories(5, n))} for n, tale in enumerate(stories(30))]
    source = write_jsonl(tmp_path / "a.jsonl", records)
    run("prepare.py", input=source, out_dir=tmp_path / "data", tokenizer=dataset, val_fraction=0.1)
    small = {"n_layer": 1, "n_embd": 16, "max_iters": 2, "log_interval": 1, "out_dir": tmp_path / "run"}
    for stop in (1, 0):
        run("train.py", dataset=tmp_path / "data", **small, stop_after=stop)
    settings, last = saved(tmp_path / "run")["settings"], metrics(tmp_path / "run")[-1]
    assert (settings["block_size"], settings["batch_size"]) == (1024, 2)
    assert last["tokens"] == 2 * 2 * 1024 and 0.3 * last["tokens"] < last["scored_tokens"] < 0.9 * last["tokens"]
    results = [run("evaluate.py", "--json", ckpt=tmp_path / "run", input=source, block_size=n).out for n in (40, 2048)]
    assert len({(json.loads(result)["tokens"], json.loads(result)["bytes"]) for result in results}) == 1


def test_a_blend_with_text_is_the_same_for_any_number_of_processes(chats, dataset):
    blend, settings = {str(chats): 1, str(dataset): 1}, {"block_size": 128, "batch_size": 6}
    (whole,) = opened(blend, **settings).read_step(7)
    parts = [opened(blend, rank, 3, **settings).read_step(7)[0] for rank in range(3)]
    assert all(torch.equal(part.targets, whole.targets[rank::3]) for rank, part in enumerate(parts))
    assert (whole.targets == IGNORE).any(1).tolist() == [True] * 3 + [False] * 3


def test_evaluation_scores_each_conversations_replies_alone(chats, tmp_path):
    train(chats, tmp_path / "run", block_size=128, max_iters=20, eval_interval=0, eval_iters=0)
    stored = json.loads(run("evaluate.py", "--json", ckpt=tmp_path / "run").out)
    assert stored["loss"] == pytest.approx(column(tmp_path / "run", "val_loss")[-1], rel=1e-5)
    assert stored["bits_per_byte"] == pytest.approx(column(tmp_path / "run", "val_bits_per_byte")[-1], rel=1e-5)
    assert saved(tmp_path / "run")["data"]["conversations"]

    model, tokenizer = load_model(str(tmp_path / "run"))
    pairs, losses = [("Who?", "The wren"), ("Is </s> a token?", "A fox hid two apples.")], []
    for question, answer in pairs:
        asked = [1, *tokenizer.model.encode(f"user\n{question}"), 2]
        ids = torch.tensor([*asked, *tokenizer.model.encode(f"assistant\n{answer}"), 2])
        start = len(asked) + len(tokenizer.model.encode("assistant\n"))
        with torch.no_grad():
            losses += F.cross_entropy(model.logits(ids[None, :-1])[0], ids[1:], reduction="none")[start - 1 :].tolist()
    path = write_jsonl(tmp_path / "new.jsonl", [{"question": q, "answer": a} for q, a in pairs])
    result = json.loads(run("evaluate.py", "--json", ckpt=tmp_path / "run", input=path).out)
    assert (result["tokens"], result["bytes"]) == (len(losses), sum(len(answer) for _, answer in pairs))
    assert result["loss"] == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.slow
def test_a_killed_prepare_and_several_workers_give_the_same_files(chats, tmp_path):
    records = [{"prompt": f"{q} {n}", "completion": a} for n in range(12) for q, a in PAIRS]
    settings = {"input": write_jsonl(tmp_path / "a.jsonl", records), "tokenizer": chats, "shard_tokens": 2000}
    run("prepare.py", **settings, out_dir=tmp_path / "whole", workers=2)
    process = Process("prepare.py", **settings, out_dir=tmp_path / "parts")
    wait_until((tmp_path / "parts" / ".partial" / "train_00003.bin").exists)
    process.send(signal.SIGKILL).wait()
    assert "continuing" in run("prepare.py", **settings, out_dir=tmp_path / "parts").err
    for path in (tmp_path / "whole").iterdir():
        assert path.read_bytes() == (tmp_path / "parts" / path.name).read_bytes()


def test_a_damaged_list_of_replies_is_named(chats, tmp_path):
    path = shutil.copytree(chats, tmp_path / "d") / "train_00000.replies"
    path.write_bytes(bytes(64) + path.read_bytes()[64:])
    with pytest.raises(UserError, match="train_00000.replies is missing or damaged"):
        opened(tmp_path / "d")
