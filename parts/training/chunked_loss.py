"""The loss and its gradients in chunks of tokens, so that the logits never exist whole."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.amp import GradScaler

from model import IGNORE, Output, Transformer
from parts.errors import note
from parts.training.cpu_kernels import FasterOnCpu
from parts.training.scoring import evaluating


class ScoreInChunks:
    """Wraps model.score. Autograd differentiates each chunk at once, and then its logits can go.

    That is right for any score that is a mean over tokens, which is checked; any other is given whole batches.
    """

    def __init__(self, model: Transformer, scaler: GradScaler | None = None, sampled_softmax: int = 0) -> None:
        self.model, self.plain, self.scaler = model, model.score, scaler or GradScaler(enabled=False)
        self.sampled_softmax = sampled_softmax
        self.agrees: bool | None = None

    def __call__(self, hidden: Tensor, targets: Tensor) -> Output:
        if torch.compiler.is_compiling() or not (rows := self.chunk_rows(hidden)):  # the compiler fuses the loss
            return self.plain(hidden, targets)
        if self.agrees is None:
            self.agrees = self._agrees_with_one_call(hidden)
            if not self.agrees:
                note("model.score is not a mean over tokens, so it is given whole batches, which takes more memory")
        if not self.agrees:
            return self.plain(hidden, targets)
        return self._score(hidden, targets, rows, self.scaler.scale(torch.ones((), device=hidden.device)))

    def chunk_rows(self, hidden: Tensor) -> int:
        """0 unless the logits would take much memory, or on a CPU much of the time."""
        config, tokens = self.model.config, hidden.size(0) * hidden.size(1)
        if self.sampled_softmax and self.model.training:  # more tokens would have too many targets for its candidates
            return math.ceil(tokens / math.ceil(tokens / (2.5 * self.sampled_softmax)))
        on_a_cpu = 2**23 if torch.is_grad_enabled() else 2**21  # or each evaluation would leave the heap larger
        rows = max(256, (on_a_cpu if hidden.is_cpu else 2**27) // config.vocab_size)
        head_is_slow = hidden.is_cpu and config.vocab_size > 8 * config.n_layer * config.n_embd
        if tokens <= (rows // 8 if head_is_slow else rows):
            return 0
        return math.ceil(tokens / max(1, tokens // rows))  # equal chunks, none left small

    def _score(self, hidden: Tensor, targets: Tensor, rows: int, scale: Tensor) -> Output:
        training = torch.is_grad_enabled()
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        total = (targets != IGNORE).sum().clamp(min=1)
        parts, hidden_gradients, weight_gradients = [], [], dict[Tensor, Tensor]()
        for states, wanted in zip(hidden.flatten(0, 1).split(rows), targets.flatten().split(rows), strict=True):
            states = states.detach().requires_grad_(training)
            with FasterOnCpu(weight_gradients) if hidden.is_cpu else nullcontext():
                output = self.plain(states[None], wanted[None])
            share = (wanted != IGNORE).sum() / total
            parts.append(share * torch.stack([*output[:3], *output.terms.values()]).detach())
            if training:  # fp16's scale applies here too, or small gradients would vanish and large ones go unnoticed
                gradients = torch.autograd.grad(output.objective * share * scale, [states, *weights], allow_unused=True)
                hidden_gradients.append(gradients[0])
                for weight, gradient in zip(weights, gradients[1:], strict=True):
                    if gradient is not None and weight in weight_gradients:
                        weight_gradients[weight] += gradient
                    elif gradient is not None:
                        weight_gradients[weight] = gradient.contiguous()
                del gradients, gradient
        objective, loss, accuracy, *terms = torch.stack(parts).sum(0)
        if training:
            known = [torch.cat(hidden_gradients).view(hidden.shape), *weight_gradients.values()]
            objective = _KnownGradients.apply(objective, known, scale, hidden, *weight_gradients)
        return Output(objective, loss, accuracy, dict(zip(output.terms, terms, strict=True)))

    def _agrees_with_one_call(self, hidden: Tensor) -> bool:
        """On two short rows, cut unevenly, with one chunk that has no targets."""
        random, device = torch.Generator().manual_seed(0), hidden.device
        states = torch.randn(2, 8, hidden.size(2), generator=random).to(device).requires_grad_()
        targets = torch.randint(self.model.config.vocab_size, (2, 8), generator=random).to(device)
        targets[0, :6] = IGNORE
        with torch.enable_grad(), torch.autocast(device.type, enabled=False), evaluating(self.model):
            outputs = self.plain(states, targets), self._score(states, targets, 5, states.new_ones(()))
            whole, chunked = (torch.autograd.grad(output.objective, states)[0] for output in outputs)
        same_value = torch.isclose(outputs[0].objective, outputs[1].objective, rtol=1e-4)
        return bool(same_value and (whole - chunked).norm() <= 1e-3 * whole.norm())


class _KnownGradients(torch.autograd.Function):
    """Ties a value to the `inputs` that it came from, given its gradients by them times `scale`."""

    @staticmethod
    def forward(ctx, value: Tensor, gradients: list[Tensor], scale: Tensor, *inputs: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
        ctx.gradients, ctx.scale = gradients, scale
        return value.clone()

    @staticmethod
    def backward(ctx, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[no-untyped-def]
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, None, *(gradient.mul_(upstream / ctx.scale) for gradient in gradients)
