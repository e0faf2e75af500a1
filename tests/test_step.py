"""The step: skipping it, its memory, its FLOPs, and fp16's scale."""

import sys
from dataclasses import replace

import faults
import pytest
import torch
from helpers import assert_close_runs, column, metrics, open_data, saved, train
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from configurator import configure
from model import IGNORE, Output
from parts import devices, memory
from parts.assembly import build_model
from parts.devices import peak_flops
from parts.optimizers import average_weights
from parts.recurrence import full_precision
from parts.timing import trigger_compilation
from train import Settings, autocast


def batch():
    tokens, targets = torch.randint(99, (2, 3, 40))
    targets[0], targets[1, ::3] = IGNORE, IGNORE
    return tokens, targets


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


def test_passes_are_merged_or_divided_to_fit_the_card():
    recipe = Settings(vocab_size=32000, n_layer=8, n_head=8, n_embd=512, block_size=256, batch_size=32)
    assert memory.rows_that_fit(vars(recipe), 64, torch.bfloat16, 79e9) == 64
    assert memory.rows_that_fit(vars(recipe), 64, torch.float16, 14e9) == 32
    assert memory.rows_that_fit(vars(recipe), 64, torch.float16, 7e9) == 16
    assert memory.rows_that_fit(vars(replace(recipe, dropout=0.1)), 64, torch.bfloat16, 79e9) == 32


@pytest.mark.parametrize("preset", ["15M", "42M", "110M"])
def test_the_presets_fit_a_card_of_8_gb_without_bf16(preset, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", f"config/{preset}.py", "--vocab_size=32000"])
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    cfg, dtype = configure(Settings), devices.choose_dtype("auto", torch.device("cuda"))
    state, rows = (
        memory.state_bytes(memory.count_parameters(vars(cfg)), vars(cfg), 1),
        cfg.batch_size * cfg.gradient_accumulation_steps,
    )
    size = memory.rows_that_fit(vars(cfg), rows, dtype, 7e9 - state)
    assert (
        dtype == torch.float16
        and rows % size == 0
        and state + 2 * memory.activation_bytes(vars(cfg), size, dtype) < 7e9
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_estimate_of_activations_is_near_what_autograd_keeps(dtype):
    settings = Settings(vocab_size=512, n_layer=4, n_head=2, n_embd=128, block_size=32)
    model, tokens, kept = build_model(vars(settings)), torch.randint(512, (32, 32)), {}

    def note_size(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note_size, lambda x: x), devices.autocast(tokens.device, dtype):
        model(tokens, tokens)
    assert memory.activation_bytes(vars(settings), 32, dtype) == pytest.approx(sum(kept.values()), rel=0.25)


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
    estimate = memory.state_bytes(memory.count_parameters(vars(settings)), vars(settings), shards=1)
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


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_estimate_counts_the_16_bit_copies_of_the_weights_that_a_pass_keeps(checkpointing):
    cfg = Settings(vocab_size=64, n_layer=12, block_size=2, activation_checkpointing=checkpointing, dtype="bfloat16")
    model, tokens, casts = build_model(vars(cfg)), torch.zeros(1, 2, dtype=torch.long), []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if "_to_copy" in str(function) and isinstance(args[0], torch.nn.Parameter):
                casts.append((StorageWeakRef(result.untyped_storage()), result.nbytes))
            return result

    with Watcher(), autocast(tokens.device, cfg):
        output = model(tokens, tokens)
        kept = sum(size for storage, size in casts if not storage.expired())
    estimate = memory.cast_weight_bytes(memory.count_parameters(vars(cfg)), vars(cfg), torch.bfloat16)
    assert output.objective.requires_grad and kept <= estimate
    assert kept < 0.1 * sum(size for _, size in casts) if checkpointing else kept > 0.95 * estimate


@pytest.mark.slow
def test_a_compiled_backward_pass_keeps_a_layers_float32(dataset, monkeypatch):
    class Exact(torch.nn.Linear):
        def forward(self, batch):
            with full_precision(self.weight):
                return Output(super().forward(batch.tokens.float() / 7).square().mean(), None, None, {})

    monkeypatch.setattr("torch._functorch.config.backward_pass_autocast", "same_as_forward")
    layer, data, in_bf16 = Exact(16, 16), open_data(dataset, block_size=16), torch.autocast("cpu", torch.bfloat16)
    (expected,) = torch.autograd.grad(layer(data.example(16)).objective, layer.weight)
    trigger_compilation(torch.compile(layer, backend="aot_eager"), lambda net, batch: net(batch), data, in_bf16)
    torch.testing.assert_close(layer.weight.grad, expected, rtol=1e-5, atol=1e-4)


def test_on_a_cpu_large_logits_split_the_batches_and_change_nothing(dataset, tmp_path):
    limits = "from parts import memory\nmemory._MAX_TRAINING_LOGITS = memory._MAX_EVALUATION_LOGITS = 2 * 16 * 330"
    (tmp_path / "small.py").write_text(limits)
    spy = faults.at_start(tmp_path, faults.note_batch_sizes, tmp_path / "sizes")
    train(dataset, tmp_path / "whole")
    assert "micro-batches have 2 rows" in train(dataset, tmp_path / "split", tmp_path / "small.py", spy).err
    assert max(map(int, (tmp_path / "sizes").read_text().split())) == 2
    assert_close_runs(tmp_path / "whole", tmp_path / "split")


@pytest.mark.parametrize(
    ("settings", "rows"),
    [({"dtype": "float32"}, 2), ({"dtype": "float16"}, 4), ({"dtype": "float16", "activation_checkpointing": True}, 2)],
)
def test_on_a_cpu_micro_batches_are_larger_in_16_bits_unless_memory_is_to_be_saved(dataset, settings, rows):
    data = open_data(dataset, vocab_size=32000, block_size=256, batch_size=8, **settings)
    memory.fit_micro_batches(vars(data.cfg), data)
    assert data.micro_batch_rows == rows


def test_a_pause_does_not_count_as_time(dataset, tmp_path):
    pause = faults.during(tmp_path, [3], faults.pause_once_training, tmp_path / "run", tmp_path / "paused", 3)
    train(dataset, tmp_path / "run", pause)
    seconds = column(tmp_path / "run", "seconds")
    assert (tmp_path / "paused").exists() and seconds[3] - seconds[2] < 3
