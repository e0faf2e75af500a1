"""What is asked of the model, whatever has been edited: that it is honest, that it is finite, and what it costs."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from model import Cache, Output, Transformer, full_float32
from parts import devices
from parts.data.batches import Batch, Data
from parts.distributed import whole
from parts.errors import UserError, note
from parts.training.scoring import Forward, evaluating

if TYPE_CHECKING:
    from train import Settings

_LENGTH = 48  # tokens in a check


def check_before_training(
    model: Transformer, forward: Forward, data: Data, dtype: torch.dtype, cfg: "Settings"
) -> None:
    if not is_healthy(model, forward, data, dtype):
        raise UserError("the model's loss or gradients are not finite before any training. Try --dtype=float32.")
    check_causal(model, forward, data, cfg)
    if terms := _terms_left_out(model, forward, _rows(data)[0]):
        raise UserError(
            f"forward_batch never asks the model for its losses, so these would be left out: {', '.join(terms)}. "
            "Start from net(batch.tokens, batch.targets, batch.sources), and add to its `objective`."
        )
    # A new model's logits are so small that a cap or a clamp would leave them alone, so try large ones too.
    for gain in (1, 300):
        with model.norm.register_forward_hook(lambda _, __, hidden, gain=gain: hidden * gain), evaluating(model):
            trained, plain = _two_losses(model, forward, _rows(data)[0])
        if not math.isclose(trained, plain, rel_tol=1e-4, abs_tol=1e-6):
            raise UserError(
                f"the training loss ({trained:.6g}) is not the cross-entropy of model.logits() ({plain:.6g}), so one "
                "model would be trained and another sampled. Change the logits in Transformer.to_logits, which both "
                "use; and put another loss in the `objective`, leaving the `loss` plain."
            )


def _rows(data: Data) -> list[Batch]:
    """Two short batches of one row."""
    tokens, _, sources = data.example(1)
    return [Batch(row, row.roll(-1, 1), sources) for row in (tokens[:, :_LENGTH], tokens[:, :_LENGTH].flip(1))]


@torch.no_grad()
def _terms_left_out(model: Transformer, forward: Forward, batch: Batch) -> list[str]:
    """If `forward` takes only logits from the model, those that it would have reported when given targets."""
    outputs: list[Output | Tensor] = []
    with model.register_forward_hook(lambda _, __, output: outputs.append(output)):
        forward(model, batch)
    return [] if any(isinstance(output, Output) for output in outputs) else sorted(model(*batch).terms)


@torch.no_grad()
def _two_losses(model: Transformer, forward: Forward, batch: Batch) -> tuple[float, float]:
    """As reported, and from the logits: of the tokens that the model was given, which `forward` may have altered."""
    given = batch._asdict()
    with model.register_forward_pre_hook(lambda _, inputs: given.update(zip(batch._fields, inputs, strict=False))):
        reported = forward(model, batch).loss
    return reported.item(), F.cross_entropy(model(given["tokens"])[0].float(), given["targets"][0]).item()


@torch.no_grad()
def check_causal(model: Transformer, forward: Forward, data: Data, cfg: "Settings") -> None:
    """A fault must show on two rows. On one, rounding may just have tipped a choice, as between two experts."""
    if not cfg.check_causal:
        return
    faults = {
        "its state at one token depends on later tokens, so its loss means nothing. Look for a layer that mixes "
        "positions without a mask, or shifts them the wrong way": lambda row: _sees_ahead(model, forward, row),
        "with a cache it gives other logits than without, so samples would not be this model's. A layer that looks "
        "back must keep what it needs with ctx.cache.extend. In `attend`, a single token's heads may stand where its "
        "queries would": lambda row: _differs_with_cache(model, row.tokens),
    }
    for fault, shows in faults.items():
        with full_float32(data.world.device), evaluating(model):
            if all(data.world.any(shows(row)) for row in _rows(data)):
                raise UserError(
                    f"the model fails a check: {fault}. These weights were not saved. "
                    "For a model that is meant to be so, add --check_causal=False."
                )


def _sees_ahead(model: Transformer, forward: Forward, batch: Batch) -> bool:
    def states(tokens: Tensor) -> Tensor:  # (1, T, C)
        seen: list[Tensor] = []
        devices.seed_dropout(tokens.device, 0)  # the same noise, if `forward` adds any
        with model.norm.register_forward_hook(lambda _, __, hidden: seen.append(hidden)):
            forward(model, batch._replace(tokens=tokens))
        return torch.cat(seen)

    length, before, differs = batch.tokens.size(1), states(batch.tokens), []
    for cut in (max(1, length // 2), length // 2 + 1):  # one of them lies within a pair or a chunk of positions
        altered = torch.cat([batch.tokens[:, :cut], (batch.tokens[:, cut:] + 1) % model.config.vocab_size], dim=1)
        differs.append(_differ(states(altered)[:, :cut], before[:, :cut], 1e-4))
    return any(differs)


def _differs_with_cache(model: Transformer, tokens: Tensor) -> bool:
    cache, half = Cache(tokens.size(1)), max(1, tokens.size(1) // 2)
    pieces = [piece for piece in tokens.tensor_split([half, half + 1, half + 2], dim=1) if piece.numel()]
    return _differ(torch.cat([model(piece, cache=cache) for piece in pieces], dim=1), model(tokens), 1e-3)


def _differ(one: Tensor, other: Tensor, tolerance: float) -> bool:
    """False for numbers that are not finite, which are another check's business."""
    return bool((one - other).abs().max() > tolerance * other.abs().max())


