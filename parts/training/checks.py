"""Checks on the model: that it trains what it computes, and that its numbers are finite."""

import torch
import torch.nn.functional as F

from model import Transformer
from parts import devices
from parts.data.batches import Data
from parts.errors import UserError, note
from parts.training.evaluation import score_in_chunks


def check_before_training(model: Transformer, data: Data, dtype: torch.dtype) -> None:
    if not is_healthy(model, data, dtype):
        raise UserError("the model's loss or gradients are not finite before any training. Try --dtype=float32.")
    row = data.example(1).tokens[:, :64]
    tokens, targets = row, row.roll(-1, dims=1)
    model.eval()
    # A new model's logits are so small that a cap or a clamp would leave them alone, so try large ones too.
    for gain in (1, 300):
        with torch.no_grad(), model.norm.register_forward_hook(lambda _, __, hidden, gain=gain: hidden * gain):
            trained, plain = model(tokens, targets).loss, F.cross_entropy(model(tokens)[0].float(), targets[0])
        if not torch.isclose(trained, plain, rtol=1e-4, atol=1e-6):
            raise UserError(
                f"the training loss ({trained:.6g}) is not the cross-entropy of model.logits() ({plain:.6g}), so one "
                "model would be trained and another sampled. Change the logits in Transformer.to_logits, which both "
                "use; and put another loss in the `objective` of score_tokens, leaving its `loss` plain."
            )
    model.train()


def is_healthy(model: Transformer, data: Data, dtype: torch.dtype) -> bool:
    """Whether the weights are finite, and give a finite loss and gradients on one row."""
    model.eval().zero_grad()
    with devices.autocast(data.world.device, dtype):
        objective = model(*data.example(1), score=score_in_chunks(model, 1)).objective
    objective.backward()
    tensors = [tensor for weight in model.parameters() for tensor in (weight, weight.grad) if tensor is not None]
    norm = data.world.whole(torch.nn.utils.get_total_norm(tensors))
    model.train().zero_grad()
    return not data.world.any(not (objective + norm).isfinite())


def warn_of_untrained_weights(model: Transformer) -> None:
    """After a step."""
    if names := [name for name, weight in model.named_parameters() if weight.requires_grad and weight.grad is None]:
        note(f"warning: the objective does not depend on these weights, so they do not train: {', '.join(names)}")
