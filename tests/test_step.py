"""The step: its waits for the device, its graphs, its memory, and fp16's scale."""

import contextlib
import copy
import json
import sys
from dataclasses import replace

import faults
import pytest
import torch
import torch.nn.functional as F
from helpers import column, metrics, randomised, saved, train
from torch.amp import GradScaler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from configurator import configure
from model import IGNORE, attend
from parts import devices
from parts.assembly import build_model
from parts.devices import peak_flops
from parts.errors import UserError
from parts.training import memory
from parts.training.chunked_loss import ScoreInChunks
from parts.training.cpu_kernels import FasterOnCpu, speed_up_attention
from parts.training.optimizers import average_weights
from parts.training.placement import pad_vocabulary
from train import Settings


def small(**settings):
    torch.manual_seed(0)
    return randomised(build_model({"vocab_size": 99, "block_size": 40, "n_layer": 1, "n_embd": 32} | settings))


def batch():
    tokens, targets = torch.randint(99, (2, 3, 40))
    targets[0], targets[1, ::3] = IGNORE, IGNORE
    return tokens, targets


def in_chunks(model, rows, scaler=None):
    chunked = copy.copy(model)  # with the same weights
    chunked.score = ScoreInChunks(model, scaler)
    chunked.score.chunk_rows = lambda hidden: rows
    for layer in model.extra_losses.values():
        layer.owner = (chunked,)
    return chunked


def gradients(model, objective):
    return torch.autograd.grad(objective, list(model.parameters()))


@pytest.mark.parametrize(
    "settings", [{}, {"optimizer": "muon", "variants": "moe,mtp", "dtype": "bfloat16"}, {"dtype": "float16"}], ids=str
)
def test_a_step_reads_from_the_device_once_and_after_the_optimizer(dataset, tmp_path, settings):
    watch = faults.at_start(tmp_path, faults.note_waits, tmp_path / "events.json")
    steps = {"max_iters": 4, "eval_interval": 0, "gradient_accumulation_steps": 2}
    train(dataset, tmp_path / "run", watch, **steps, **settings)
    events = json.loads((tmp_path / "events.json").read_text())
    assert events[-5:] == ["step", "tolist", "step", "tolist", "step"]


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "NAdam"])
def test_a_skipped_step_changes_neither_weights_nor_optimizer(dataset, tmp_path, optimizer):
    fault = faults.during(tmp_path, [2], faults.scale, float("nan"))
    train(dataset, tmp_path / "run", fault, optimizer=optimizer, max_iters=4, snapshot_interval=1)
    before, skipped, after = (saved(tmp_path / "run", f"snapshot_{step:08d}.pt") for step in (2, 3, 4))
    torch.testing.assert_close(
        *((each["model"], each["optimizer"]["state"]) for each in (before, skipped)), rtol=0, atol=0
    )
    assert not torch.equal(skipped["model"]["blocks.0.mlp.out.weight"], after["model"]["blocks.0.mlp.out.weight"])


def test_a_batch_that_no_fp16_scale_can_save_is_skipped_and_leaves_the_scale_high(dataset, tmp_path):
    fault = faults.during(tmp_path, [2, 3], faults.scale, 1e30)
    train(dataset, tmp_path / "run", fault, dtype="float16")
    assert saved(tmp_path / "run")["scaler"]["scale"] > 1000 and column(tmp_path / "run", "skipped")[-1] == 2


@pytest.mark.parametrize(
    "settings", [{}, {"z_loss": 0.1, "logit_penalty": 0.2, "tie_embeddings": False}, {"variants": "mtp"}]
)
def test_chunks_give_what_one_call_gives_and_never_hold_all_the_logits(settings):
    model, (tokens, targets), rows = small(**settings), batch(), []
    model.head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[:-1].numel()))
    plain = model(tokens, targets)
    rows.clear()
    chunked = in_chunks(model, 32)(tokens, targets)
    assert max(rows) == 32
    torch.testing.assert_close(chunked, plain)
    torch.testing.assert_close(gradients(model, 3 * chunked.objective), gradients(model, 3 * plain.objective))


def test_chunks_keep_an_edited_head():
    model, (tokens, targets), scale = small(), batch(), torch.nn.Parameter(torch.tensor(1.5))
    model.register_parameter("scale", scale)
    model.to_logits = lambda hidden: model.head(hidden).mul_(0.5).tanh() * scale + hidden @ model.head.weight.T
    chunked = in_chunks(model, 32)
    torch.testing.assert_close(*(gradients(model, net(tokens, targets).objective) for net in (chunked, model)))
    assert chunked.score.agrees


