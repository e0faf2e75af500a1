"""--head_start: starting weights that already know two things on which a short run would spend much of its time.

1. How to copy from the context. After "... Mr Darcy ... Mr", an induction circuit predicts "Darcy".
2. Which tokens are alike. Tokens that have the same neighbours in the training text get similar embeddings.

Only the initial values of the weights change. The model stays a plain transformer, and training may undo any of it.
The sizes of the weights below were tuned on runs of about a minute.
"""

import warnings
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Attention, Transformer
from parts.batches import Data
from parts.distributed import World
from parts.errors import note
from parts.scoring import text_batches

_EMBEDDING_SCALE = 0.4
_HEAD_SCALE = 0.25

# The circuit takes the first 49 channels of the residual stream.
_CODE_SIZE = 16
_OWN_CODE = slice(0, 16)  # a random vector that stands for this token
_PREVIOUS_CODE = slice(16, 32)  # The first block writes the previous token's code here.
_PREDICTED_CODE = slice(32, 48)  # The last block writes the code of the token that it predicts here.
_CONSTANT = 48  # This channel is the same for every token.
_CIRCUIT_WIDTH = 49

_COUNTED_TOKENS = 2_000_000
_NEIGHBOURS = 3  # on each side of a token
_MAX_FEATURES = 128  # A wider model keeps random weights in its other channels.


@torch.no_grad()
def give_head_start(model: Transformer, data: Data) -> None:
    """Change the weights of a new model, which must be on the CPU."""
    if not isinstance(model.head, nn.Linear) or not isinstance(model.embedding, nn.Embedding):
        return note("head_start is left out, because a variant has replaced the embedding or the head")
    if model.head.weight is model.embedding.weight:
        return note("head_start is left out, because it needs --tie_embeddings=False")
    if reason := why_no_circuit(model):
        note(f"head_start leaves out the induction circuit, because {reason}")
        first_free_channel = 0
    else:
        build_induction_circuit(model)
        first_free_channel = _CIRCUIT_WIDTH

    # With a single thread, the rounding is the same however many cores or ranks there are.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    count = min(_MAX_FEATURES, model.config.n_embd - first_free_channel, model.config.vocab_size)
    as_input, as_output = token_features(_sample_training_text(data), model.config.vocab_size, count)
    torch.set_num_threads(threads)

    channels = slice(first_free_channel, first_free_channel + count)
    model.embedding.weight[:, channels] = _EMBEDDING_SCALE * as_input
    model.head.weight[:, channels] = _HEAD_SCALE * as_output


# 1. The induction circuit (Olsson et al., 2022). It is two attention heads, which talk through the residual stream.


