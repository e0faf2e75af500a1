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

Caches = dict[tuple[int, ...], Cache]  # by the tokens that each holds


class WrenlmConfig(PretrainedConfig):
    model_type = "wrenlm"


def _build(config: WrenlmConfig) -> Transformer:
    variants = [import_module(f".variants_{name}", __package__) for name in config.variants]
    schemas = [variant.Settings for variant in variants if hasattr(variant, "Settings")]
    settings = make_dataclass("Settings", [], bases=(*schemas, ModelConfig))(**config.settings)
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
        # transformers builds without memory, and perhaps in 16 bits. That would spoil the buffers that no file holds.
        dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        with torch.device("cpu"):
            self.model = _build(config)
        torch.set_default_dtype(dtype)
        self._built_buffers = {module: dict(module.named_buffers(recurse=False)) for module in self.modules()}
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
        real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        if past_key_values is not None:
            caches: Caches = {}
            rows = [ids[is_real] for ids, is_real in zip(input_ids, real, strict=True)]
            logits = torch.cat([self._next_logits(row, past_key_values, caches) for row in rows])
            return CausalLMOutputWithPast(logits=logits, past_key_values=caches)

        # model.py knows no padding. Moved to the end of its row, where no real token sees it, it changes nothing.
        order = (~real).argsort(dim=1, stable=True)
        hidden = self.model.hidden_states(Context(input_ids.gather(1, order)))
        loss = None
        if labels is not None:
            targets = F.pad(labels.masked_fill(~real, IGNORE).gather(1, order)[:, 1:], (0, 1), value=IGNORE)
            loss = self.model.score_tokens(hidden, targets).loss.sum() / (targets != IGNORE).sum().clamp(min=1)
        logits = self.model.to_logits(hidden).take_along_dim(order.argsort(dim=1)[..., None], dim=1)
        return CausalLMOutputWithPast(loss=loss, logits=logits)

    def _next_logits(self, row: Tensor, before: Caches, after: Caches) -> Tensor:  # (T,) -> (1, 1, V)
        """Each row has a cache of its own, as padded rows are at different positions."""
        tokens = tuple(row.tolist())
        cache = before.pop(tokens[:-1], None)
        if cache is None or cache.length == cache.capacity:
            cache = Cache(min(len(row) + 256, self.model.config.max_context))
        after[tokens] = cache
        return self.model.to_logits(self.model.hidden_states(Context(row[None, cache.length :], cache=cache))[:, -1:])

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
        return caches  # a row finds its own by its tokens
