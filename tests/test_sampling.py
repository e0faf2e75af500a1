import os
import random
import subprocess
import sys

import pytest
import torch
import transformers
from helpers import ROOT, Process, randomised, run, stories, train

from model import Cache
from parts.assembly import build_model
from parts.checkpoint import load_model
from parts.errors import UserError
from parts.generation import Generator
from parts.sampling import Sampler, Sampling, candidates
from parts.tokenizer import load_tokenizer
from parts.vocabulary import train_bpe


def probabilities(logits, **settings):
    ids, probs = candidates(logits, Sampling(**{"temperature": 1.0, "top_k": 0} | settings))
    return torch.zeros_like(logits).scatter(1, ids, probs)


def text_of(generator, count, stop_at_end=False):
    return "".join(texts[0] for texts in generator.stream(count, stop_at_end))


@pytest.fixture(scope="module")
def tokenizer(trained):
    return load_model(str(trained))[1]


def untrained(tokenizer, **settings):
    return randomised(build_model({"n_embd": 32, "n_layer": 2, "vocab_size": tokenizer.vocab_size} | settings))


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


def test_sampling_goes_through_to_logits(tokenizer):
    model = untrained(tokenizer)
    only_x = 1e4 * (torch.arange(tokenizer.vocab_size) == tokenizer.pieces.index(b"x"))
    model.to_logits = lambda hidden: model.head(hidden) + only_x
    assert text_of(Generator(model, tokenizer), 21) == "x" * 21


@pytest.mark.parametrize("prompt", ["", "123", "  \U0001f426\n", "The wren " * 50], ids=range(4))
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