def build_induction_circuit(model: Transformer) -> None:
    identity = torch.eye(_CODE_SIZE)
    pairs = model.config.head_dim // 2  # RoPE rotates channels i and i + pairs together, and pair 0 turns fastest.

    # The embedding gives each token its code and the constant, and leaves the two other slots empty.
    codes = F.rms_norm(torch.randn(model.config.vocab_size, _CODE_SIZE), [_CODE_SIZE])  # (V, 16)
    embedding = model.embedding.weight
    embedding[:, :_CIRCUIT_WIDTH] = 0
    embedding[:, _OWN_CODE] = _EMBEDDING_SCALE * codes
    embedding[:, _CONSTANT] = _EMBEDDING_SCALE * 3

    # The first head attends to the previous token. Its query and key read only the constant, so their product depends
    # only on RoPE's rotations. The key starts one position ahead, so it lines up with the next position's query.
    first = _clear_head_0(model.blocks[0])
    fast = torch.arange(6)
    first.query[fast, _CONSTANT] = 2.0
    first.key[fast, _CONSTANT] = 2.0 * first.rotary.get_buffer("cos")[1, fast]
    first.key[fast + pairs, _CONSTANT] = 2.0 * first.rotary.get_buffer("sin")[1, fast + pairs]
    # It copies that token's code, so every position now knows which token came before it.
    first.value[:, _OWN_CODE] = identity
    first.out[_PREVIOUS_CODE] = _EMBEDDING_SCALE * identity

    # The second head asks: "which earlier position came after a token like mine?" Its query is this token's code, and
    # its key is the code of the token before. They use the slowest pairs, which RoPE hardly rotates over the context.
    second = _clear_head_0(model.blocks[-1])
    slow = torch.arange(pairs - _CODE_SIZE // 2, pairs)
    slow = torch.cat([slow, slow + pairs])
    second.query[slow, _OWN_CODE] = 2.0 * identity
    second.key[slow, _PREVIOUS_CODE] = 2.0 * identity
    # It copies the code of the token that it finds there.
    second.value[:, _OWN_CODE] = identity
    second.out[_PREDICTED_CODE] = _EMBEDDING_SCALE * identity

    # The output head raises the logit of the token that has this code.
    model.head.weight[:, _PREDICTED_CODE] = 0.3 * codes


def why_no_circuit(model: Transformer) -> str:
    """Empty if the model can have one."""
    config = model.config
    if reason := why_shape_has_no_circuit(len(model.blocks), config.n_embd, config.head_dim, config.qk_norm):
        return reason
    if config.max_context < 2:
        return "it needs a context of two tokens"
    if not (_rotary_attention(model.blocks[0]) and _rotary_attention(model.blocks[-1])):
        return "it needs plain attention with RoPE in the first and the last block"
    return ""


def why_shape_has_no_circuit(n_layer: int, n_embd: int, head_dim: int, qk_norm: bool) -> str:
    """Empty if a model of this shape can have one. A budget asks this before it builds the model."""
    if n_layer < 2 or n_embd < 96 or head_dim < 32:
        return "it needs two blocks, a width of 96, and heads of width 32"
    if qk_norm:
        return "qk_norm would blur its attention"
    return ""


class _Head(NamedTuple):
    """Views of one attention head's weights."""

    query: Tensor  # (D, C)
    key: Tensor  # (D, C)
    value: Tensor  # (16, C) the first of its D channels
    out: Tensor  # (C, 16)
    rotary: nn.Module


def _clear_head_0(block: nn.Module) -> _Head:
    attention = _rotary_attention(block)
    assert attention and attention.rotary
    heads = attention.qkv.weight.unflatten(0, (sum(attention.heads), -1))  # (query, key and value heads, D, C)
    queries, keys, values = heads.split(attention.heads)
    out = attention.out.weight[:, :_CODE_SIZE]
    return _Head(queries[0].zero_(), keys[0].zero_(), values[0, :_CODE_SIZE].zero_(), out.zero_(), attention.rotary)


def _rotary_attention(block: nn.Module) -> Attention | None:
    """The block's attention, even if a variant has wrapped it, provided that it is model.py's and uses RoPE."""
    for layer in block.modules():
        if isinstance(layer, Attention) and type(layer).forward is Attention.forward:
            is_usable = layer.rotary is not None and isinstance(layer.qkv, nn.Linear)
            return layer if is_usable else None
    return None


# 2. Embeddings from counts of neighbouring tokens (compare Levy and Goldberg, 2014).


def token_features(rows: np.ndarray, vocab_size: int, count: int) -> tuple[Tensor, Tensor]:  # each (V, count)
    """Two vectors for each id, whose product is high for ids that often stand near each other in `rows` (B, T)."""
    # Count the pairs, in both directions. Only those that occur are stored, so a large vocabulary costs no more.
    pair_ids = []
    for distance in range(1, _NEIGHBOURS + 1):
        earlier, later = rows[:, :-distance], rows[:, distance:]
        pair_ids += [earlier * vocab_size + later, later * vocab_size + earlier]
    pairs, counts = np.unique(np.concatenate(pair_ids, axis=None), return_counts=True)
    tokens, neighbours = np.divmod(pairs, vocab_size)

    # Score each pair by how much more often it occurs than chance would have it. Common tokens matter more.
    frequency = np.bincount(rows.ravel(), minlength=vocab_size) / rows.size  # (V,)
    chance = frequency[tokens] * frequency[neighbours]
    scores = np.log1p(counts / (chance * counts.sum() + 1)) * chance**0.25

    # Store the scores as a sparse matrix (V, V). The pairs are already sorted by row.
    row_starts = torch.from_numpy(np.searchsorted(tokens, np.arange(vocab_size + 1)))
    columns = torch.from_numpy(neighbours)
    values = torch.from_numpy(scores).float()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that CSR, its fastest sparse layout, is in beta.
        matrix = torch.sparse_csr_tensor(row_starts, columns, values, (vocab_size, vocab_size))

    # A truncated SVD gives the two thin matrices whose product is closest to the scores.
    left, strengths, right = torch.svd_lowrank(matrix, min(vocab_size, count + 8), niter=2)

    def features(vectors: Tensor) -> Tensor:
        vectors = (vectors * strengths.sqrt())[:, :count]
        return F.rms_norm(vectors - vectors.mean(0), [count])

    return features(left), features(right)


def _sample_training_text(data: Data) -> np.ndarray:  # (B, T)
    """Rows from all over the training text. Each source gives its share of the mix."""
    length = data.cfg.block_size
    rows = []
    for tokens, share in zip(data.train, data.mixture.shares, strict=True):
        count = int(share * _COUNTED_TOKENS / length)
        if count:
            batches = text_batches(tokens, length, length, count, count, World(torch.device("cpu")))
            rows += [batch.tokens for batch in batches]
    return torch.cat(rows).numpy()
