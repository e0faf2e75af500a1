"""What must hold for every file in variants/, a new one too: alone, and in stacks."""

import importlib
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from helpers import assert_close_runs, assert_same_run, column, open_data, randomised, start_training, train

from model import Cache
from parts.assembly import all_variants, build_model
from parts.checks import ModelChecks

# Settings that reach more of a variant's code than its defaults do.
OPTIONS = {
    "latent": {"d_query_latent": 8, "n_kv_head": 1, "window": 7, "qk_norm": True},
    "oscillators": dict.fromkeys(("rings", "controllers", "specialists", "fractal_seed"), True),
    "speedrun": {"ngram_rows": 512},
    "classic": {"positions": "sinusoidal"},
}


# Those that are added to a trained model have tests of their own.
NAMES = [n for n in all_variants() if not hasattr(importlib.import_module(f"variants.{n}"), "ADDED_TO_TRAINED_MODEL")]


def conflicts(name):
    return getattr(importlib.import_module(f"variants.{name}"), "CONFLICTS", {})


def stack(names):
    """Each of `names` that combines with the earlier ones."""
    chosen = []
    for name in names:
        if not any(other in conflicts(name) or name in conflicts(other) for other in chosen):
            chosen.append(name)
    return {"variants": ",".join(chosen)} | {
        key: value for name in chosen for key, value in OPTIONS.get(name, {}).items()
    }


CASES = [{"variants": name} for name in NAMES] + [stack([name]) for name in NAMES if name in OPTIONS]
STACKS = [stack(NAMES), stack(sorted(NAMES, key=lambda name: not conflicts(name)))]  # between them, every variant
CASES += STACKS


@pytest.fixture(params=CASES, ids=lambda case: case["variants"] + "+" * (len(case) > 1))
def case(request):
    return request.param


@pytest.fixture(params=STACKS, ids=lambda case: case["variants"])
def stacked(request):
    return request.param


def small(case, **settings):
    torch.manual_seed(0)
    return build_model(
        {"vocab_size": 64, "n_source": 2, "block_size": 80, "n_layer": 2, "n_head": 2, "n_embd": 32} | case | settings
    )


def batch(length=16):
    ids = torch.randint(64, (2, length + 1))
    return ids[:, :-1], ids[:, 1:], torch.tensor([0, 1])


@torch.no_grad()
def test_no_token_sees_the_future_or_another_row(case):
    model, tokens = randomised(small(case)), batch(80)[0]
    changed = (tokens + 1) % 64
    changed[0, :30] = tokens[0, :30]
    for mode in (model.train, model.eval):
        before, after = mode().logits(tokens), model.logits(changed)
        torch.testing.assert_close(before[0, :30], after[0, :30], atol=1e-5, rtol=0)
        assert not torch.allclose(before[0, 30], after[0, 30])


@torch.no_grad()
def test_cached_decoding_equals_uncached(case):
    model, tokens, cache = randomised(small(case)), batch(80)[0], Cache(80)
    pieces = [model.logits(piece, cache) for piece in tokens.split([3, 1, 1, 66, 1, 8], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), model.logits(tokens), atol=1e-4, rtol=0)


def test_it_passes_the_checks_that_training_makes(case, domains):
    model, data = randomised(small(case, vocab_size=330, n_source=3)), open_data(domains, block_size=80)
    checks = ModelChecks(model, lambda net, batch: net(*batch), data, torch.autocast("cpu", enabled=False))
    checks.check_before_training(check_causal=True)


def trained_on_one_batch(model, steps, bf16=False):
    """The last output, and the weights that got a gradient in the first steps."""
    inputs, optimizer, reached = batch(40), torch.optim.Adam(model.parameters(), 0.005), set()
    for step in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            output = model(*inputs)
        output.objective.backward()
        optimizer.step()
        reached |= {name for name, weight in model.named_parameters() if step < 5 and weight.grad.any()}
    return output, reached


@pytest.mark.parametrize("bf16", [False, True])
def test_every_parameter_gets_a_gradient(case, bf16):
    model = small(case, activation_checkpointing=bf16)
    assert trained_on_one_batch(model, 5, bf16)[1] == {name for name, _ in model.named_parameters()}


@pytest.mark.slow
def test_a_batch_is_overfitted(stacked):
    assert trained_on_one_batch(small(stacked), 120)[0].accuracy > 0.95


@pytest.mark.slow
def test_in_bf16_the_model_is_one_graph(stacked):
    assert_one_graph(small(stacked, activation_checkpointing=True))


@pytest.mark.parametrize(
    "settings", [{}, {"window": 7, "n_kv_head": 1, "z_loss": 0.1, "activation_checkpointing": True}]
)
def test_so_is_the_plain_model(settings):
    assert_one_graph(small(settings))


def assert_one_graph(model):
    torch.compiler.reset()
    inputs, graphs = batch(), []
    compiled = torch.compile(
        model, fullgraph=True, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph
    )
    with torch.autocast("cpu", torch.bfloat16):
        with mock.patch("model._fastest_kernel", nullcontext):  # A compiled model always leaves the kernel to torch.
            expected = model(*inputs)
        torch.testing.assert_close(compiled(*inputs), expected)
        compiled(*batch())
    assert len(graphs) == 1


def test_built_on_meta_and_initialised_afterwards_it_starts_alike(case):
    with torch.device("meta"):
        late = small(case)
    try:
        late.init_weights()
    except AttributeError:
        pytest.skip("a module of this variant has no reset_parameters, which only building on meta needs")
    usual = small(case)
    assert late.head.weight is late.embedding.weight
    torch.testing.assert_close(dict(late.named_buffers()), dict(usual.named_buffers()))
    for (name, one), other in zip(late.named_parameters(), usual.parameters(), strict=True):
        assert torch.equal(one, other) or 0.5 < one.std() / other.std() < 2, name


def test_resume_is_exact_and_two_ranks_equal_one(stacked, domains, tmp_path):
    settings = stacked | {"max_iters": 6, "eval_interval": 0}
    for name, stop in (("whole", 0), ("parts", 3), ("parts", 0)):
        train(domains, tmp_path / name, **settings, stop_after=stop)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    train(domains, tmp_path / "ranks", **settings, ranks=2)
    assert_close_runs(tmp_path / "whole", tmp_path / "ranks")


@pytest.mark.slow
def test_compiled_equals_eager():
    """Of all the variants this takes ten minutes, so it is left to make gpu-check."""
    torch.compiler.reset()
    model, inputs = randomised(small(stack(["speedrun"]), n_layer=1)).train(), batch()
    outputs = [net(*inputs) for net in (model, torch.compile(model, dynamic=False))]
    results = [(o.objective, o.terms, torch.autograd.grad(o.objective, list(model.parameters()))) for o in outputs]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_mistakes_are_refused_by_name(dataset, tmp_path):
    start_training(dataset, tmp_path, variants="no_such").is_refused("no variant no_such")
    for name in all_variants():
        for other in set(conflicts(name)) & set(all_variants()):
            start_training(dataset, tmp_path, variants=f"{other},{name}").is_refused(name, other, "cannot be combined")


def test_extra_terms_are_logged_apart_from_the_loss(dataset, tmp_path):
    train(dataset, tmp_path / "plain")
    train(dataset, tmp_path / "extra", z_loss=0.1, logit_penalty=0.1)
    plain, extra = (column(tmp_path / name, "loss") for name in ("plain", "extra"))
    assert plain[0] == extra[0] and plain[-1] != extra[-1]
    assert len(column(tmp_path / "extra", "z_loss")) == len(column(tmp_path / "extra", "logit_penalty")) == 12
