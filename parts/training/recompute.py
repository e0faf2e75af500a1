"""Less memory for uncompiled training: products and SiLUs are worked out again in the backward pass, not kept.

They are two fifths of a block's activations and cost almost nothing to redo. The gradients are the same, bit for bit.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    """What autograd keeps in place of `tensor`: a recipe from operands that it keeps anyway, or else the tensor."""
    node: Any = (tensor if tensor._base is None else tensor._base).grad_fn
    name, layout = node and node.name(), (tensor.size(), tensor.stride(), tensor.storage_offset())
    if name == "SiluBackward0" and not tensor._version:
        return lambda: F.silu(node._saved_self.detach()).as_strided(*layout)
    # A product keeps both its operands only if both need a gradient.
    if name == "MulBackward0" and not tensor._version and all(source for source, _ in node.next_functions):
        return lambda: (node._saved_self.detach() * node._saved_other.detach()).as_strided(*layout)
    return tensor.detach().detach


def _forward(plain: Callable[..., Tensor], *inputs: Any) -> Tensor:
    with torch.autograd.graph.saved_tensors_hooks(_pack, lambda recipe: recipe()):
        return plain(*inputs)


def recompute_cheap_activations(blocks: nn.ModuleList) -> None:
    for block in blocks:
        block.forward = partial(_forward, block.forward)
