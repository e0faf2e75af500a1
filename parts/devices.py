"""What `auto` means on this hardware: device and precision; and the device's limits."""

import ctypes
import math
import shutil
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from model import Transformer
from parts.busy_cpu import give_way_when_busy
from parts.errors import note


def choose_device(name: str) -> torch.device:
    might_have_gpu = torch.cuda.is_available() or torch.backends.mps.is_available() or shutil.which("nvidia-smi")
    if name != "cpu" and (name != "auto" or might_have_gpu):
        from parts.gpus import open_gpu

        if device := open_gpu(name):
            return device
    keep_freed_memory(True)
    give_way_when_busy()
    return torch.device("cpu")


def keep_freed_memory(keep: bool) -> None:
    """Whether glibc keeps large freed blocks. If it does not, each step faults them in again, but none lies idle."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(-4, 0 if keep else 65536)  # M_MMAP_MAX
        mallopt(-1, 2**30 if keep else 2**17)  # M_TRIM_THRESHOLD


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
    values = torch.stack(list(scalars.values()))
    if values.is_cuda:
        from parts.gpus import read_without_stalling

        return read_without_stalling(list(scalars), values)
    return lambda: dict(zip(scalars, values.tolist(), strict=True))


def can_retry_at_lower_scale(scaler: GradScaler, loss: float) -> bool:
    """After a step that was not finite: whether only fp16's gradients overflowed. The scale never stays below 1."""
    if scaler.get_scale() < 1:
        scaler.update(1.0)
        return False
    return scaler.is_enabled() and math.isfinite(loss)


def flops_per_token(model: Transformer) -> int:
    """Of a forward and backward pass, if every matrix is used once and attention is counted as dense."""
    weights = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, nn.Linear))
    cfg, keys = model.config, min(model.config.window or math.inf, model.config.block_size)
    return 6 * weights + 12 * cfg.n_layer * cfg.n_head * cfg.head_dim * int(keys)


def peak_memory(device: torch.device) -> int | None:
    """In bytes: tensors on a GPU, the whole process elsewhere."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
