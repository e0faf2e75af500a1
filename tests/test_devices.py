"""Choosing the device, and what differs between systems. Other systems are imitated here, and have not been run."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, start_training

from parts import devices
from parts.errors import UserError, command


def fake_driver(folder, version):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho {version}")
    (folder / "nvidia-smi").chmod(0o755)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that sees no GPU")
@pytest.mark.parametrize(
    ("version", "advice"), [("550.54.15", "cu126"), ("580.65.06", "cu130"), ("470.1", "driver 580")]
)
def test_several_ranks_do_not_fall_back_to_the_cpu_beside_a_gpu(dataset, tmp_path, version, advice):
    fake_driver(tmp_path, version)
    env = {"PATH": str(tmp_path), "WORLD_SIZE": "8", "RANK": "0", "CUDA_VISIBLE_DEVICES": "0"}
    start_training(dataset, tmp_path / "run", env=env, device="auto").is_refused(advice, "--device=cpu")


@pytest.mark.parametrize(("version", "kind"), [("2.13.0", "cpu"), ("2.14.1", "mps")])
def test_an_apple_gpu_is_chosen_only_with_a_torch_that_computes_rightly_there(monkeypatch, version, kind):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert devices.choose_device("auto").type == kind


def test_auto_compiles_only_a_run_that_takes_a_gpu_some_minutes(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA H100 80GB HBM3")
    choices = [devices.should_compile("auto", 2e14 * seconds, torch.device("cuda")) for seconds in (60, 600)]
    assert choices == [False, True]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        (r"--ckpt=out\mine", r"--ckpt=out\mine"),
        (r"--ckpt=C:\My runs\a&b", r'"--ckpt=C:\My runs\a&b"'),
        ("my runs\\", '"my runs\\\\"'),
        ("50%PATH%", '"50"^%"PATH"^%""'),
    ],
)
def test_on_windows_a_printed_command_is_quoted_for_cmd(monkeypatch, word, expected):
    monkeypatch.setattr(sys, "platform", "win32")
    assert command("sample", word) == f"python sample.py {expected}"


def test_a_card_without_kernels_and_an_unseen_card_get_a_message(tmp_path, monkeypatch, capsys):
    fake_driver(tmp_path, "535.104.05")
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


@pytest.mark.skipif(sys.platform != "linux", reason="reads the report of GNU OpenMP")
@pytest.mark.parametrize(("given", "spins"), [({}, 800), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)])
def test_idle_threads_soon_sleep_unless_the_user_has_chosen_how_they_wait(given, spins):
    env = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    env |= given | {"OMP_DISPLAY_ENV": "VERBOSE"}
    report = subprocess.run([sys.executable, ROOT / "train.py", "--help"], env=env, capture_output=True, text=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in report.stderr
