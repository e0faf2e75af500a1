"""Decoding with fixed shapes. Without a GPU, a CUDA graph is stood in for by a list of operations that is run again."""

import contextlib
import copy
import json

import pytest
import torch
from helpers import randomised, run
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from extras.fast_decoding import speed_up_decoding
from parts.assembly import all_variants, build_model, import_variants
from parts.errors import UserError
from parts.generation import Generator
from parts.sampling import Sampling
from parts.tokenizer import Characters

TOKENIZER = Characters(json.dumps(["", *map(chr, range(32, 127))]).encode())
SHAPE = {"n_layer": 2, "n_embd": 32, "n_kv_head": 2, "block_size": 40, "vocab_size": 96, "n_source": 2}
VARIANTS = [name for name in all_variants() if not hasattr(import_variants(name)[0], "ADDED_TO_TRAINED_MODEL")]


class Recording(TorchDispatchMode):
    """As with a CUDA graph, a replay runs no Python, and reads and writes the memory that the recording did."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        Recording.replays += 1
        with torch.autocast("cpu", enabled=False):
            for operation, args, kwargs, result in self.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setattr("extras.fast_decoding._has_graphs", lambda device: True)
    for name in ("device", "stream", "Stream", "synchronize", "get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Recording)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream: graph)
    monkeypatch.setattr(Recording, "replays", 0)


def session(model, **options):
    """Two rows through a prompt, a full context, more text and a restored state."""
    generator = Generator(model, TOKENIZER, Sampling(frequency_penalty=0.1), rows=2, **options)
    generator.ingest("A fox")
    texts, place = list(generator.stream(45, False)), generator.state()
    generator.ingest("and")
    texts += generator.stream(5, False)
    generator.restore(place)
    return texts + list(generator.stream(5, False))


@pytest.mark.parametrize(
    "settings",
    [{}, {"window": 5, "qk_norm": True}, {"variants": "oscillators", "specialists": True}]
    + [{"variants": name} for name in VARIANTS],
    ids=str,
)
def test_a_graph_writes_the_plain_text(graphs, capsys, settings):
    model = randomised(build_model(SHAPE | settings))
    assert session(model, fixed_shapes=True) == session(model)
    if settings.get("variants") == "moe":  # which experts run is decided in Python
        assert "decoding without a CUDA graph" in capsys.readouterr().err
    else:
        assert Recording.replays > 50 and not capsys.readouterr().err


def test_a_graph_is_recorded_anew_for_a_larger_cache(graphs):
    model = randomised(build_model(SHAPE | {"block_size": 200, "n_layer": 1}))
    fixed, plain = (Generator(model, TOKENIZER, fixed_shapes=on) for on in (True, False))
    for _ in range(3):
        assert list(fixed.stream(50, False)) == list(plain.stream(50, False))
    assert Recording.replays > 150


class Edit(nn.Module):
    """Layers that are right with the plain cache, as a user might write them."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, x, ctx):
        if self.kind == "reads the length":
            return x + (ctx.cache.length + torch.arange(x.size(1)))[:, None].sin()
        if self.kind == "takes positions for a slice":
            return x + torch.arange(ctx.positions.start, ctx.positions.stop)[:, None].sin()
        seen = ctx.cache.extend(self, "x", x)
        if self.kind == "sums the whole cache":  # which only text left there earlier gives away
            return seen.sum(1, keepdim=True) if x.size(1) == 1 else seen.cumsum(1)[:, ctx.positions]
        position = torch.arange(ctx.cache.capacity)[ctx.positions]  # and "decides in Python", but only far on
        return -x if int(position[0]) > 20 and x.size(1) == 1 else x


@pytest.mark.parametrize("kind", ["reads the length", "takes positions for a slice", "sums the whole cache", "decides"])
def test_it_steps_aside_for_an_edit_that_it_would_get_wrong(graphs, capsys, kind):
    model = randomised(build_model(SHAPE))
    model.before_blocks["edit"] = Edit(kind)
    assert session(model, fixed_shapes=True) == session(model)
    lost = "a CUDA graph" if kind == "decides" else "fixed shapes"
    assert capsys.readouterr().err.count(f"decoding without {lost}") == 1


def test_no_weight_is_cast_for_a_token_and_the_text_stays_that_of_autocast():
    model = randomised(build_model(SHAPE))
    shapes = {layer.weight.shape for layer in model.modules() if isinstance(layer, nn.Linear)}

    def text_and_casts():
        with torch.autocast("cpu", torch.bfloat16), Recording() as recording:
            text = list(Generator(model, TOKENIZER).stream(8, False))
        casts = [
            args[0]
            for operation, args, *_ in recording.calls
            if operation.overloadpacket.__name__ in ("to", "_to_copy")
        ]
        return text, sum(tensor.shape in shapes for tensor in casts)

    text, casts = text_and_casts()
    speed_up_decoding(model, dtype=torch.bfloat16)
    assert casts > 0 and text_and_casts() == (text, 0)


