"""What `make gpu-check` asserts: the device gives the CPU's results. A class is a row; the slowest come first.

    WRENLM_DEVICE=cuda python -m pytest tests/on_device.py

It needs only what training needs. GPU kernels may round differently each time, so nothing is compared bit for bit.
"""

import copy
import json
import multiprocessing
import os
import re

import faults
import helpers
import pytest
import torch
from helpers import assert_close_runs, column, randomised, run, saved, torchrun, train
from test_variants import CASES, NAMES

from model import IGNORE, Cache
from parts import devices
from parts.assembly import all_variants, build_model

DEVICE = os.environ.get("WRENLM_DEVICE", "cpu")
PROCESSES = torch.cuda.device_count() if DEVICE == "cuda" else 2
FULL, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
TOLERANCE = {FULL: 1e-3, FP16: 0.01, BF16: 0.05}  # of a tensor's error, as a share of its norm

# Heads of 64 and rows of more than 256 tokens reach the kernels that a real model uses.
MODEL = {"vocab_size": 333, "n_source": 2, "block_size": 272, "n_layer": 2, "n_head": 2, "n_embd": 128}
if DEVICE == "cpu":  # which other tests cover: here it only shows that this file works
    MODEL["n_embd"] = 32
SHAPES = {
    "plain": {},
    "grouped_heads": {"n_kv_head": 1, "qk_norm": True, "tie_embeddings": False, "z_loss": 0.01},
    "window": {"window": 40, "n_kv_head": 1, "activation_checkpointing": True},
}
VARIANTS = {case["variants"] + "+" * (len(case) > 1): case for case in CASES}
STACKS = [name for name in VARIANTS if "," in name]  # between them they hold every variant that trains from scratch

needs_collectives = pytest.mark.skipif(DEVICE == "mps", reason="several processes need CUDA or the CPU")


@pytest.fixture(scope="module", autouse=True)
def start_processes_safely():
    """Metal does not work in a forked process."""
    with pytest.MonkeyPatch.context() as patch:
        if DEVICE == "mps":
            patch.setattr(helpers, "_processes", multiprocessing.get_context("spawn"))
        yield


