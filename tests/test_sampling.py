import copy
import json

import pytest
import torch
import transformers
from helpers import Process, randomised, run, train

from parts.assembly import build_model
from parts.checkpoint import load_model
from parts.fast_decoding import speed_up_decoding
from parts.generation import Generator
from parts.sampling import Sampler, Sampling, candidates


def probabilities(logits, **settings):
    ids, probs = candidates(logits, Sampling(**{"temperature": 1.0, "top_k": 0} | settings))
    return torch.zeros_like(logits).scatter(1, ids, probs)


def text_of(generator, count, stop_at_end=False):
    return "".join(texts[0] for texts in generator.stream(count, stop_at_end))


def test_filters_match_transformers():
    torch.manual_seed(0)
    expected = logits = 2 * torch.randn(50, 100)
    warpers = transformers.TemperatureLogitsWarper(0.7), transformers.TopKLogitsWarper(20)
    for warper in (*warpers, transformers.TopPLogitsWarper(0.9), transformers.MinPLogitsWarper(0.05)):
        expected = warper(None, expected)
    torch.testing.assert_close(
        probabilities(logits, temperature=0.7, top_k=20, top_p=0.9, min_p=0.05), expected.softmax(-1)
    )


def test_tail_free_cuts_where_the_curve_flattens():
    probs = torch.tensor([[0.4, 0.3, 0.2, 0.04, 0.03, 0.02, 0.01]])  # curvature 0, 0.06, 0.15, 0, 0 at the inner five
    assert probabilities(probs.log(), tail_free=0.9)[0].tolist() == pytest.approx([4 / 9, 3 / 9, 2 / 9, 0, 0, 0, 0])


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 1e-45}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
)
def test_the_extremes_are_greedy(settings):
    assert probabilities(torch.tensor([[1.0, 3.0, 2.0]]), **settings).tolist() == [[0, 1, 0]]


def test_draws_follow_the_probabilities_and_never_take_padding():
    logits = torch.tensor([[0.5, 0.3, 0.2, 99.0]]).log().expand(20_000, -1)
    drawn = Sampler(Sampling(temperature=1, top_k=999), 20_000, vocab_size=3, seed=0).draw(logits)
    assert (drawn.flatten().bincount() / 20_000).tolist() == pytest.approx([0.5, 0.3, 0.2], abs=0.015)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.4}, [0, 0, 0, 1, 0]),
        ({"presence_penalty": 1.5, "penalty_decay": 0.5}, [0, 1, 0, 0, 1]),
        ({"presence_penalty": 1.5, "penalty_decay": 0.1}, [0, 1, 0, 1, 0]),
    ],
)
def test_penalties(settings, expected):
    sampler = Sampler(Sampling(temperature=0, **settings), 1, 2, seed=0)
    assert [sampler.draw(torch.tensor([[1.0, 0.0]])).item() for _ in range(5)] == expected


def test_the_generator_equals_plain_greedy_decoding(trained):
    model, tokenizer = load_model(str(trained))
    ids = model.generate(torch.tensor([[1, *tokenizer.model.encode("A fox")]]), 20, temperature=0)[0].tolist()
    generator = Generator(model, tokenizer, Sampling(temperature=0))
    generator.ingest("A")
    generator.ingest(" fox")
    assert "A fox" + text_of(generator, 20) == tokenizer.model.decode(ids)


def test_state_can_be_stored_restored_and_reset(trained, tmp_path):
    model, tokenizer = load_model(str(trained))
    first, second = (Generator(model, tokenizer, Sampling(1.5, frequency_penalty=0.3), seed=seed) for seed in (1, 2))
    first.ingest("Old Tom")
    text_of(first, 10)
    torch.save(first.state(), tmp_path / "state.pt")
    second.restore(torch.load(tmp_path / "state.pt", weights_only=True))
    assert text_of(first, 80) == text_of(second, 80)
    greedy = Generator(model, tokenizer, Sampling(temperature=0, presence_penalty=1))
    text = text_of(greedy, 50)
    greedy.reset()
    assert text_of(greedy, 50) == text


def test_fast_linear_layers_equal_plain_ones(monkeypatch):
    monkeypatch.setattr("parts.fast_decoding._one_row_uses_one_core", lambda: True)
    model = randomised(build_model({"variants": "classic", "n_embd": 256, "n_layer": 1, "vocab_size": 515}))
    for int8, tolerance in ((False, 1e-4), (True, 0.04)):
        speed_up_decoding(fast := copy.deepcopy(model), int8)
        assert not isinstance(fast.head, torch.nn.Linear)
        for length in (1, 5, 40):
            tokens = torch.randint(515, (1, length))
            assert (fast.logits(tokens) - model.logits(tokens)).norm() < tolerance * model.logits(tokens).norm()


@pytest.mark.slow
@pytest.mark.parametrize("int8", [False, True])
def test_compiling_changes_no_sample(trained, int8):
    settings = {"ckpt": trained, "int8": int8, "temperature": 0, "max_new_tokens": 90, "stop_at_end": False}
    assert run("sample.py", **settings, compile=True).out == run("sample.py", **settings).out


def test_int8_costs_little_loss(trained):
    exact, rounded = (
        json.loads(run("evaluate.py", "--json", ckpt=trained, int8=int8).out)["loss"] for int8 in (False, True)
    )
    assert 0 < abs(exact - rounded) < 0.01


@pytest.mark.parametrize("prompt", ["", "1+1=", "123", "  \U0001f426\n", "The wren " * 50], ids=range(5))
def test_a_sample_is_the_prompt_its_continuation_and_a_newline(trained, prompt):
    generator = Generator(*load_model(str(trained)))
    generator.ingest(prompt)
    assert (
        run("sample.py", ckpt=trained, start=prompt, max_new_tokens=70).out
        == f"{prompt}{text_of(generator, 70, True)}\n"
    )


def test_several_samples_stop_at_their_own_ends(trained, tmp_path):
    (tmp_path / "prompt.txt").write_text("A fox")
    settings = {"ckpt": trained, "start": f"FILE:{tmp_path / 'prompt.txt'}", "num_samples": 3, "max_new_tokens": 600}
    samples = run("sample.py", **settings).out.split("-" * 40 + "\n")
    assert len(set(samples)) == 3 and all(sample.startswith("A fox") and len(sample) < 900 for sample in samples)
    assert all(len(sample) > 900 for sample in run("sample.py", **settings, stop_at_end=False).out.split("-" * 40))


def test_without_a_boundary_an_empty_prompt_is_a_newline(char_dataset, tmp_path):
    train(char_dataset, tmp_path)
    empty, newline = (run("sample.py", ckpt=tmp_path, start=start, max_new_tokens=50).out for start in ("", "\n"))
    assert empty == newline and len(empty) == 52
    assert not Process("sample.py", ckpt=tmp_path, start="\u4e2d").is_refused("U+4E2D").out


def test_interactive(trained):
    script = "/save\nA fox\n/restore\nA fox\n/reset\nOld Tom\n/quit\nnever read\n"
    output = run("sample.py", "--interactive", ckpt=trained, stdin=script, max_new_tokens=2).out
    first, second, third = output.splitlines()
    assert first == second and len(first) > len("A fox") and third.startswith("Old Tom")


def test_a_missing_checkpoint_is_named():
    Process("sample.py", ckpt="out/mistyped").is_refused("no checkpoint at out/mistyped")
