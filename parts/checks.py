"""Checks that catch the usual mistakes of an edited model, before they give a wrong result."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Cache, Output, Transformer, full_float32
from parts import devices
from parts.batches import Batch, Data
from parts.distributed import unsharded
from parts.errors import UserError, note
from parts.timing import Forward, forward_backward

_ROW_LENGTH = 48  # tokens in a row that a check uses


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode for a while."""
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)


class ModelChecks:
    def __init__(self, model: Transformer, forward: Forward, data: Data, autocast: torch.autocast) -> None:
        self.model = model
        self.forward = forward
        self.data = data
        self.autocast = autocast
        # Two short batches of one row each: the start of the training text, and the same tokens backwards.
        tokens, _, sources = data.example(1)
        start = tokens[:, :_ROW_LENGTH]
        self.rows = [Batch(row, row.roll(-1, 1), sources) for row in (start, start.flip(1))]

    def check_before_training(self, check_causal: bool) -> None:
        if not self.weights_are_finite():
            raise UserError("the model's loss or gradients are not finite before any training. Try --dtype=float32.")
        if check_causal:
            self.check_causal()
        self._check_no_loss_is_left_out()
        self._check_loss_is_cross_entropy()
        self._mention_unused_weights()

    def weights_are_finite(self) -> bool:
        """Whether the weights are finite, and give a finite loss and finite gradients on one row."""
        self.model.zero_grad()
        with evaluating(self.model):
            objective = forward_backward(self.model, self.forward, self.data.example(1), self.autocast)
        weights = list(self.model.parameters())
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        norm = unsharded(torch.nn.utils.get_total_norm(weights + gradients))
        self.model.zero_grad()
        return not self.data.world.any(not (objective + norm).isfinite())

    @torch.no_grad()
    def check_causal(self) -> None:
        """Stop if a position sees later tokens, or if decoding with the KV cache gives different logits."""
        if self._fails_on_both_rows(self._sees_later_tokens):
            problem = (
                "its state at one token depends on later tokens, so its loss means nothing. Look for a layer that "
                "mixes positions without a mask, or shifts them the wrong way"
            )
        elif self._fails_on_both_rows(self._differs_with_cache):
            problem = (
                "with a cache it gives different logits than without, so its samples would be wrong. A layer that "
                "looks at earlier positions must store what it needs with ctx.cache.extend"
            )
        else:
            return
        raise UserError(
            f"the model fails a check: {problem}. These weights were not saved. "
            "If the model is meant to work this way, add --check_causal=False."
        )

    def _fails_on_both_rows(self, fails: Callable[[Batch], bool]) -> bool:
        """On a single row, rounding might just have tipped a choice, such as that between two experts."""
        with full_float32(self.data.world.device), evaluating(self.model):
            return all(self.data.world.any(fails(row)) for row in self.rows)

    def _sees_later_tokens(self, batch: Batch) -> bool:
        def final_states(tokens: Tensor) -> Tensor:  # (1, T) -> (1, T, C)
            seen: list[Tensor] = []
            devices.seed_dropout(tokens.device, 0)  # If forward_batch adds noise, each call gets the same.
            with self.model.norm.register_forward_hook(lambda _, __, hidden: seen.append(hidden)):
                self.forward(self.model, batch._replace(tokens=tokens))
            return torch.cat(seen)

        # Change the tokens from `cut` on, and see whether the states before it change.
        # Two cuts are tried, so that one falls inside any pair or chunk of positions that a layer mixes.
        original = final_states(batch.tokens)
        half = batch.tokens.size(1) // 2
        differs = []
        for cut in (max(1, half), half + 1):
            changed = batch.tokens.clone()
            changed[:, cut:] = (changed[:, cut:] + 1) % self.model.config.vocab_size
            differs.append(_differ(final_states(changed)[:, :cut], original[:, :cut], 1e-4))
        return any(differs)

    def _differs_with_cache(self, batch: Batch) -> bool:
        # Feed the row as a prompt, two single tokens, and the rest.
        length = batch.tokens.size(1)
        half = max(1, length // 2)
        pieces = batch.tokens.tensor_split([half, half + 1, half + 2], dim=1)
        cache = Cache(length)
        cached = torch.cat([self.model(piece, cache=cache) for piece in pieces if piece.numel()], dim=1)
        return _differ(cached, self.model(batch.tokens), 1e-3)

    @torch.no_grad()
    def _check_no_loss_is_left_out(self) -> None:
        """A forward_batch that takes only logits from the model would drop z_loss and the variants' losses."""
        outputs: list[Output | Tensor] = []
        with self.model.register_forward_hook(lambda _, __, output: outputs.append(output)):
            self.forward(self.model, self.rows[0])
        if any(isinstance(output, Output) for output in outputs):
            return
        if terms := sorted(self.model(*self.rows[0]).terms):
            raise UserError(
                f"forward_batch never asks the model for its losses, so these would be left out: {', '.join(terms)}. "
                "Start from net(batch.tokens, batch.targets, batch.sources), and add to its `objective`."
            )

    @torch.no_grad()
    def _check_loss_is_cross_entropy(self) -> None:
        """The reported loss must come from the same logits that sampling uses."""
        batch = self.rows[0]
        inputs = batch._asdict()  # forward_batch may alter the batch, so a hook records what the model really gets.

        def record_inputs(model: nn.Module, arguments: tuple) -> None:
            inputs.update(zip(batch._fields, arguments, strict=False))

        # A new model's logits are so small that a cap would not change them, so large ones are tried too.
        for gain in (1, 300):
            magnify = self.model.norm.register_forward_hook(lambda _, __, hidden, gain=gain: hidden * gain)
            with magnify, evaluating(self.model):
                with self.model.register_forward_pre_hook(record_inputs):
                    reported = self.forward(self.model, batch).loss.item()
                expected = F.cross_entropy(self.model(inputs["tokens"])[0].float(), inputs["targets"][0]).item()
            if not math.isclose(reported, expected, rel_tol=1e-4, abs_tol=1e-6):
                raise UserError(
                    f"the training loss ({reported:.6g}) is not the cross-entropy of model.logits() ({expected:.6g}). "
                    "Change the logits in Transformer.to_logits, which training and sampling both use, and put any "
                    "other loss in the `objective`."
                )

    def _mention_unused_weights(self) -> None:
        forward_backward(self.model, self.forward, self.data.example(1), self.autocast)
        trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        if unused := [name for name, weight in trained.items() if weight.grad is None]:
            note(f"warning: the objective does not depend on these weights, so they do not train: {', '.join(unused)}")
        self.model.zero_grad()


def _differ(one: Tensor, other: Tensor, tolerance: float) -> bool:
    """This is false for numbers that are not finite. weights_are_finite reports those."""
    return bool((one - other).abs().max() > tolerance * other.abs().max())
