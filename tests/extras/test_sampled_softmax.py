"""--sampled_softmax: it learns what the whole softmax would, reports honestly, and keeps a fork's edits."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_same_run, column, fork_with, run, saved, start_training, stories, train, write_jsonl

from extras.sampled_softmax import CandidateSampler, why_head_cannot_be_sampled
from model import IGNORE
from parts.assembly import build_model
from parts.distributed import World
from parts.shards import Tokens

IDS, CANDIDATES = 200, 48
ZIPF = 1 / torch.arange(1.0, IDS + 1) / (1 / torch.arange(1.0, IDS + 1)).sum()


def sampled_model(**settings):
    torch.manual_seed(0)
    shape = {"vocab_size": IDS, "block_size": 16, "n_layer": 1, "n_embd": 8, "tie_embeddings": False}
    model = build_model(shape | settings)
    text = Tokens([ZIPF.multinomial(50_000, True).numpy()], SimpleNamespace(vocab_size=IDS, boundary_id=None))
    cfg = SimpleNamespace(**shape)
    data = SimpleNamespace(cfg=cfg, train=[text], mixture=SimpleNamespace(shares=[1]), world=World(torch.device("cpu")))
    model.sample_candidates = CandidateSampler(data, IDS, CANDIDATES)
    return model


def test_it_learns_the_true_probabilities_of_rare_ids_too_and_estimates_the_true_loss():
    model, hidden, losses = sampled_model(), torch.ones(2, 16, 8) / 8, []
    optimizer = torch.optim.Adam([model.head.weight])
    for step in range(1500):
        optimizer.param_groups[0]["lr"] = 0.06 * (1 - step / 1500)
        targets = ZIPF.multinomial(32, True).view(2, 16)
        output = model.train().score(hidden, targets)
        losses.append((output.loss.item(), model.eval().score(hidden, targets).loss.item()))
        optimizer.zero_grad()
        output.objective.backward()
        optimizer.step()
    learnt = model.to_logits(hidden[0, 0]).softmax(0).detach()
    for ids in (slice(0, 3), slice(3, 30), slice(30, 100), slice(100, None)):
        assert learnt[ids].sum().item() == pytest.approx(ZIPF[ids].sum().item(), rel=0.1)
    estimated, exact = np.mean(losses[-500:], axis=0)
    assert estimated == pytest.approx(exact, abs=0.03)


@pytest.mark.parametrize(("rows", "count"), [(2, CANDIDATES), (6, 84), (12, IDS)])
def test_the_candidates_hold_every_target_and_some_other_ids(rows, count):
    model, targets = sampled_model(), torch.arange(16 * rows).view(rows, 16)
    targets[0], targets[1, ::2] = IGNORE, IGNORE
    ids, chances, labels = model.sample_candidates(targets)
    is_scored = targets != IGNORE
    assert len(set(ids.tolist())) == len(ids) >= min(IDS, max(CANDIDATES, is_scored.sum() / 0.875))
    assert len(ids) <= count and torch.equal(ids[labels[is_scored]], targets[is_scored]) and (chances > 0).all()
    assert torch.equal(model.score_tokens(torch.randn(rows, 16, 8), targets).loss > 0, is_scored)


@pytest.mark.parametrize(
    ("edit", "allows_it"),
    [
        (lambda logits: 5 * (logits / 5).tanh(), True),
        (lambda logits: logits + torch.zeros(IDS), False),
        (lambda logits: logits.log_softmax(-1), False),
    ],
)
def test_it_knows_the_edits_that_need_all_the_logits(edit, allows_it):
    model = sampled_model()
    plain = model.to_logits
    model.to_logits = lambda *arguments: edit(plain(*arguments))
    assert (not why_head_cannot_be_sampled(model)) == allows_it
    assert "z_loss" in why_head_cannot_be_sampled(sampled_model(z_loss=1e-4))


def test_lora_on_conversations_is_refused_because_its_head_has_rows_of_its_own(trained, tmp_path):
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"prompt": tale, "completion": "Yes."} for tale in stories(30)])
    run("prepare.py", input=chats, out_dir=tmp_path / "data", tokenizer=trained)
    process = start_training(
        tmp_path / "data", tmp_path / "run", init_from=trained, variants="lora", sampled_softmax=64
    )
    process.is_refused("lora", "--sampled_softmax=0")


@pytest.mark.parametrize("z_loss", [0, 1e-4])
def test_a_budget_chooses_it_only_for_a_head_that_allows_it(tmp_path, z_loss):
    (tmp_path / "text.txt").write_text("".join(map(chr, range(0x4E00, 0x4E00 + 8192))) * 200, "utf-8")
    run("prepare.py", input=tmp_path / "text.txt", out_dir=tmp_path / "data", tokenizer="char", val_fraction=0)
    command = {"dataset": tmp_path / "data", "out_dir": tmp_path / "run", "device": "cpu", "stop_after": 1}
    run("train.py", **command, budget_minutes=0.5, z_loss=z_loss)
    assert saved(tmp_path / "run")["settings"]["sampled_softmax"] == (0 if z_loss else 1024)


def test_an_objective_sees_token_ids_as_its_targets(dataset, tmp_path):
    """No target has id 0, although some label does. So this objective is zero, unless it is given the labels."""
    fork = fork_with(tmp_path, [("objective = loss\n", "objective = loss * (targets == 0)\n")])
    train(dataset, tmp_path / "run", root=fork, sampled_softmax=64)
    assert column(tmp_path / "run", "grad_norm") == [0] * 12


def test_a_run_resumes_to_the_bit_costs_less_and_evaluates_exactly(dataset, tmp_path):
    settings = {"sampled_softmax": 64, "shift_windows": True, "eval_iters": 0}
    for name, stop in (("whole", 0), ("parts", 5), ("parts", 0)):
        train(dataset, tmp_path / name, **settings, stop_after=stop)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    score = json.loads(run("evaluate.py", ckpt=tmp_path / "whole" / "latest.pt", json=True, dtype="float32").out)
    assert column(tmp_path / "whole", "val_loss")[-1] == pytest.approx(score["loss"], rel=1e-4)

    train(dataset, tmp_path / "exact", **settings | {"sampled_softmax": 0})
    spared = 6 * 32 * (saved(tmp_path / "exact")["settings"]["vocab_size"] - 64) * 12 * 6 * 16
    assert column(tmp_path / "exact", "flops")[-1] - column(tmp_path / "whole", "flops")[-1] == spared


def test_an_edit_to_the_logits_trains_or_is_refused(dataset, tmp_path):
    settings, line = {"sampled_softmax": 64, "max_iters": 2}, "return logits\n"
    train(dataset, tmp_path / "stock", **settings)
    train(dataset, tmp_path / "scaled", root=fork_with(tmp_path / "a", [(line, "return logits * 3\n")]), **settings)
    assert column(tmp_path / "scaled", "loss") != pytest.approx(column(tmp_path / "stock", "loss"), rel=0.01)
    shifted = fork_with(tmp_path / "b", [(line, "return logits + torch.linspace(0, 3, self.config.vocab_size)\n")])
    start_training(dataset, tmp_path / "shifted", root=shifted, **settings).is_refused("--sampled_softmax=0")


@pytest.mark.parametrize("settings", [{"variants": "speedrun,mtp", "ngram_rows": 64}, {"fsdp": True}], ids=str)
def test_several_processes_learn_as_one_does(dataset, tmp_path, settings):
    for ranks in (1, 2):
        train(dataset, tmp_path / str(ranks), ranks=ranks, sampled_softmax=128, **settings)
    assert column(tmp_path / "2", "val_loss") == pytest.approx(column(tmp_path / "1", "val_loss"), rel=0.05)


@pytest.mark.slow
def test_compiling_changes_nothing(dataset, tmp_path):
    for name, compiled in (("plain", False), ("compiled", True)):
        train(dataset, tmp_path / name, sampled_softmax=64, compile=compiled, n_layer=1, max_iters=4)
    assert column(tmp_path / "compiled", "loss") == pytest.approx(column(tmp_path / "plain", "loss"), rel=1e-3)