def test_chunks_step_aside_for_a_score_that_is_no_mean_over_tokens(capsys):
    model, (tokens, targets) = small(), batch()
    plain = model.score

    def with_spread(hidden, targets):
        output = plain(hidden, targets)
        return output._replace(objective=output.objective + hidden.flatten(0, 1).std(0, correction=0).mean())

    model.score = with_spread
    torch.testing.assert_close(in_chunks(model, 32)(tokens, targets), model(tokens, targets))
    assert "not a mean over tokens" in capsys.readouterr().err


def test_in_fp16_a_chunks_gradient_is_a_scaled_mean_and_not_a_sum():
    """Summed over these rows, the head's gradient would pass fp16's limit; unscaled, the states' would vanish."""
    model, scaler = small(tie_embeddings=False), GradScaler("cpu", init_scale=256)
    model.head.weight.data *= 1e-3
    hidden, targets = torch.full((1, 4096, 32), 50.0, requires_grad=True), torch.zeros(1, 4096, dtype=torch.long)
    expected = torch.autograd.grad(model.score(hidden, targets).objective, (hidden, model.head.weight))
    with devices.autocast(hidden.device, torch.float16):
        objective = in_chunks(model, 2048, scaler).score(hidden, targets).objective
    assert 4096 * expected[1].abs().max() > 65504
    for found, wanted in zip(
        torch.autograd.grad(scaler.scale(objective), (hidden, model.head.weight)), expected, strict=True
    ):
        assert (found / 256 - wanted).norm() < 0.02 * wanted.norm()


def test_a_padded_vocabulary_changes_no_result():
    class Widths(TorchDispatchMode):
        seen = set()

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.seen |= set(result.shape) if "mm" in str(function) else set()
            return result

    model, (tokens, targets) = small(), batch()
    pad_vocabulary(padded := copy.deepcopy(model))
    with Widths() as widths:
        output = padded(tokens, targets)
        found = gradients(padded, output.objective)
    assert 128 in widths.seen and 99 not in widths.seen and padded.state_dict().keys() == model.state_dict().keys()
    torch.testing.assert_close((output, found), (plain := model(tokens, targets), gradients(model, plain.objective)))


def test_passes_are_merged_or_divided_to_fit_the_card():
    recipe = Settings(vocab_size=32000, n_layer=8, n_head=8, n_embd=512, block_size=256, batch_size=32)
    assert memory.rows_per_pass(recipe, 64, torch.bfloat16, 79e9) == 64
    assert memory.rows_per_pass(recipe, 64, torch.float16, 14e9) == 32
    assert memory.rows_per_pass(recipe, 64, torch.float16, 7e9) == 16
    assert memory.rows_per_pass(replace(recipe, dropout=0.1), 64, torch.bfloat16, 79e9) == 32


