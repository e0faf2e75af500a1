"""model.py and its variants as a transformers model. export.py --with_code copies this file; wrenlm never imports it.

The weights are always loaded as float32, as in training. For less precision, call the model under torch.autocast.
"""

from dataclasses import make_dataclass
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from model import IGNORE, Cache, Context, ModelConfig, Transformer

Caches = dict[tuple[int, ...], Cache]  # Each row's KV cache is stored under the tokens that it holds.


class WrenlmConfig(PretrainedConfig):
    model_type = "wrenlm"


def _build(config: WrenlmConfig) -> Transformer:
    variants = [import_module(f".variants_{name}", __package__) for name in config.variants]
    schemas = [variant.Settings for variant in variants if hasattr(variant, "Settings")]
    settings_class = make_dataclass("Settings", [], bases=(*schemas, ModelConfig))
    settings = settings_class(**config.settings)
    model = Transformer(settings)
    for variant in variants:
        variant.apply(model, settings)
    return model


class WrenlmForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = WrenlmConfig
    base_model_prefix = "model"
    accepts_loss_kwargs = False

    def __init__(self, config: WrenlmConfig) -> None:
        super().__init__(config)
        # transformers builds models on the meta device, and perhaps in 16 bits. That would spoil the non-persistent
        # buffers, which no file holds. So build on the CPU in float32, and keep the buffers for _init_weights.
        dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        with torch.device("cpu"):
            self.model = _build(config)
        torch.set_default_dtype(dtype)
        self._built_buffers = {module: dict(module.named_buffers(recurse=False)) for module in self.modules()}

        # Tell transformers which weights are tied. A tied weight is stored under its first name only.
        first_names = {weight: name for name, weight in self.named_parameters()}
        names = self.named_parameters(remove_duplicate=False)
        self._tied_weights_keys = {name: first_names[weight] for name, weight in names if name != first_names[weight]}
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        for name in module._non_persistent_buffers_set & self._built_buffers[module].keys():
            module.get_buffer(name).copy_(self._built_buffers[module][name])

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embedding

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        past_key_values: Caches | None = None,
        **_: object,
    ) -> CausalLMOutputWithPast:
        if attention_mask is None:
            is_real = torch.ones_like(input_ids, dtype=torch.bool)
        else:
            is_real = attention_mask.bool()  # (B, T), False for padding

        # Generation with a KV cache needs only each row's last logits.
        if past_key_values is not None:
            caches: Caches = {}
            rows = [ids[mask] for ids, mask in zip(input_ids, is_real, strict=True)]
            logits = torch.cat([self._next_logits(row, past_key_values, caches) for row in rows])  # (B, 1, V)
            return CausalLMOutputWithPast(logits=logits, past_key_values=caches)

        # model.py has no padding mask. So move the padding to the end of each row, where no real token attends to it.
        order = (~is_real).argsort(dim=1, stable=True)  # (B, T)
        hidden = self.model.hidden_states(Context(input_ids.gather(1, order)))  # (B, T, C)

        # The labels of transformers line up with the inputs, so they are shifted by one to give the targets.
        loss = None
        if labels is not None:
            moved_labels = labels.masked_fill(~is_real, IGNORE).gather(1, order)
            targets = F.pad(moved_labels[:, 1:], (0, 1), value=IGNORE)  # (B, T)
            loss = self.model.score_tokens(hidden, targets).loss.sum() / (targets != IGNORE).sum().clamp(min=1)

        # Move the logits back to the positions of their tokens.
        original_order = order.argsort(dim=1)
        logits = self.model.to_logits(hidden).take_along_dim(original_order[..., None], dim=1)  # (B, T, V)
        return CausalLMOutputWithPast(loss=loss, logits=logits)

    def _next_logits(self, row: Tensor, old_caches: Caches, new_caches: Caches) -> Tensor:  # (T,) -> (1, 1, V)
        """Each row has its own KV cache, because rows with different padding are at different positions."""
        tokens = tuple(row.tolist())
        cache = old_caches.pop(tokens[:-1], None)
        if cache is None or cache.length == cache.capacity:
            cache = Cache(min(len(row) + 256, self.model.config.max_context))
        new_caches[tokens] = cache
        uncached_tokens = row[None, cache.length :]
        hidden = self.model.hidden_states(Context(uncached_tokens, cache=cache))
        return self.model.to_logits(hidden[:, -1:])

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Caches | None = None,
        use_cache: bool = True,
        **_: object,
    ) -> dict[str, object]:
        context = self.model.config.max_context
        return {
            "input_ids": input_ids[:, -context:],
            "attention_mask": None if attention_mask is None else attention_mask[:, -context:],
            "past_key_values": (past_key_values or {}) if use_cache else None,
        }

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _reorder_cache(self, caches: Caches, beams: Tensor) -> Caches:
        return caches  # Beam search need not reorder them, since each row looks its cache up by its tokens.
