"""Finding a GPU, or saying why there is none; its speed on paper; and reading numbers from it."""

import os
import shutil
from collections.abc import Callable

import torch

from parts.errors import UserError, note

# Dense 16-bit TFLOP/s by part of the device's name. The first match counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def open_gpu(name: str) -> torch.device | None:
    """The device that the setting names, for this process; or None if that is the CPU."""
    if name == "auto":
        has_mps = torch.backends.mps.is_available() and os.environ.get("WORLD_SIZE", "1") == "1"
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
        if name == "cpu" and (reason := _why_no_gpu()):
            note(f"warning: using the CPU.{reason}")
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or not (index or "0").isdigit():
        raise UserError(f"device must be auto, cpu, mps, cuda or cuda:N, not {name!r}.")
    if kind == "cpu":
        return None
    device = torch.device(kind, int(index or 0) + int(os.environ.get("LOCAL_RANK", 0)))
    if device.index >= (count := getattr(torch, kind).device_count()):
        way_out = f"Use fewer processes, or --device=cpu.{_why_no_gpu()}"
        raise UserError(f"there is no {device}: torch sees {count} such devices. {way_out}")
    if kind == "cuda":
        _check_kernels(device)
    return device


def _why_no_gpu() -> str:
    if torch.cuda.is_available() or not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return ""
    if not torch.version.cuda:
        return " This machine has NVIDIA's driver, but this torch is a CPU build: install one for CUDA."
    return f" torch sees no GPU: check that nvidia-smi lists one, with a driver for CUDA {torch.version.cuda} or later."


def _check_kernels(device: torch.device) -> None:
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        raise UserError(
            f"this build of torch has no kernels for the {torch.cuda.get_device_name(device)}, only for "
            f"{' '.join(torch.cuda.get_arch_list())}. Install one that has; for a V100, a build for CUDA 12.6."
        ) from None


def peak_flops(device: torch.device) -> float:
    """In 16 bits; 0 if it is not known."""
    words = f"{torch.cuda.get_device_name(device)} ".replace("-", " ")
    return next((1e12 * peak for part, peak in _PEAK_TFLOPS.items() if f"{part} " in words), 0)


def read_without_stalling(names: list[str], values: torch.Tensor) -> Callable[[], dict[str, float]]:
    on_host, arrived = values.to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record()

    def read() -> dict[str, float]:
        arrived.synchronize()
        return dict(zip(names, on_host.tolist(), strict=True))

    return read
