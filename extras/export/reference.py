"""Checks that other programs will compute the same logits from an export as the model does.

`Reference` is an independent implementation of Llama's and GPT-2's forward passes, which export.py compares with
model.py. It must share no code with model.py, so do not copy your edits of the model into it.
Shapes: T positions, C = n_embd, H heads, D = head_dim.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from extras.huggingface.architecture import Architecture
from extras.huggingface.weights import Weights
from model import Cache, Transformer
from parts.errors import UserError

# The largest difference that rounding can explain, as a fraction of the largest logit.
_TOLERANCE = {"f32": 3e-4, "f16": 0.05, "q8_0": 0.5}


@dataclass
class Reference:
    architecture: Architecture
    weights: Weights  # under Hugging Face's names, each matrix as (outputs, inputs)
    rope_turns_neighbours: bool = False  # If so, RoPE pairs channels 2i and 2i + 1 instead of i and i + D/2.
    rope_divisors: Tensor | None = None  # A GGUF file stores these instead of rope_scaling.

    def logits(self, tokens: Tensor) -> Tensor:  # (T,) -> (T, vocab_size)
        is_gpt2 = self.architecture.is_gpt2
        embedding = "transformer.wte" if is_gpt2 else "model.embed_tokens"
        x = self.weights[f"{embedding}.weight"][tokens].float()
        x = self._gpt2(x) if is_gpt2 else self._llama(x)
        head = embedding if self.architecture.tie_embeddings else "lm_head"
        return self._linear(x, head)

    def _llama(self, x: Tensor) -> Tensor:  # (T, C)
        for index in range(self.architecture.n_layer):
            layer = f"model.layers.{index}"
            normed = self._rms_norm(x, f"{layer}.input_layernorm")
            q = self._split_heads(self._linear(normed, f"{layer}.self_attn.q_proj"))
            k = self._split_heads(self._linear(normed, f"{layer}.self_attn.k_proj"))
            v = self._split_heads(self._linear(normed, f"{layer}.self_attn.v_proj"))
            if self.architecture.qk_norm:
                q = self._rms_norm(q, f"{layer}.self_attn.q_norm")
                k = self._rms_norm(k, f"{layer}.self_attn.k_norm")
            attended = self._attention(self._rope(q), self._rope(k), v)
            x = x + self._linear(attended, f"{layer}.self_attn.o_proj")

            normed = self._rms_norm(x, f"{layer}.post_attention_layernorm")
            gate = self._linear(normed, f"{layer}.mlp.gate_proj")
            up = self._linear(normed, f"{layer}.mlp.up_proj")
            x = x + self._linear(gate * gate.sigmoid() * up, f"{layer}.mlp.down_proj")
        return self._rms_norm(x, "model.norm")

    def _gpt2(self, x: Tensor) -> Tensor:  # (T, C)
        x = x + self.weights["transformer.wpe.weight"][: len(x)]
        for index in range(self.architecture.n_layer):
            layer = f"transformer.h.{index}"
            qkv = self._linear(self._layer_norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
            q, k, v = self._split_heads(qkv).chunk(3)
            x = x + self._linear(self._attention(q, k, v), f"{layer}.attn.c_proj")

            up = self._linear(self._layer_norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
            if self.architecture.exact_gelu:
                erf = torch.erf(up / math.sqrt(2))
            else:
                erf = torch.tanh(math.sqrt(2 / math.pi) * (up + 0.044715 * up**3))
            x = x + self._linear(up * (1 + erf) / 2, f"{layer}.mlp.c_proj")
        return self._layer_norm(x, "transformer.ln_f")

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return x @ self.weights[f"{name}.weight"].float().T + self.weights.get(f"{name}.bias", 0)

    def _rms_norm(self, x: Tensor, name: str) -> Tensor:
        mean_square = (x**2).mean(-1, keepdim=True)
        return x / (mean_square + self.architecture.norm_eps).sqrt() * self.weights[f"{name}.weight"]

    def _layer_norm(self, x: Tensor, name: str) -> Tensor:
        return self._rms_norm(x - x.mean(-1, keepdim=True), name) + self.weights[f"{name}.bias"]

    def _split_heads(self, x: Tensor) -> Tensor:  # (T, H * D) -> (H, T, D)
        return x.view(len(x), -1, self.architecture.head_dim).transpose(0, 1)

    def _rope(self, x: Tensor) -> Tensor:  # (H, T, D)
        """Treat each pair of channels as a complex number, and rotate it by an angle that grows with the position."""
        divisors = self.rope_divisors
        if divisors is None:
            divisors = rope_divisors(self.architecture)
        angles = torch.arange(x.size(1))[:, None] / (_positions_per_radian(self.architecture) * divisors)  # (T, D / 2)
        if self.rope_turns_neighbours:
            real, imaginary = x[..., 0::2], x[..., 1::2]
        else:
            real, imaginary = x.chunk(2, dim=-1)
        rotated = torch.complex(real, imaginary) * torch.exp(1j * angles)  # (H, T, D / 2)
        # This may reorder the channels, which is harmless because queries and keys get the same order.
        return torch.view_as_real(rotated).flatten(2)

    def _attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:  # (H, T, D) -> (T, H * D)
        length = q.size(1)
        window = self.architecture.window
        visible = torch.ones(length, length, dtype=torch.bool).tril()
        if window:
            visible = visible.triu(1 - window)
        outputs = []
        for head in range(len(q)):
            kv_head = head * len(k) // len(q)  # In grouped-query attention, several heads share keys and values.
            scores = q[head] @ k[kv_head].T / math.sqrt(q.size(2))  # (T, T)
            outputs.append(scores.masked_fill(~visible, -math.inf).softmax(-1) @ v[kv_head])
        return torch.cat(outputs, dim=1)


def _positions_per_radian(architecture: Architecture) -> Tensor:  # (D / 2,)
    return architecture.rope_theta ** (torch.arange(0, architecture.head_dim, 2) / architecture.head_dim)


def rope_divisors(architecture: Architecture) -> Tensor:  # (D / 2,)
    """Llama 3's RoPE scaling divides high frequencies by 1 and low ones by `factor`, and interpolates in between."""
    if not architecture.rope_scaling:
        return torch.ones(architecture.head_dim // 2)
    factor, low, high, original_context = architecture.rope_scaling
    divisors = []
    for wavelength in (2 * math.pi * _positions_per_radian(architecture)).tolist():
        cycles = original_context / wavelength
        if cycles >= high:
            divisors.append(1.0)
        elif cycles <= low:
            divisors.append(factor)
        else:
            share = (cycles - low) / (high - low)
            divisors.append(1 / (share + (1 - share) / factor))
    return torch.tensor(divisors)


class LogitCheck:
    """Holds the model's logits for some test tokens: `sample_length` that it sampled itself, and then random ones."""

    @torch.no_grad()
    def __init__(self, model: Transformer, context: int, sample_length: int = 0) -> None:
        # A longer text reveals more differences, so take as many tokens as can be computed in about a second.
        n_params = sum(weight.numel() for weight in model.parameters())
        affordable = 3 * 10**10 // n_params
        length = min(context, max(128, min(affordable, 1024)))
        self.random = torch.Generator().manual_seed(0)
        self.tokens = torch.randint(model.config.vocab_size, (length,), generator=self.random)

        # Replace the first tokens with a sample from the model.
        self.sample_length = min(sample_length, length)
        cache = Cache(length)
        for position in range(1, self.sample_length):
            probabilities = model.logits(self.tokens[None, position - 1 : position], cache)[0, 0].softmax(-1)
            self.tokens[position] = probabilities.nan_to_num(1.0).multinomial(1, generator=self.random)

        self.expected = model.logits(self.tokens[None])[0]  # (T, vocab_size)
        if not self.expected.isfinite().all():
            raise UserError("the model's logits are not finite. Export an earlier checkpoint.")

    @torch.no_grad()
    def compare_code(self, model: Transformer, reference: Reference) -> None:
        """Check that model.py computes the target architecture. `reference` must hold views of the model's weights."""
        _check_same_function(self.expected, reference.logits(self.tokens), reference, "its weights")
        with _large_activations(model, self.random):
            ours = model.logits(self.tokens[None])[0]
            theirs = reference.logits(self.tokens)
        _check_same_function(ours, theirs, reference, "weights that make activations and logits large")

    def compare_logits(self, logits: Tensor, dtype: str) -> str:
        """Check that the written files give the model's logits, up to rounding. Return a sentence on how close."""
        difference = float((logits - self.expected).abs().max())
        if not _agree(self.expected, logits, dtype):
            advice = "The files lack something that the model uses." if dtype == "f32" else "Use --dtype=f32."
            raise UserError(f"written as {dtype}, the model's logits are off by up to {difference:.3g}. {advice}")
        if not self.sample_length:
            return f"read back, these files give the model's logits to within {difference:.2g}"

        # On the model's own text, the KL divergence is the expected rise in the loss.
        ours = self.expected[: self.sample_length].log_softmax(-1)
        theirs = logits[: self.sample_length].log_softmax(-1)
        loss = -(ours.exp() * ours).sum(-1).mean()
        rise = (ours.exp() * (ours - theirs)).sum(-1).mean().clamp(min=0)
        return f"as {dtype}, the loss on a sample of the model's own text rises by {rise:.5f}, from {loss:.3f}"


def _agree(ours: Tensor, theirs: Tensor, dtype: str) -> bool:
    return bool((ours - theirs).abs().max() <= _TOLERANCE[dtype] * ours.abs().max())  # A NaN makes this False.


def _check_same_function(ours: Tensor, theirs: Tensor, reference: Reference, weights: str) -> None:
    if not _agree(ours, theirs, "f32"):
        raise UserError(
            f"this model does not compute what a {reference.architecture.family} model does: with {weights}, the "
            f"logits differ by up to {(ours - theirs).abs().max():.3g}. This format cannot hold an edit to model.py, "
            "so nothing was written. Use --format=hf --with_code=True."
        )


@contextmanager
def _large_activations(model: Transformer, random: torch.Generator) -> Iterator[None]:
    """Temporarily make the activations large, because an added soft cap or clamp barely changes small values.

    Only the last block and the final norm change. Through a stack of such blocks, rounding errors would grow too.
    """
    block = list(model.blocks[-1].parameters())
    norm = list(model.norm.parameters())
    originals = [weight.clone() for weight in block + norm]

    # These random weights give attention scores in the tens, and logits in the hundreds.
    for weight in block:
        std = 3.0 if weight.dim() == 1 else weight.size(1) ** -0.5
        weight.normal_(std=std, generator=random)
    for weight in norm:
        weight.normal_(std=100 / float(model.head.weight.norm(dim=1).mean()), generator=random)

    try:
        yield
    finally:
        for weight, original in zip(block + norm, originals, strict=True):
            weight.copy_(original)