def test_cudnn_attention_is_off_for_a_token_and_on_between_tokens():
    model, during = build_model(SHAPE).eval(), []
    model.norm.register_forward_hook(lambda *_: during.append(torch.backends.cuda.cudnn_sdp_enabled()))
    between = [torch.backends.cuda.cudnn_sdp_enabled() for _ in Generator(model, TOKENIZER).stream(3, False)]
    assert during == [False] * 3 and between == [True] * 3


@pytest.fixture
def compiler(monkeypatch):
    """Sets the backend behind torch.compile."""
    real = torch.compile
    torch.compiler.reset()
    yield lambda backend: monkeypatch.setattr(torch, "compile", lambda f, **more: real(f, backend=backend, **more))
    torch.compiler.reset()


def test_every_token_runs_one_static_compiled_graph(compiler, capsys):
    compiled, runs = [], []

    def backend(graph, inputs):
        compiled.append(inputs)
        return lambda *arguments: runs.append(1) or graph(*arguments)

    compiler(backend)
    model = randomised(build_model(SHAPE))
    assert session(model, compile=True) == session(model) and not capsys.readouterr().err
    assert len(compiled) == 1 and all(isinstance(each, torch.Tensor) for each in compiled[0]) and len(runs) > 50


def test_a_compiler_that_is_wrong_is_left_out_and_one_that_fails_is_an_error(compiler, capsys):
    model = randomised(build_model(SHAPE | {"n_layer": 1}))
    compiler(lambda graph, inputs: lambda *arguments: [1.01 * result for result in graph(*arguments)])
    assert session(model, compile=True) == session(model)
    assert "decoding without torch.compile" in capsys.readouterr().err
    compiler(lambda graph, inputs: 1 / 0)
    with pytest.raises(UserError, match="--compile=False"):
        session(model, compile=True)


def test_fast_linear_layers_equal_plain_ones(monkeypatch):
    monkeypatch.setattr("extras.fast_decoding._one_row_uses_one_core", lambda: True)
    model = randomised(build_model({"variants": "classic", "n_embd": 256, "n_layer": 1, "vocab_size": 515}))
    for int8, tolerance in ((False, 1e-4), (True, 0.04)):
        speed_up_decoding(fast := copy.deepcopy(model), int8)
        assert not isinstance(fast.head, torch.nn.Linear)
        for length in (1, 5, 40):
            tokens = torch.randint(515, (1, length))
            assert (fast.logits(tokens) - model.logits(tokens)).norm() < tolerance * model.logits(tokens).norm()


class CappedLinear(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


@pytest.mark.parametrize("speed_up", [{}, {"int8": True}, {"dtype": torch.bfloat16}], ids=str)
@pytest.mark.parametrize("edit", ["subclass", "bias", "hook", "pre-hook", "own forward", "to_logits"])
def test_an_edited_head_survives_the_speed_ups(monkeypatch, capsys, edit, speed_up):
    monkeypatch.setattr("extras.fast_decoding._one_row_uses_one_core", lambda: True)
    model = randomised(build_model({"n_embd": 128, "n_layer": 1, "vocab_size": 1024}))
    hidden = torch.randn(1, 1, 128)
    unedited = model.to_logits(hidden)
    if edit == "subclass":
        model.head.__class__ = CappedLinear
    elif edit == "bias":
        model.head.bias = torch.nn.Parameter(torch.randn(1024))
    elif edit == "hook":
        model.head.register_forward_hook(lambda layer, inputs, logits: logits.tanh())
    elif edit == "pre-hook":
        model.head.register_forward_pre_hook(lambda layer, inputs: 2 * inputs[0])
    elif edit == "own forward":
        model.head.forward = lambda x: -x @ model.embedding.weight.T
    else:
        model.head.scale = torch.nn.Parameter(torch.tensor(2.0))
        model.to_logits = lambda x: model.head.scale * model.head(x)
    expected = model.to_logits(hidden)
    speed_up_decoding(model, **speed_up)
    with torch.autocast("cpu", enabled="dtype" in speed_up):
        assert (model.to_logits(hidden) - expected).norm() < 0.05 * (unedited - expected).norm()
    assert ("stay as they are: head" in capsys.readouterr().err) == ("int8" in speed_up and edit != "bias")


@pytest.mark.slow
def test_compiling_changes_no_sample(trained):
    settings = {"ckpt": trained, "int8": True, "temperature": 0, "max_new_tokens": 90, "stop_at_end": False}
    compiled = run("sample.py", **settings, compile=True)
    assert compiled.out == run("sample.py", **settings).out and "decoding without" not in compiled.err


def test_int8_costs_little_loss(trained):
    exact, rounded = (
        json.loads(run("evaluate.py", "--json", ckpt=trained, int8=int8).out)["loss"] for int8 in (False, True)
    )
    assert 0 < abs(exact - rounded) < 0.01
