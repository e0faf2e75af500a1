"""Faster forms of four of torch's operations on a CPU. They answer the very calls that model.py makes, from outside.

A call that has been edited, with other options or another function, goes to torch.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_TORCHS_ATTENTION = F.scaled_dot_product_attention
_MOST_KEYS = 1280  # beyond them, the weights take too much memory
_PLAIN_OPTIONS = {"reduction": "none", "ignore_index": -100, "label_smoothing": 0.0}


class _CrossEntropy(torch.autograd.Function):
    """torch works out the probabilities again for the gradient. This keeps them, and turns them into it in place."""

    @staticmethod
    def forward(ctx, logits: Tensor, targets: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
        ctx.counts, ctx.targets = targets != -100, targets.clamp(min=0)[:, None]
        ctx.probabilities = logits.softmax(-1)
        likelihoods = ctx.probabilities.gather(1, ctx.targets)[:, 0]
        if (likelihoods < 1e-30).any():  # too small to give its logarithm
            return F.cross_entropy(logits, targets, reduction="none")
        return -likelihoods.log() * ctx.counts

    @staticmethod
    def backward(ctx, upstream: Tensor) -> tuple[Tensor, None]:  # type: ignore[no-untyped-def]
        gradient, ctx.probabilities = ctx.probabilities, None
        gradient.scatter_add_(1, ctx.targets, gradient.new_full(ctx.targets.shape, -1))
        return gradient.mul_((upstream * ctx.counts)[:, None]), None


class _Linear(torch.autograd.Function):
    """Adds the weight's gradient to `total`, where torch would allocate one as large as the head for each chunk."""

    @staticmethod
    def forward(ctx, x: Tensor, weight: Tensor, total: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
        ctx.save_for_backward(x, weight)
        ctx.total = total
        return F.linear(x, weight).detach()  # not a view, so that it may be changed in place

    @staticmethod
    def backward(ctx, upstream: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[no-untyped-def]
        x, weight = ctx.saved_tensors
        ctx.total.addmm_(upstream.flatten(0, -2).T, x.flatten(0, -2))
        return upstream @ weight, None, None


class FasterOnCpu(TorchFunctionMode):
    """For the head and the loss, where it saves about a tenth of a step's time and memory."""

    def __init__(self, weight_gradients: dict[Tensor, Tensor]) -> None:
        super().__init__()
        self.weight_gradients = weight_gradients

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        options = {key: value for key, value in (kwargs or {}).items() if value is not None}
        if function in (F.cross_entropy, Tensor.argmax) and args[0].is_cpu and args[0].dtype == torch.float32:
            if function is Tensor.argmax and args[1:] == (-1,) and not options:
                return torch.as_tensor(args[0].detach().numpy().argmax(-1))  # numpy's is vectorised
            if function is F.cross_entropy and options == _PLAIN_OPTIONS and (args[0].dim(), args[1].dim()) == (2, 1):
                return _CrossEntropy.apply(*args)
        if function is F.linear and len(args) == 3 and not options and not torch.is_autocast_enabled("cpu"):
            x, weight, bias = args
            is_trained = isinstance(weight, torch.nn.Parameter) and weight.requires_grad
            if is_trained and bias is None and x.requires_grad and x.dim() > 1:
                if weight not in self.weight_gradients:
                    self.weight_gradients[weight] = torch.zeros_like(weight)
                return _Linear.apply(x, weight.detach(), self.weight_gradients[weight])
        return function(*args, **kwargs or {})


def _attention(*arguments: Any, **options: Any) -> Tensor:
    """In bf16, two matmuls and a softmax are 3 to 6 times as fast as torch's fused kernel."""
    if len(arguments) != 6 or options:
        return _TORCHS_ATTENTION(*arguments, **options)
    q, k, v, mask, dropout, is_causal = arguments
    is_plain = q.shape[:2] == k.shape[:2] and (
        is_causal if mask is None else mask.dtype == torch.bool and mask.dim() == 2
    )
    if not (is_plain and q.is_cpu and q.dtype == torch.bfloat16 and k.size(2) <= _MOST_KEYS):
        return _TORCHS_ATTENTION(*arguments, **options)
    visible = torch.ones(q.size(2), k.size(2), dtype=torch.bool).tril() if mask is None else mask
    bias, outputs = torch.where(visible, 0.0, -torch.inf).to(q.dtype), []
    for start in range(0, q.size(2), 256):
        rows, keys = slice(start, start + 256), slice(start + 256 if is_causal else None)
        weights = (q[:, :, rows] * q.size(3) ** -0.5 @ k[:, :, keys].mT).add_(bias[rows, keys]).softmax(-1)
        outputs.append(F.dropout(weights, dropout) @ v[:, :, keys])
    return torch.cat(outputs, dim=2)


def speed_up_attention(device: torch.device, dtype: torch.dtype) -> None:
    """For the rest of this process, provided that it gives torch's results."""
    if device.type != "cpu" or dtype != torch.bfloat16:
        return
    q, k, v = torch.randn(3, 1, 2, 260, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    calls = [(q, k, v, None, 0.0, True), (q, k, v, torch.ones(260, 260, dtype=torch.bool).tril().triu(-9), 0.0, False)]
    if all(torch.allclose(_attention(*call), _TORCHS_ATTENTION(*call), atol=0.05) for call in calls):
        F.scaled_dot_product_attention = _attention
