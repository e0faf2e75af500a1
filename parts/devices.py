"""The hardware: which device and precision `auto` means, how to get the most from them, and their limits."""

import ctypes
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Thread, main_thread

import torch
from torch import Tensor

from parts.errors import UserError, note

# Dense 16-bit TFLOP/s by part of the device's name. The first match counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_SCHEDULER = Path("/proc/self/schedstat")  # Linux's; the second number is nanoseconds spent queueing for a CPU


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
        give_way_when_busy()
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


def read_later(scalars: dict[str, Tensor]) -> Callable[[], dict[str, float]]:
    """Start bringing `scalars` to the host. The result waits for them, and not for work that is queued after this."""
    values, arrived = torch.stack(list(scalars.values())), None
    if values.is_cuda:
        values, arrived = values.to("cpu", non_blocking=True), torch.cuda.Event()
        arrived.record()

    def read() -> dict[str, float]:
        if arrived is not None:
            arrived.synchronize()
        return dict(zip(scalars, values.tolist(), strict=True))

    return read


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


def give_way_when_busy() -> None:
    """torch's waiting threads spin, which is fastest alone and ruinous beside other programs.

    GNU's OpenMP all but stops spinning while it has more threads than there are CPUs. So when this process has to
    queue for a CPU, it starts some idle OpenMP threads for a while. No result changes.
    """
    is_decided = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    if _SCHEDULER.exists() and torch.get_num_threads() > 1 and not is_decided:
        Thread(target=_watch_the_queue).start()  # no daemon, since one that is inside torch at the exit aborts


def _watch_the_queue() -> None:
    while main_thread().is_alive():
        before = _queued_seconds()
        main_thread().join(0.25)
        if _queued_seconds() - before > 0.1 and main_thread().is_alive():
            for _ in range(len(os.sched_getaffinity(0)) // torch.get_num_threads()):
                Thread(target=_hold_idle_threads).start()
            main_thread().join(10)


def _queued_seconds() -> float:
    try:
        return sum(int(file.read_text().split()[1]) for file in _SCHEDULER.parent.glob("task/*/schedstat")) / 1e9
    except OSError:  # a thread has just ended
        return math.nan


def _hold_idle_threads() -> None:
    torch.ones(2**20)  # large enough to start a team of threads, which lasts as long as this one
    main_thread().join(10)
