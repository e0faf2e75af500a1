"""Showing that an export gives the model's logits, by running it through reference.py."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from model import Transformer
from parts.errors import UserError
from parts.interop.reference import Reference

# The largest difference that rounding explains, as a share of the largest logit.
_TOLERANCE = {"f32": 3e-4, "f16": 0.05, "q8_0": 0.5}


class Proof:
    """Holds what the model answers to some random tokens, as it was trained."""

    @torch.no_grad()
    def __init__(self, model: Transformer) -> None:
        # A long text shows more, so take as many tokens as cost about a second.
        affordable = 3 * 10**10 // sum(weight.numel() for weight in model.parameters())
        length = min(model.config.block_size, max(128, min(affordable, 1024)))
        self.exact_gelu = getattr(model.config, "exact_gelu", False)
        self.random = torch.Generator().manual_seed(0)
        self.tokens = torch.randint(model.config.vocab_size, (length,), generator=self.random)
        self.expected = model.logits(self.tokens[None])[0]
        if not self.expected.isfinite().all():
            raise UserError("the model's logits are not finite. Export an earlier checkpoint.")

    @torch.no_grad()
    def check_code(self, model: Transformer, reference: Reference) -> None:
        """That model.py computes the target architecture. `reference` holds views of the model's weights."""
        _check_same_function(self.expected, reference.logits(self.tokens), reference, "its weights")
        with _large_activations(model, self.random):
            ours, theirs = model.logits(self.tokens[None])[0], reference.logits(self.tokens)
        _check_same_function(ours, theirs, reference, "weights that make activations and logits large")

    @torch.no_grad()
    def check_files(self, read_back: Reference, dtype: str) -> float:
        """That what was written is this model, but for rounding. Returns the largest difference in a logit."""
        logits = read_back.logits(self.tokens)
        difference = float((logits - self.expected).abs().max())
        # llama.cpp has only the tanh form of GELU, which is about as far from the exact one as f16 is from f32.
        approximates = dtype == "f32" and read_back.architecture.exact_gelu != self.exact_gelu
        if not _agree(self.expected, logits, "f16" if approximates else dtype):
            way_out = "That is a fault in the exporter." if dtype == "f32" else "Use --dtype=f32."
            raise UserError(f"written as {dtype}, the model's logits are off by up to {difference:.3g}. {way_out}")
        return difference


def _agree(ours: Tensor, theirs: Tensor, dtype: str) -> bool:
    return bool((ours - theirs).abs().max() <= _TOLERANCE[dtype] * ours.abs().max())  # never, with a NaN


def _check_same_function(ours: Tensor, theirs: Tensor, reference: Reference, weights: str) -> None:
    if not _agree(ours, theirs, "f32"):
        raise UserError(
            f"this model does not compute what a {reference.architecture.family} model does: with {weights}, the "
            f"logits differ by up to {(ours - theirs).abs().max():.3g}. An export cannot hold an edit to model.py, "
            "so nothing was written. sample.py and evaluate.py (also with --tasks) run the model as it is."
        )


@contextmanager
def _large_activations(model: Transformer, random: torch.Generator) -> Iterator[None]:
    """A soft cap or a clamp does next to nothing to small values, so for a moment make them large.

    Only the last block changes: through a stack of such blocks, rounding errors would grow too.
    """
    block, norm = list(model.blocks[-1].parameters()), list(model.norm.parameters())
    originals = [weight.clone() for weight in block + norm]
    for weight in block:  # attention scores come out in the tens
        spread = 3.0 if weight.dim() == 1 else weight.size(1) ** -0.5
        weight.normal_(std=spread, generator=random)
    for weight in norm:  # and logits in the hundreds
        weight.normal_(std=100 / float(model.head.weight.norm(dim=1).mean()), generator=random)
    try:
        yield
    finally:
        for weight, original in zip(block + norm, originals, strict=True):
            weight.copy_(original)
