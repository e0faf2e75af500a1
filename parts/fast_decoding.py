"""Faster decoding, applied from outside the model. Its costs are reading the weights, and torch's small operations."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Context
from parts.devices import compiler_fallback

_FEW_ROWS = 16


class _SplitLinear(nn.Module):
    """A one-row matmul as a batch over slices of the weights, which runs on all cores."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        slices = math.gcd(layer.out_features, 2 ** math.ceil(math.log2(torch.get_num_threads())))
        self.slices = layer.weight.detach().unflatten(0, (slices, -1))

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() != x.size(-1):
            return F.linear(x, self.weight, self.bias)
        y = torch.bmm(self.slices, x.reshape(1, -1).T.expand(len(self.slices), -1, -1)).view(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias


class _Int8Linear(nn.Module):
    """Each row of weights as int8 with one scale."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.scales = (layer.weight.detach().abs().amax(1) / 127).clamp(min=1e-12).bfloat16()
        self.quantized = (layer.weight.detach() / self.scales[:, None]).round().clamp(-127, 127).to(torch.int8)
        self.bias = layer.bias
        # torch's kernel wants bf16 activations, and rows that are whole vectors long.
        self.has_kernel = layer.weight.is_cpu and layer.in_features % 16 == 0

    @property
    def weight(self) -> Tensor:
        return self.quantized * self.scales[:, None].float()

    def forward(self, x: Tensor) -> Tensor:
        if not self.has_kernel or x.numel() > _FEW_ROWS * x.size(-1):
            return F.linear(x, self.weight, self.bias)
        rows = x.reshape(-1, x.size(-1)).bfloat16().contiguous()
        y = torch._weight_int8pack_mm(rows, self.quantized, self.scales).to(x.dtype).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


def _one_row_uses_one_core() -> bool:
    """MKL does so on AMD's CPUs. On Intel's it uses them all, and splitting the weights would halve its speed."""
    return torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def _compile_single_tokens(model: Any) -> None:
    plain, compiled = model.hidden_states, torch.compile(model.hidden_states, dynamic=True)

    def hidden_states(ctx: Context) -> Tensor:
        # Prompts, drafts and the first two positions would each cost another compilation.
        if ctx.tokens.size(1) > 1 or not ctx.cache or ctx.cache.length < 2:
            return plain(ctx)
        with compiler_fallback(insist=True):
            return compiled(ctx)

    model.hidden_states = hidden_states


def speed_up_decoding(model: nn.Module, int8: bool = False, compile: bool = False) -> None:
    """Change `model`, already on its device, in place. It can no longer be trained or saved."""
    split = _one_row_uses_one_core()
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and int8 and min(layer.weight.shape) >= 16:  # routers and the like stay exact
            model.set_submodule(name, _Int8Linear(layer))
        elif isinstance(layer, nn.Linear) and split and layer.weight.is_cpu and layer.weight.numel() >= 2**17:
            model.set_submodule(name, _SplitLinear(layer))
    if compile:
        _compile_single_tokens(model)
