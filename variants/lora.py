"""LoRA (Hu et al., arXiv 2106.09685): fine-tune by adding a thin product to each matrix of the blocks.

    y = W x + lora_alpha / lora_rank * B A x

B starts at zero. The rows of the chat template's special tokens are trained too, in the embedding and the head: a base
that never saw a token cannot be led to it through its blocks. All else is frozen, and holds no optimizer state.
Switch it on with --init_from. export.py adds B A to W, so an export is an ordinary model.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import MLP, Amount, Attention, Count, Free, ModelConfig, Shape, Transformer

ORDER = 100  # last, so that it finds the other variants' matrices
ADDED_TO_TRAINED_MODEL = True


@dataclass
class Settings(ModelConfig):
    lora_rank: Shape[Count] = 8  # lora: the inner width of B A
    lora_alpha: Shape[Amount] = 16.0  # lora: B A is scaled by this over lora_rank
    chat_tokens: Shape[list[int]] = field(default_factory=list)  # lora: ids whose rows train; the template's by default
    activation_checkpointing: Free[bool] = True  # on with lora, whose memory is mostly activations

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_rank < 1 or self.lora_alpha <= 0:
            raise ValueError("lora_rank and lora_alpha must be above 0")
        if getattr(self, "init_from", None) == "scratch":
            raise ValueError("lora freezes the model's weights, so it needs a trained model: give --init_from=MODEL")


class LoRA(nn.Module):
    """Where `base` is several matrices stacked, as queries, keys and values are, each has an A of its own."""

    def __init__(self, base: nn.Linear, rows: list[int], config: Settings) -> None:
        super().__init__()
        self.base, self.rows = base, rows
        self.scale = config.lora_alpha / config.lora_rank
        self.a = nn.Parameter(base.weight.new_empty(len(rows) * config.lora_rank, base.in_features))
        self.b = nn.Parameter(base.weight.new_empty(base.out_features, config.lora_rank))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.a.size(1) ** -0.5
        nn.init.uniform_(self.a, -bound, bound)
        nn.init.zeros_(self.b)

    def _b_for_all(self) -> Tensor:  # (outputs, len(rows) * rank), so that one matmul serves all the matrices
        return self.scale * torch.block_diag(*self.b.split(self.rows))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + F.linear(F.linear(x, self.a), self._b_for_all())

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        self.base.weight += self._b_for_all() @ self.a
        return self.base


class TokenRows(nn.Module):
    """What is added to a few rows of the embedding and of the head. If those are tied, so are these."""

    ids: Tensor

    def __init__(self, model: Transformer, config: Settings) -> None:
        super().__init__()
        self.register_buffer("ids", torch.tensor(config.chat_tokens))
        self.rows = nn.Parameter(torch.zeros(2 - config.tie_embeddings, len(self.ids), config.n_embd))
        self.hooks = [model.embedding.register_forward_hook(self.embed), model.head.register_forward_hook(self.predict)]

    def embed(self, embedding: nn.Module, inputs: tuple[Tensor], x: Tensor) -> Tensor:
        return x + (inputs[0][..., None] == self.ids).to(x.dtype) @ self.rows[0]

    def predict(self, head: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        return logits.index_add(-1, self.ids, F.linear(inputs[0], self.rows[-1]).to(logits.dtype))

    @torch.no_grad()
    def merge_into(self, model: Transformer) -> None:
        for weight, rows in zip((model.embedding.weight, model.head.weight), self.rows, strict=False):
            weight[self.ids] += rows
        for hook in self.hooks:
            hook.remove()


def apply(model: Transformer, config: Settings) -> None:
    model.requires_grad_(False)
    if config.chat_tokens and type(model.head) is nn.Linear:
        model.token_rows = TokenRows(model, config)
    elif config.chat_tokens:  # another variant's head, whose rows may mean anything
        model.head.requires_grad_(True)
    for owner in list(model.blocks.modules()):
        for name, layer in list(owner.named_children()):
            if not isinstance(layer, nn.Linear):
                continue
            rows = [layer.out_features]
            if isinstance(owner, Attention) and name == "qkv":
                rows = [heads * config.head_dim for heads in owner.heads]
            if isinstance(owner, MLP) and name == "gate_up":
                rows = [layer.out_features // 2] * 2
            setattr(owner, name, LoRA(layer, rows, config))


def merge(model: Transformer) -> None:
    """Undo `apply`, and keep what was learnt."""
    if isinstance(rows := getattr(model, "token_rows", None), TokenRows):
        rows.merge_into(model)
        del model.token_rows
    for owner in list(model.modules()):
        for name, layer in list(owner.named_children()):
            if isinstance(layer, LoRA):
                setattr(owner, name, layer.merged())
