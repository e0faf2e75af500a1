"""The hardware: which device and precision `auto` means, how to get the most from them, and their limits."""

import ctypes
import math
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from parts.errors import UserError, is_out_of_memory, note

# Dense 16-bit TFLOP/s by part of the device's name. The first match counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
# Compiling takes about a minute, and may save a quarter of the time after that. So it pays in a run of four minutes.
_SECONDS_WORTH_COMPILING = 240
_CPU_FLOPS_WORTH_COMPILING = 3e14  # A CPU gains less.


def choose_device(name: str) -> torch.device:
    """The device that the setting names, for this rank."""
    if name == "auto":
        name = _best_device()
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or not (index or "0").isdigit():
        raise UserError(f"device must be auto, cpu, mps, cuda or cuda:N, not {name!r}.")
    if kind == "cpu":
        keep_freed_memory("WORLD_SIZE" not in os.environ)  # Several ranks may shard a model, which frees much memory.
        return torch.device("cpu")
    device = torch.device(kind, int(index or 0) + int(os.environ.get("LOCAL_RANK", 0)))
    count = getattr(torch, kind).device_count()
    if device.index >= count:
        remedy = f"Use fewer processes, or --device=cpu. {_why_no_gpu()}".strip()
        raise UserError(f"there is no {device}: torch sees {count} such devices. {remedy}")
    if kind == "cuda":
        _check_kernels(device)
    return device


def _best_device() -> str:
    is_one_of_several = "WORLD_SIZE" in os.environ
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available() and not is_one_of_several:  # torch.distributed cannot use an Apple GPU.
        # On M1 and M2, earlier versions give wrong results for matmuls over 32,767 or more terms (pytorch#193487).
        if torch.__version__ >= "2.14":
            return "mps"
        note("using the CPU, because torch before 2.14 can miscalculate on an Apple GPU. Install a newer torch.")
    elif reason := _why_no_gpu():
        if is_one_of_several:
            raise UserError(f"torch sees no GPU. {reason} To train on the CPU anyway, add --device=cpu.")
        note(f"warning: using the CPU. {reason}")
    return "cpu"


def _why_no_gpu() -> str:
    """Explain why torch cannot use this machine's NVIDIA driver. The result is empty if there is no such problem."""
    if torch.cuda.is_available() or not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return ""
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    answer = re.match(r"(\d+)\.", subprocess.run(query, capture_output=True, text=True).stdout)
    if not answer:
        return "This machine has NVIDIA's driver, but nvidia-smi lists no GPU."
    driver = int(answer[1])
    installed = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "for the CPU"
    if driver >= 580:
        remedy = "That driver runs the default build of torch, for CUDA 13 (cu130)."
    elif driver >= 525:
        remedy = "Install the build of torch for CUDA 12.6 (cu126), or driver 580 or later."
    else:
        remedy = "Install driver 580 or later."
    return f"NVIDIA's driver has version {driver}, and this torch is built {installed}. {remedy}"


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


@cache
def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # Without these instructions, bf16 is many times slower than fp32.
        native_bf16 = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    if name == "auto":
        if native_bf16:
            return torch.bfloat16
        return torch.float16 if device.type == "cuda" else torch.float32
    if name == "bfloat16" and not native_bf16:
        note(f"bfloat16 may be very slow on this {device.type} device; --dtype=auto picks what it runs well")
    return getattr(torch, name)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype)


def seed_dropout(device: torch.device, *keys: int) -> None:
    """Dropout is seeded anew for each step, so it has no state to save, and nothing between steps can disturb it."""
    seed = hash(keys) % 2**32
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        getattr(torch, device.type).manual_seed(seed)


def should_compile(setting: bool | str, flops: float, device: torch.device) -> bool:
    """`setting` is train.py's `compile`, and `flops` is the work of one rank in the whole run."""
    if setting != "auto":
        return bool(setting)
    if device.type == "cuda":
        # Without compiling, a small model is taken to reach a fifth of the GPU's peak.
        flops_per_second = 0.2 * (peak_flops(device) or 1e14)
        return flops > _SECONDS_WORTH_COMPILING * flops_per_second
    return device.type == "cpu" and flops > _CPU_FLOPS_WORTH_COMPILING


@contextmanager
def compiler_fallback(insist: bool) -> Iterator[None]:
    """Turn a failure of torch.compile into a note. If the user asked for compiling, it becomes a short error."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        message = str(error).strip() or repr(error)
        problem = f"torch.compile failed ({message.splitlines()[0]})"
        if insist:
            raise UserError(f"{problem}. Install what it lacks, or pass --compile=False.") from None
        note(f"{problem}; continuing without it")


def peak_flops(device: torch.device) -> float:
    """The device's peak FLOP/s in 16 bits, or 0 if it is not known."""
    if device.type != "cuda":
        return 0
    name = f"{torch.cuda.get_device_name(device)} ".replace("-", " ")
    for part, tflops in _PEAK_TFLOPS.items():
        if f"{part} " in name:  # The space keeps an A1000 from matching A100.
            return 1e12 * tflops
    return 0


def total_memory(device: torch.device) -> float:
    """The bytes that one process can have."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def peak_memory(device: torch.device) -> int | None:
    """The most bytes used so far: by tensors on a CUDA GPU, and otherwise by the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def keep_freed_memory(keep: bool) -> None:
    """Set whether glibc keeps large freed blocks. That saves page faults in each step, but holds idle memory."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt:
        mallopt(-4, 0 if keep else 65536)  # M_MMAP_MAX
        mallopt(-1, 2**30 if keep else 2**17)  # M_TRIM_THRESHOLD