@pytest.fixture(params=[FULL, BF16, FP16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    if request.param == BF16 and DEVICE == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this card has no bf16")
    return request.param


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def fast_dtype():
    return devices.choose_dtype("auto", torch.device(DEVICE)) if DEVICE != "cpu" else BF16


def small_model(settings):
    torch.manual_seed(0)
    model = build_model(MODEL | settings)
    with torch.no_grad():  # weights of zero would hide faults, and large ones would magnify rounding
        start = copy.deepcopy(model.state_dict())
        for name, weight in randomised(model).named_parameters():
            weight.lerp_(start[name], 0.7)
    return model


def batch(length):
    ids = torch.randint(MODEL["vocab_size"], (2, length + 1), generator=torch.Generator().manual_seed(1))
    targets = ids[:, 1:].clone()
    targets[0, 0] = IGNORE
    return ids[:, :-1].contiguous(), targets, torch.tensor([0, 1])


def tolerance_for(settings, dtype):
    """In 16 bits, moe sends a few tokens to another expert."""
    return 0.2 if dtype != FULL and "moe" in settings.get("variants", "") else TOLERANCE[dtype]


def assert_near(actual, expected, tolerance, name):
    error = (actual.cpu().float() - expected).norm() / expected.norm()
    assert error <= tolerance, f"{name}: off by {error:.2g} of its norm"


def loss_and_gradients(model, inputs, device, dtype, wrap=lambda model: model):
    model = copy.deepcopy(model).to(device).train()
    with devices.autocast(torch.device(device), dtype):
        objective = wrap(model)(*(tensor.to(device) for tensor in inputs)).objective
    (objective * 256).backward()  # scaled, as training does in fp16
    return objective.item(), {name: w.grad.flatten() for name, w in model.named_parameters() if w.requires_grad}


def assert_gradients_match(settings, dtype, length=MODEL["block_size"], wrap=lambda model: model):
    model, inputs, tolerance = small_model(settings), batch(length), tolerance_for(settings, dtype)
    expected_loss, expected = loss_and_gradients(model, inputs, "cpu", FULL)
    loss, gradients = loss_and_gradients(model, inputs, DEVICE, dtype, wrap)
    assert loss == pytest.approx(expected_loss, rel=tolerance / 10)
    whole = torch.cat(list(expected.values()))
    assert_near(torch.cat(list(gradients.values())), whole, tolerance, "the gradient")
    for name in expected:
        if dtype == FULL and expected[name].norm() > 1e-3 * whole.norm():  # a smaller one may be all rounding
            assert_near(gradients[name], expected[name], tolerance, f"the gradient of {name}")


@torch.no_grad()
def assert_logits_match(settings, dtype):
    """In one pass, and in pieces with a cache."""
    model, tokens = small_model(settings), batch(MODEL["block_size"])[0]
    expected, cache, tolerance = model.logits(tokens), Cache(MODEL["block_size"]), tolerance_for(settings, dtype)
    model, tokens = model.to(DEVICE), tokens.to(DEVICE)
    with devices.autocast(torch.device(DEVICE), dtype):
        assert_near(model.logits(tokens), expected, tolerance, "the logits")
        assert_near(model.logits(tokens[:, :3]), expected[:, :3], tolerance, "the logits of a short row")
        pieces = [model.logits(piece, cache) for piece in tokens.split([3, 1, 258, 1, 1, 8], dim=1)]
    for piece, expected_piece in zip(pieces, expected.split([3, 1, 258, 1, 1, 8], dim=1), strict=True):
        assert_near(piece, expected_piece, tolerance, f"the logits of {piece.size(1)} tokens after a cache")


def assert_close_losses(out_dir, reference, rel):
    for key in ("loss", "val_loss"):
        assert column(out_dir, key) == pytest.approx(column(reference, key), rel=rel), key


def succeeds(process):
    printed = process.communicate()[0]
    assert process.returncode == 0, printed
    return printed


@pytest.fixture(scope="module")
def reference(dataset, tmp_path_factory):
    """The folder of the same run on the CPU, in one process and in fp32."""
    folders = {}

    def folder_of(**settings):
        key = repr(settings)
        if key not in folders:
            folders[key] = tmp_path_factory.mktemp("reference")
            train(dataset, folders[key], **settings)
        return folders[key]

    return folder_of


def compiled(model):
    """In bf16 it must be one graph. On the CPU it is only traced, as make test-all has Inductor's kernels for it."""
    torch.compiler.reset()
    backend = "aot_eager" if DEVICE == "cpu" else "inductor"
    return torch.compile(model, dynamic=False, fullgraph=fast_dtype() == BF16, backend=backend)


def train_under_torchrun(dataset, out_dir, **settings):
    """Two passes of one row in each process."""
    passes = {"batch_size": 1, "gradient_accumulation_steps": 2 * PROCESSES, "eval_iters": 4 * PROCESSES}
    options = f"--standalone --nproc_per_node={PROCESSES}"
    return succeeds(torchrun(options, dataset=dataset, out_dir=out_dir, device=DEVICE, **passes, **settings))


@needs_collectives
class TestTorchrunCompiled:
    def test_the_headline_command_saves_and_resumes(self, dataset, reference, tmp_path):
        """Even one process joins a group and wraps its model, so a single card runs NCCL and the compiler's buckets."""
        for stop in (6, 0):
            printed = train_under_torchrun(
                dataset, tmp_path, compile=True, dtype=name_of(fast_dtype()), stop_after=stop
            )
        assert "compiling the model" in printed and "from step 6" in printed
        assert_close_losses(tmp_path, reference(batch_size=2 * PROCESSES), 0.02)


class TestCompiling:
    def test_training(self, dataset, reference, tmp_path):
        dtype = name_of(fast_dtype())
        assert "compiling the model" in train(dataset, tmp_path, device=DEVICE, dtype=dtype, compile=True).err
        assert_close_losses(tmp_path, reference(), 0.02)

    def test_a_window(self):
        assert_gradients_match(SHAPES["window"], fast_dtype(), wrap=compiled)


class TestCompilingVariants:
    @pytest.mark.parametrize("name", STACKS)
    def test_together(self, name):
        assert_gradients_match(VARIANTS[name], fast_dtype(), length=80, wrap=compiled)


class TestLogitsAndGradients:
    @pytest.mark.parametrize("shape", SHAPES)
    def test_logits(self, shape, dtype):
        assert_logits_match(SHAPES[shape], dtype)

    @pytest.mark.parametrize("shape", SHAPES)
    def test_gradients(self, shape, dtype):
        assert_gradients_match(SHAPES[shape], dtype)

    def test_float32_is_not_tf32(self):
        device = devices.choose_device(DEVICE)
        assert devices.choose_dtype("float32", device) == FULL
        a, b = torch.randn(2, 512, 512)
        exact = a.double() @ b.double()
        assert ((a.to(device) @ b.to(device)).cpu() - exact).norm() < 1e-5 * exact.norm()


class TestVariants:
    @pytest.mark.parametrize("name", VARIANTS)
    def test_in_fp32(self, name):
        assert_logits_match(VARIANTS[name], FULL)
        assert_gradients_match(VARIANTS[name], FULL, length=80)

    @pytest.mark.parametrize("name", VARIANTS)
    def test_in_the_fastest_precision(self, name):
        assert_gradients_match(VARIANTS[name], fast_dtype(), length=80)

    @pytest.mark.parametrize("name", sorted(set(all_variants()) - set(NAMES)))
    def test_added_to_a_trained_model(self, dataset, reference, tmp_path, name):
        settings = {"init_from": reference(), "variants": name}
        train(dataset, tmp_path, device=DEVICE, **settings)
        assert_close_runs(tmp_path, reference(**settings))

    def test_an_expert_without_tokens_gets_no_gradient(self):
        model = small_model({"variants": "moe", "n_layer": 1, "moe_experts": 12, "moe_top_k": 2})
        loss_and_gradients(model, batch(80), DEVICE, fast_dtype())  # leaves numbers in the memory that is used next
        gradients = loss_and_gradients(model, batch(2), DEVICE, fast_dtype())[1]
        reached = [bool(each.any()) for name, each in gradients.items() if re.search(r"experts\.\d+\.out", name)]
        assert len(reached) == 12 and 2 <= sum(reached) <= 8  # four tokens choose two each


class TestTrainingAndResuming:
    def test_a_run_that_is_stopped_and_goes_on(self, dataset, reference, tmp_path, dtype):
        self.stop_and_go_on(dataset, reference, tmp_path, "adamw", dtype)

    def test_the_same_with_muon(self, dataset, reference, tmp_path):
        self.stop_and_go_on(dataset, reference, tmp_path, "muon", fast_dtype())

    def stop_and_go_on(self, dataset, reference, tmp_path, optimizer, dtype):
        settings = {"optimizer": optimizer, "device": DEVICE, "dtype": name_of(dtype)}
        train(dataset, tmp_path, **settings, stop_after=5)
        assert column(tmp_path, "step")[-1] == 5
        train(dataset, tmp_path, **settings)
        assert_close_losses(tmp_path, reference(optimizer=optimizer), TOLERANCE[FULL] if dtype == FULL else 0.02)
        assert column(tmp_path, "skipped")[-1] == 0

    def test_a_run_moves_between_the_cpu_and_the_device(self, dataset, reference, tmp_path):
        for device, stop in (("cpu", 3), (DEVICE, 7), ("cpu", 0)):
            train(dataset, tmp_path, device=device, stop_after=stop)
            assert all(weight.is_cpu for weight in saved(tmp_path)["model"].values())
        assert_close_runs(tmp_path, reference(optimizer="adamw"))

    def test_several_passes_equal_one(self, dataset, reference, tmp_path):
        train(dataset, tmp_path, device=DEVICE, batch_size=2, gradient_accumulation_steps=3, eval_iters=6)
        assert_close_runs(tmp_path, reference(optimizer="adamw"))

    def test_dropout_is_the_same_after_a_resume(self, dataset, tmp_path):
        for name, stop in (("whole", 0), ("parts", 5), ("parts", 0)):
            train(dataset, tmp_path / name, device=DEVICE, dropout=0.2, stop_after=stop)
        assert_close_runs(tmp_path / "parts", tmp_path / "whole")

    @pytest.mark.parametrize("optimizer", ["adamw", "muon"])
    def test_a_step_that_is_not_finite_is_skipped(self, dataset, tmp_path, optimizer):
        spoiled = faults.during(tmp_path, [5], faults.scale, float("nan"))
        train(dataset, tmp_path / "run", spoiled, device=DEVICE, optimizer=optimizer)
        assert column(tmp_path / "run", "skipped") == [0] * 5 + [1] * 7
        assert all(weight.isfinite().all() for weight in saved(tmp_path / "run")["model"].values())


@needs_collectives
class TestTorchrun:
    def test_training_and_resuming_equal_one_process(self, dataset, reference, tmp_path):
        train(dataset, tmp_path, batch_size=2 * PROCESSES, stop_after=3)
        train_under_torchrun(dataset, tmp_path, resume=True)
        assert_close_runs(tmp_path, reference(batch_size=2 * PROCESSES))


@needs_collectives
class TestSharding:
    def test_a_run_is_sharded_and_goes_on_whole(self, dataset, reference, tmp_path):
        train_under_torchrun(dataset, tmp_path, fsdp=True, stop_after=6)
        train(
            dataset,
            tmp_path,
            device=DEVICE,
            batch_size=2 * PROCESSES,
            gradient_accumulation_steps=1,
            resume=True,
            fsdp=False,
        )
        assert_close_runs(tmp_path, reference(batch_size=2 * PROCESSES))

    def test_a_whole_run_goes_on_sharded_with_muon(self, dataset, reference, tmp_path):
        settings = {"optimizer": "muon", "activation_checkpointing": True}
        train(dataset, tmp_path, batch_size=2 * PROCESSES, stop_after=3, **settings)
        train_under_torchrun(dataset, tmp_path, fsdp=True, resume=True, dtype=name_of(fast_dtype()), **settings)
        assert_close_losses(tmp_path, reference(batch_size=2 * PROCESSES, **settings), 0.02)


class TestSamplingAndEvaluating:
    @pytest.mark.parametrize("option", ["", "int8", "compile"])
    def test_a_greedy_sample_is_the_cpus(self, trained, option):
        """It runs past the end of the context, so the cache is refilled."""
        if option == "compile" and DEVICE == "cpu":
            pytest.skip("make test-all compiles the CPU's decoding")
        settings = {"ckpt": trained, "start": "The wren", "temperature": 0, "max_new_tokens": 60, "stop_at_end": False}
        settings["int8"] = option == "int8"
        expected = run("sample.py", **settings, device="cpu").out
        process = run("sample.py", **settings, device=DEVICE, compile=option == "compile")
        compared = 16 if option == "int8" else None  # the CPU's int8 kernel also rounds the activations
        assert process.out[:compared] == expected[:compared]
        assert "decoding without" not in process.err  # its CUDA graph, or the compiler

    def test_a_seed_repeats_its_samples(self, trained):
        settings = {"ckpt": trained, "device": DEVICE, "dtype": name_of(fast_dtype()), "num_samples": 3}
        first, again, other = (run("sample.py", **settings, top_p=0.9, seed=seed).out for seed in (1, 1, 2))
        assert first == again != other

    def test_evaluating(self, trained, dtype):
        def loss(device, dtype):
            return json.loads(run("evaluate.py", ckpt=trained, device=device, dtype=dtype, json=True).out)["loss"]

        expected = pytest.approx(loss("cpu", "float32"), rel=TOLERANCE[dtype] / 10)
        assert loss(DEVICE, name_of(dtype)) == expected