@pytest.mark.parametrize("preset", ["15M", "42M", "110M"])
def test_the_presets_fit_a_card_of_8_gb_without_bf16(preset, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", f"config/{preset}.py", "--vocab_size=32000"])
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    cfg, dtype = configure(Settings), devices.choose_dtype("auto", torch.device("cuda"))
    state, rows = (
        memory.state_bytes(memory.count_parameters(cfg), cfg, 1),
        cfg.batch_size * cfg.gradient_accumulation_steps,
    )
    size = memory.rows_per_pass(cfg, rows, dtype, 7e9 - state)
    assert dtype == torch.float16 and rows % size == 0 and state + 2 * memory.activation_bytes(cfg, size, dtype) < 7e9


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_estimate_of_activations_is_near_what_autograd_keeps(dtype):
    settings = Settings(vocab_size=512, n_layer=4, n_head=2, n_embd=128, block_size=32)
    model, tokens, kept = build_model(vars(settings)), torch.randint(512, (32, 32)), {}

    def note_size(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note_size, lambda x: x), devices.autocast(tokens.device, dtype):
        model(tokens, tokens)
    assert memory.activation_bytes(settings, 32, dtype) == pytest.approx(sum(kept.values()), rel=0.25)


@pytest.mark.parametrize("schedule", ["wsd", "averaged"])
def test_the_estimate_of_state_is_what_the_weights_and_adamw_hold(schedule):
    settings = Settings(vocab_size=99, n_layer=1, n_embd=32, block_size=40, schedule=schedule)
    model = build_model(vars(settings))
    optimizer = torch.optim.AdamW(model.parameters())
    model(*batch()).objective.backward()
    optimizer.step()
    if schedule == "averaged":
        average_weights(optimizer, step=9, steps=10, fraction=0.5)
    held = [part for weight in model.parameters() for part in (weight, weight.grad, *optimizer.state[weight].values())]
    estimate = memory.state_bytes(memory.count_parameters(settings), settings, sharded_over=1)
    assert estimate == sum(tensor.nbytes for tensor in held if tensor.dim())


@pytest.mark.parametrize("settings", [{}, {"variants": "hrm,moe,mtp"}, {"window": 5, "n_kv_head": 1}], ids=str)
def test_flops_are_torchs_count_of_the_model_as_it_is_with_its_attention(dataset, tmp_path, settings):
    train(dataset, tmp_path, max_iters=2, activation_checkpointing=True, dtype="bfloat16", **settings)
    model = build_model(saved(tmp_path)["settings"] | {"activation_checkpointing": False})
    tokens = torch.randint(99, (1, 16))
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        model(tokens, tokens).objective.backward()
    assert column(tmp_path, "flops") == [rows * counter.get_total_flops() for rows in (6, 12)]


def test_mfu_is_the_counted_flops_over_the_devices_peak(dataset, tmp_path, monkeypatch):
    for name, peak in (("NVIDIA H100 80GB HBM3", 989e12), ("NVIDIA A100-SXM4-40GB", 312e12), ("RTX A1000", 0)):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device, name=name: name)
        assert peak_flops(torch.device("cuda")) == peak
    (tmp_path / "peak.py").write_text("from parts import devices\ndevices.peak_flops = lambda device: 1e9")
    train(dataset, tmp_path / "run", tmp_path / "peak.py", max_iters=1, dtype="bfloat16")
    (line,) = metrics(tmp_path / "run")
    assert line["mfu"] == pytest.approx(line["tokens_per_s"] * line["flops"] / line["tokens"] / 1e9)


def test_a_card_without_kernels_and_an_unseen_card_get_a_message(tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert devices.choose_device("auto").type == "cpu" and "warning: using the CPU" in capsys.readouterr().err

    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla V100")
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(UserError, match="no kernels for the Tesla V100"):
        devices.choose_device("cuda")


@pytest.mark.parametrize("spread", [1, 300])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"weight": torch.rand(50)}, {"reduction": "sum"}])
def test_the_cpus_kernels_give_torchs_results(spread, options):
    torch.manual_seed(0)
    logits, targets = (spread * torch.randn(40, 50)).round().requires_grad_(), torch.randint(50, (40,))
    targets[::3], results = IGNORE, []
    for mode in (FasterOnCpu({}), contextlib.nullcontext()):
        with mode:
            loss, guesses = F.cross_entropy(logits, targets, **{"reduction": "none"} | options), logits.argmax(-1)
        results.append((loss, guesses, torch.autograd.grad(loss.square().mean() / spread**2, logits)))
        assert ("CrossEntropy" in loss.grad_fn.name()) == (isinstance(mode, FasterOnCpu) and not options)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("window", "past"), [(0, 0), (100, 0), (0, 37)])
def test_the_cpus_attention_gives_torchs_results_and_leaves_an_edited_call_to_torch(monkeypatch, window, past):
    q, k, v = (torch.randn(1, heads, 300, 8).bfloat16().requires_grad_() for heads in (4, 2, 2))
    plain, upstream = attend(q[:, :, past:], k, v, window, 0.0), torch.randn(1, 4, 300 - past, 8).bfloat16()
    torchs = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", torchs)  # to have it put back
    speed_up_attention(q.device, q.dtype)
    fast = attend(q[:, :, past:], k, v, window, 0.0)
    assert not torch.equal(fast, plain)
    torch.testing.assert_close(
        *([y, *torch.autograd.grad(y, (q, k, v), upstream)] for y in (fast, plain)), atol=0.08, rtol=0
    )
    edited = [call(q, q, q, None, 0.0, True, scale=2.0) for call in (F.scaled_dot_product_attention, torchs)]
    assert torch.equal(*edited)
