"""Stand-ins for linear layers that make decoding faster, since its main cost is reading the weights."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parts.errors import note

_FEW_ROWS = 16


class _StandIn(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = layer.in_features, layer.out_features, layer.bias


class _SplitLinear(_StandIn):
    """A one-row matmul as a batch over slices of the weights, which runs on all cores."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer)
        self.weight = layer.weight
        count = math.gcd(layer.out_features, 2 ** math.ceil(math.log2(torch.get_num_threads())))
        self.slices = layer.weight.detach().unflatten(0, (count, -1))

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() != self.in_features:
            return F.linear(x, self.weight, self.bias)
        columns = x.reshape(1, -1).T.expand(len(self.slices), -1, -1)  # (slices, inputs, 1)
        y = torch.bmm(self.slices, columns).view(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias


class _CastLinear(_StandIn):
    """Keeps the 16-bit weights that autocast would make anew for each token."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__(layer)
        self.weight = layer.weight
        self.cast_weight = layer.weight.detach().to(dtype)
        self.cast_bias = None if layer.bias is None else layer.bias.detach().to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            return F.linear(x, self.cast_weight, self.cast_bias)
        return F.linear(x, self.weight, self.bias)  # a variant has asked for full precision


class Int8Linear(_StandIn):
    """Each row of weights as int8 with one scale."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer)
        weight = layer.weight.detach()
        self.scales = (weight.abs().amax(1) / 127).clamp(min=1e-12).bfloat16()
        self.quantized = (weight / self.scales[:, None]).round().clamp(-127, 127).to(torch.int8)
        # torch's kernel wants bf16 activations, and rows that are whole vectors long.
        self.has_kernel = weight.is_cpu and layer.in_features % 16 == 0

    @property
    def weight(self) -> Tensor:
        return self.quantized * self.scales[:, None].float()

    def forward(self, x: Tensor) -> Tensor:
        if not self.has_kernel or x.numel() > _FEW_ROWS * self.in_features:
            return F.linear(x, self.weight, self.bias)
        rows = x.reshape(-1, self.in_features).bfloat16().contiguous()
        y = torch._weight_int8pack_mm(rows, self.quantized, self.scales).to(x.dtype).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


def _one_row_uses_one_core() -> bool:
    """MKL does so on AMD's CPUs. On Intel's it uses them all, and splitting the weights would halve its speed."""
    return torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def _is_edited(layer: nn.Linear) -> bool:
    """Whether it is more than a matrix and a bias. A stand-in would drop the rest."""
    usual = {*vars(nn.Module()), "in_features", "out_features", "init_std"}
    holds_more = vars(layer).keys() - usual or layer.state_dict().keys() - {"weight", "bias"}
    has_parts = [*layer.children(), *layer.buffers()]
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks  # torch has no public way to ask
    return type(layer) is not nn.Linear or bool(holds_more or has_parts or has_hooks)


def speed_up_decoding(model: nn.Module, int8: bool = False, dtype: torch.dtype = torch.float32) -> None:
    """Change `model`, already on its device, in place. It can no longer be trained or saved. `dtype` is autocast's."""
    split, edited = _one_row_uses_one_core(), []
    for name, layer in list(model.named_modules()):
        if not isinstance(layer, nn.Linear):
            continue
        if _is_edited(layer):
            edited.append(name)
        elif int8 and min(layer.weight.shape) >= 16:  # routers and the like stay exact
            model.set_submodule(name, Int8Linear(layer))
        elif dtype != torch.float32:
            model.set_submodule(name, _CastLinear(layer, dtype))
        elif split and layer.weight.is_cpu and layer.weight.numel() >= 2**17:
            model.set_submodule(name, _SplitLinear(layer))
    if int8 and edited:
        others = f" and {len(edited) - 1} more" if len(edited) > 1 else ""
        note(f"--int8 rounds only plain linear layers. These were edited, and stay as they are: {edited[0]}{others}")