def test_a_pipe_is_utf8_whatever_the_consoles_encoding(trained):
    command = [sys.executable, ROOT / "sample.py", "--interactive", f"--ckpt={trained}", "--max_new_tokens=0"]
    lines = "\ufeffcaf\u00e9 \u4e2d\n".encode() + b"caf\xe9\nA fox\n"
    done = subprocess.run(command, input=lines, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert (
        done.stdout.decode() == "caf\u00e9 \u4e2d\nA fox\n" and b"error: the prompt is not valid UTF-8" in done.stderr
    )


def test_a_missing_checkpoint_is_named():
    Process("sample.py", ckpt="out/mistyped").is_refused("no checkpoint at out/mistyped")


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_an_error(temperature, fault):
    with pytest.raises(UserError, match="not finite"):
        Sampler(Sampling(temperature), 2, 3, seed=0).draw(torch.tensor([[1.0, 2.0, 3.0], [1.0, fault, 3.0]]))


def test_a_state_stored_by_a_release_goes_on_as_it_did_there():
    model, tokenizer = load_model(str(ROOT / "tests/format1/run"))
    state = {
        "tokens": torch.tensor([[1, *tokenizer.encode("A fox").tolist()]]),
        "decoders": [(False, [])],
        "penalties": (torch.zeros(1, tokenizer.vocab_size), torch.ones(1, tokenizer.vocab_size)),
        "random": torch.Generator().manual_seed(5).get_state(),
        "ends_in_prompt": False,
    }
    generator = Generator(model, tokenizer, Sampling(top_k=20, frequency_penalty=0.2, penalty_decay=0.9))
    generator.restore(state)
    assert text_of(generator, 40) == "i.sm ld and T\n\na  ast  Thhetheeld.tendtmte an the a"


def test_the_cache_grows_with_the_text_and_changes_no_token(tokenizer):
    model = untrained(tokenizer, n_layer=1, block_size=16, max_context=2**15)  # as after a fine-tune on short rows
    capacities = set()
    model.blocks[0].register_forward_pre_hook(lambda block, inputs: capacities.add(inputs[1].cache.capacity))
    generator = Generator(model, tokenizer, Sampling(temperature=0))
    for _ in range(3):
        text_of(generator, 50)
    assert capacities == {64, 128, 256}
    model.blocks[0]._forward_pre_hooks.clear()
    assert torch.equal(generator.state()["tokens"], model.generate(torch.tensor([[1]]), 150, temperature=0))


RECURRENT = [{"variants": "ssm"}, {"variants": "oscillators", "specialists": True}]


@pytest.mark.parametrize("settings", RECURRENT, ids=str)
@torch.no_grad()
def test_a_recurrent_layer_can_start_again_but_takes_no_token_back(tokenizer, settings):
    model, cache, tokens = untrained(tokenizer, **settings), Cache(20), torch.randint(300, (2, 20))
    for piece in tokens.split([9, 1, 10], dim=1):
        model.logits(piece, cache)
    for length in (19, 1):
        cache.length = length
        with pytest.raises(ValueError, match="cannot take tokens back"):
            model.logits(tokens[:, length:], cache)
    cache.length = 0
    again = [model.logits(piece, cache) for piece in tokens.split(10, dim=1)]
    torch.testing.assert_close(torch.cat(again, dim=1), model.logits(tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("settings", [{}, *RECURRENT], ids=str)
def test_whatever_came_before_the_next_token_is_that_of_plain_decoding(tokenizer, settings):
    model, rng = untrained(tokenizer, block_size=24, **settings), random.Random(0)
    generator, drawn_from = Generator(model, tokenizer, Sampling(temperature=1), rows=2), []
    model.to_logits = lambda hidden: drawn_from.append(model.head(hidden)) or drawn_from[-1]
    places = [generator.state()]

    def interrupt():
        with model.blocks[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            text_of(generator, 1)

    actions = [generator.reset, interrupt, lambda: generator.restore(rng.choice(places))]
    actions += [lambda: generator.ingest(rng.choice(["A fox", " found ", " ", "The wren " * 9])), lambda: None] * 2
    for _ in range(60):
        rng.choice(actions)()
        text_of(generator, rng.randint(1, 3))
        places.append(generator.state())
        cached = drawn_from[-1][:, -1]
        torch.testing.assert_close(cached, model.logits(places[-1]["tokens"][:, :-1])[:, -1], atol=1e-4, rtol=0)


def test_a_prompts_last_space_is_healed(trained):
    model, tokenizer = load_model(str(trained))
    spaced, bare = (Generator(model, tokenizer, Sampling(temperature=0)) for _ in range(2))
    bare.ingest("A fox found")
    expected = "A fox found" + text_of(bare, 12)
    spaced.ingest("A fox found ")
    assert text_of(spaced, 0) == ""
    spaced.restore(spaced.state())
    assert "A fox found " + text_of(spaced, 12) == expected
    assert torch.equal(spaced.state()["tokens"], bare.state()["tokens"])
    assert run("sample.py", ckpt=trained, start="A fox found ", temperature=0, max_new_tokens=12).out == expected + "\n"


@pytest.mark.parametrize("prompt", [" ", "a ", "a  ", "if x:\n    ", "a\n        ", "caf\u00e9 "])
def test_healing_keeps_the_text_as_typed_in_every_row(prompt):
    tokenizer = train_bpe(stories(50) + ["if x:\n    the\n        return 1\n"] * 30, 330)
    generator = Generator(untrained(tokenizer), tokenizer, Sampling(temperature=5, top_k=0), rows=20)
    generator.ingest(prompt)
    texts = ["".join(row) for row in zip(*generator.stream(1), strict=True)]
    assert [tokenizer.decode(row) for row in generator.state()["tokens"].tolist()] == [prompt + text for text in texts]
    assert len(set(texts)) > 1


@pytest.mark.parametrize("begins_with_boundary", [True, False])
def test_a_prompt_begins_as_the_model_was_trained(tokenizer, begins_with_boundary):
    state = tokenizer.state()
    state["usage"]["begins_with_boundary"] = begins_with_boundary
    generator = Generator(untrained(tokenizer), load_tokenizer(**state))
    generator.ingest("A fox")
    assert generator.state()["tokens"].tolist() == [[1] * begins_with_boundary + tokenizer.encode("A fox").tolist()]
    generator.reset()
    text_of(generator, 1)
    assert generator.state()["tokens"][0, :-1].tolist() == [1]  # with no prompt, there is nothing else to go on from


def test_a_prompt_can_mean_special_tokens(trained):
    model, tokenizer = load_model(str(trained))
    generator = Generator(model, tokenizer)
    generator.ingest("<s>A fox</s>", special_tokens=True)
    assert generator.state()["tokens"].tolist() == [[1, *tokenizer.encode("A fox"), 2]]
    assert "add --special_tokens" in run("sample.py", ckpt=trained, start="<s>A", max_new_tokens=1).err
    meant = run("sample.py", "--special_tokens", ckpt=trained, start="<s>A", max_new_tokens=30).out
    assert meant == "<s>" + run("sample.py", ckpt=trained, start="A", max_new_tokens=30).out


def test_nanogpts_flags_name_the_model(trained):
    ours = run("sample.py", ckpt=trained, max_new_tokens=9).out
    assert run("sample.py", out_dir=trained, init_from="resume", max_new_tokens=9).out == ours
    Process("sample.py", init_from="out/mine").is_refused("--ckpt=out/mine")
    Process("sample.py", init_from="gpt2-xl", ckpt=trained).is_refused("openai-community/gpt2-xl", str(trained))


def test_a_terminal_gets_no_escape_sequences_and_a_pipe_gets_them_all(trained, tmp_path):
    pty = pytest.importorskip("pty")
    saved = torch.load(trained / "best.pt", weights_only=True)
    escape = load_model(str(trained))[1].pieces.index(b"\x1b")
    saved["model"]["embedding.weight"][:, 0] = 100  # every final state is now the first axis,
    saved["model"]["embedding.weight"][escape, 0] = 200  # along which this token lies furthest
    saved.pop("probe", None)
    torch.save(saved, tmp_path / "escapes.pt")
    settings = [f"--ckpt={tmp_path / 'escapes.pt'}", "--max_new_tokens=3", "--num_samples=2"]
    assert run("sample.py", *settings).out.count("\x1b") == 6
    screen, terminal = pty.openpty()
    subprocess.run([sys.executable, ROOT / "sample.py", *settings], stdout=terminal, check=True)
    shown = os.read(screen, 4096)
    os.close(screen), os.close(terminal)
    assert b"\x1b" not in shown and shown.count(rb"\x1b") == 6


def test_a_long_prompt_is_not_copied_for_each_sample(trained):
    generator = Generator(*load_model(str(trained)), rows=512)
    with torch.profiler.profile(profile_memory=True) as profile:
        generator.ingest("The wren found a red ball. " * 4000)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 10**6
