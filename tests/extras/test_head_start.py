"""--head_start: the starting weights know what they should, come from the training text alone, and are set once."""

import runpy
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_same_run, column, fork_with, open_data, run, saved, start_training, train

from extras.head_start import build_induction_circuit, give_head_start, token_features
from parts.assembly import build_model

SHAPE = {"n_layer": 2, "n_head": 3, "n_embd": 96, "tie_embeddings": False}
WITH_IT = SHAPE | {"head_start": True}


@pytest.mark.parametrize("settings", [{}, {"n_layer": 4, "n_kv_head": 1}, {"n_embd": 128, "n_head": 2}], ids=str)
@torch.no_grad()
def test_an_untrained_circuit_predicts_the_repeat_of_random_tokens(settings):
    model = build_model(SHAPE | {"vocab_size": 1000, "out_std": 0.0} | settings)
    build_induction_circuit(model)
    once = torch.stack([torch.randperm(1000)[:30] for _ in range(8)])
    twice = torch.cat([once, once], dim=1)
    is_right = (model(twice[:, :-1]).argmax(-1) == twice[:, 1:]).float()
    assert is_right[:, :29].mean() < 0.05 and is_right[:, 30:].mean() > 0.8


def test_tokens_with_the_same_neighbours_get_similar_features():
    # Each row keeps to one of four topics of ten ids. Ids 40 and up never occur.
    rng = np.random.default_rng(0)
    rows = 10 * rng.integers(4, size=(400, 1)) + rng.integers(10, size=(400, 32))
    as_input, as_output = token_features(rows, vocab_size=50_000, count=4)
    is_same_topic = torch.arange(40)[:, None] // 10 == torch.arange(40) // 10
    for other in (as_input, as_output):
        products = as_input[:40] @ other[:40].T
        assert products[is_same_topic].min() > products[~is_same_topic].max() + 1
    assert as_input.isfinite().all()


def test_it_learns_sooner_resumes_exactly_and_is_not_repeated(dataset, tmp_path):
    settings = {"max_iters": 8, "learning_rate": 0.002}
    train(dataset, tmp_path / "plain", **SHAPE, **settings)
    train(dataset, tmp_path / "whole", **WITH_IT, **settings)
    assert column(tmp_path / "whole", "val_loss")[-1] < column(tmp_path / "plain", "val_loss")[-1] - 0.2

    fork = fork_with(tmp_path, [])
    train(dataset, tmp_path / "parts", root=fork, **WITH_IT, **settings, stop_after=3)
    (fork / "extras" / "head_start.py").unlink()
    train(dataset, tmp_path / "parts", root=fork, **WITH_IT, **settings, resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("fsdp", [False, True])
def test_any_number_of_ranks_starts_from_the_same_weights(dataset, tmp_path, fsdp):
    train(dataset, tmp_path / "one", **WITH_IT, max_iters=2)
    train(dataset, tmp_path / "two", **WITH_IT, max_iters=2, ranks=2, fsdp=fsdp)
    assert column(tmp_path / "two", "loss") == pytest.approx(column(tmp_path / "one", "loss"), rel=1e-4)


def test_the_validation_text_changes_nothing(dataset):
    weights = []
    for has_validation in (True, False):
        data = open_data(dataset, block_size=16)
        if not has_validation:
            data.val = data.sources = None
        torch.manual_seed(0)
        model = build_model(SHAPE | {"vocab_size": 330})
        give_head_start(model, data)
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tie_embeddings": True}, "head_start is left out"),
        ({"n_embd": 48}, "leaves out the induction circuit"),
        ({"n_layer": 1}, "leaves out the induction circuit"),
        ({"qk_norm": True}, "leaves out the induction circuit"),
        ({"variants": "classic"}, "leaves out the induction circuit"),
    ],
    ids=str,
)
def test_what_a_model_cannot_have_is_left_out_and_named(dataset, tmp_path, settings, words):
    assert words in train(dataset, tmp_path, **WITH_IT | settings, max_iters=1).err


@pytest.mark.parametrize("variant", sorted(path.stem for path in ROOT.glob("variants/[!_]*.py")))
def test_every_variant_gets_finite_weights(domains, variant):
    model = build_model(SHAPE | {"vocab_size": 330, "n_source": 3, "variants": variant})
    give_head_start(model, open_data(domains, block_size=16))
    assert model(torch.arange(16)[None]).isfinite().all()


def test_only_a_budget_in_minutes_for_a_new_model_switches_it_on(dataset, trained, tmp_path):
    def has_head_start(**settings):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        printed = run("train.py", dataset=dataset, out_dir=tmp_path / "run", stop_after=1, **settings).err
        assert ("--head_start=True" in printed) == saved(tmp_path / "run")["settings"]["head_start"]
        return runpy.run_path(tmp_path / "run" / "config.py")["head_start"]

    assert has_head_start(budget_minutes=1)
    assert not has_head_start(budget_minutes=1, head_start=False)
    assert not has_head_start(budget_minutes=1, tie_embeddings=True)
    assert not has_head_start(budget_minutes=1, init_from=trained)
    assert not has_head_start(budget_flops=1e10)
    start_training(dataset, tmp_path / "tuned", "--head_start", init_from=trained).is_refused("head_start")