def is_healthy(model: Transformer, forward: Forward, data: Data, dtype: torch.dtype) -> bool:
    """Whether the weights are finite, and give a finite loss and gradients on one row."""
    model.zero_grad()
    with devices.autocast(data.world.device, dtype), evaluating(model):
        objective = forward(model, data.example(1)).objective
    objective.backward()
    tensors = [tensor for weight in model.parameters() for tensor in (weight, weight.grad) if tensor is not None]
    norm = whole(torch.nn.utils.get_total_norm(tensors))
    model.zero_grad()
    return not data.world.any(not (objective + norm).isfinite())


def count_flops(model: Transformer, forward: Forward, data: Data) -> float:
    """For each token, of a forward and a backward pass. It also names the weights that this does not reach."""
    batch, recomputes = data.example(1), model.config.activation_checkpointing
    model.config.activation_checkpointing = False  # a way to save memory, and no part of the model's arithmetic
    with torch.no_grad():  # a fast path checks itself at its first call
        forward(model, batch)
    with _FlopCounter() as counter:
        forward(model, batch).objective.backward()
    model.config.activation_checkpointing = recomputes
    if names := [name for name, weight in model.named_parameters() if weight.requires_grad and weight.grad is None]:
        note(f"warning: the objective does not depend on these weights, so they do not train: {', '.join(names)}")
    model.zero_grad()
    return data.world.on_main(lambda: counter.total / batch.tokens.numel())


class _FlopCounter(TorchDispatchMode):
    """With torch's formulas, but for attention: each device has its own kernels, which it counts unequally or not."""

    total = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import the compiler, which takes seconds

    def __torch_dispatch__(
        self, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        result, operation = function(*args, **kwargs or {}), function.overloadpacket  # type: ignore[attr-defined]
        operation = torch.ops.aten.addmm if operation is torch.ops.aten.addmm_ else operation
        if "scaled_dot_product" in str(operation):
            is_backward = str(operation).endswith("backward")
            q, k, v = args[1:4] if is_backward else args[:3]
            self.total += (4 if is_backward else 2) * q.shape[:-1].numel() * k.size(-2) * (q.size(-1) + v.size(-1))
        elif operation in flop_registry:
            self.total += flop_registry[operation](*args, **kwargs or {}, out_val=result)
        return result
