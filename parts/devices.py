"""The hardware: which device and precision `auto` means, how to get the most from them, and their limits."""

import ctypes
import math
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from parts.errors import UserError, note

# Dense 16-bit TFLOP/s by part of the device's name. The first match counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_WORTH_COMPILING = {"cpu": 3e14, "cuda": 5e15}  # A rank that does this many FLOPs earns back the time to compile.


def choose_device(name: str) -> torch.device:
    """The device that the setting names, for this process."""
    if name == "auto":
        has_mps = torch.backends.mps.is_available() and "WORLD_SIZE" not in os.environ  # it cannot work in a group
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
        if name == "cpu" and (reason := _why_no_gpu()):
            note(f"warning: using the CPU.{reason}")
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or not (index or "0").isdigit():
        raise UserError(f"device must be auto, cpu, mps, cuda or cuda:N, not {name!r}.")
    if kind == "cpu":
        keep_freed_memory("WORLD_SIZE" not in os.environ)  # a group may shard, and then frees whole models and blocks
        return torch.device("cpu")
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


@cache
def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # without these instructions bf16 is many times slower than fp32
        native_bf16 = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    if name == "auto":
        name = "bfloat16" if native_bf16 else "float16" if device.type == "cuda" else "float32"
    elif name == "bfloat16" and not native_bf16:
        note(f"bfloat16 may be very slow on this {device.type} device; --dtype=auto picks what it runs well")
    return getattr(torch, name)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, None if dtype == torch.float32 else dtype, enabled=dtype != torch.float32)


def seed_dropout(device: torch.device, *keys: int) -> None:
    """Seeded afresh for each step, dropout has no state to save, and nothing between steps can disturb it."""
    seed = hash(keys) % 2**32
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        getattr(torch, device.type).manual_seed(seed)


def should_compile(setting: bool | str, flops: float, device: torch.device) -> bool:
    """`setting` is train.py's `compile`, and `flops` is the work of one rank in the whole run."""
    if setting == "auto":
        return flops > _WORTH_COMPILING.get(device.type, math.inf)
    return bool(setting)


@contextmanager
def compiler_fallback(insist: bool) -> Iterator[None]:
    """Turns the compiler's failure into a note, or if the user asked for compiling into a short error."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        problem = f"torch.compile failed ({(str(error).strip() or repr(error)).splitlines()[0]})"
        if insist:
            raise UserError(f"{problem}. Install what it lacks, or pass --compile=False.") from None
        note(f"{problem}; going on without it")


def peak_flops(device: torch.device) -> float:
    """In 16 bits; 0 if it is not known."""
    words = f"{torch.cuda.get_device_name(device)} ".replace("-", " ") if device.type == "cuda" else ""
    return next((1e12 * peak for part, peak in _PEAK_TFLOPS.items() if f"{part} " in words), 0)


def total_memory(device: torch.device) -> float:
    """The bytes that one process can have."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def peak_memory(device: torch.device) -> int | None:
    """In bytes: tensors on a GPU, the whole process elsewhere."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def keep_freed_memory(keep: bool) -> None:
    """Whether glibc keeps large freed blocks. If it does not, each step faults them in again, but none lies idle."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(-4, 0 if keep else 65536)  # M_MMAP_MAX
        mallopt(-1, 2**30 if keep else 2**17)  # M_TRIM_THRESHOLD
