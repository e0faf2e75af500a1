"""Leaner forms of three of torch's operations, for chunks on a CPU. They save about a tenth of time and memory."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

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
    """Within it, these very calls are answered faster. Any other call, or other options, go to torch."""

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
