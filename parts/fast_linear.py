"""Linear layers for decoding, swapped in from outside the model. With few rows, reading the weights is all the cost."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEW_ROWS = 16


class _SplitLinear(nn.Module):
    """A CPU runs a one-row matmul on one core. As a batch over slices of the weights, it runs on all of them."""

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


def speed_up_decoding(model: nn.Module, int8: bool = False) -> None:
    """Change `model`, already on its device, in place. It can no longer be trained or saved."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and int8 and min(layer.weight.shape) >= 16:  # routers and the like stay exact
            model.set_submodule(name, _Int8Linear(layer))
        elif isinstance(layer, nn.Linear) and layer.weight.is_cpu and layer.weight.numel() >= 2**17:
            model.set_submodule(name, _SplitLinear(layer))
