"""--sampled_softmax: it learns what the whole softmax would, reports honestly, and keeps a fork's edits."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_same_run, column, fork_with, run, saved, train

from model import IGNORE
from parts.assembly import build_model
from parts.data.shards import Tokens
from parts.distributed import World
from parts.training.sampled_softmax import SampledSoftmax, can_be_sampled

IDS, CANDIDATES = 200, 48
ZIPF = 1 / torch.arange(1.0, IDS + 1) / (1 / torch.arange(1.0, IDS + 1)).sum()


def sampled_model(**settings):
    torch.manual_seed(0)
    shape = {"vocab_size": IDS, "block_size": 16, "n_layer": 1, "n_embd": 8, "tie_embeddings": False}
    model = build_model(shape | settings)
    text = Tokens([ZIPF.multinomial(50_000, True).numpy()], SimpleNamespace(vocab_size=IDS, boundary_id=None))
    cfg = SimpleNamespace(**shape, sampled_softmax=CANDIDATES)
    data = SimpleNamespace(cfg=cfg, train=[text], mixture=SimpleNamespace(shares=[1]), world=World(torch.device("cpu")))
    model.score_tokens = SampledSoftmax(model, data)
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


def test_the_head_always_gives_as_many_logits_however_many_targets_there_are():
    model, widths = sampled_model(), []
    model.head.register_forward_hook(lambda _, __, logits: widths.append(logits.size(-1)))
    targets = torch.arange(192).view(12, 16)
    targets[0], targets[1, ::2] = IGNORE, IGNORE
    losses = model.score_tokens(torch.randn(12, 16, 8), targets).loss
    assert set(widths) == {CANDIDATES} and torch.equal(losses > 0, targets != IGNORE)
    assert model.to_logits(torch.randn(8)).shape == (IDS,)


@pytest.mark.parametrize(
    ("edit", "allows_it"),
    [
        (lambda model, hidden: 5 * (model.head(hidden) / 5).tanh(), True),
        (lambda model, hidden: model.head(hidden) + torch.zeros(IDS), False),
        (lambda model, hidden: hidden @ model.head.weight.T, False),
        (lambda model, hidden: model.head(hidden).log_softmax(-1), False),
    ],
)
def test_it_knows_the_edits_that_need_all_the_logits(edit, allows_it):
    model = sampled_model()
    model.to_logits = lambda hidden: edit(model, hidden)
    assert can_be_sampled(model) == allows_it
    assert not can_be_sampled(sampled_model(z_loss=1e-4))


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


def test_a_forks_edit_trains_either_way(dataset, tmp_path):
    settings, logits = {"sampled_softmax": 64, "max_iters": 2}, "return self.head(hidden)"
    train(dataset, tmp_path / "stock", **settings)
    for name, edit in (("scaled", " * 3"), ("shifted", " + torch.linspace(0, 3, self.config.vocab_size)")):
        fork = fork_with(tmp_path / f"{name}_fork", [(logits, logits + edit)])
        said = train(dataset, tmp_path / name, root=fork, **settings).err
        assert ("not sampled" in said) == (name == "shifted")
        assert column(tmp_path / name, "loss") != pytest.approx(column(tmp_path / "stock", "loss"), rel=0.01)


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
