"""The architectures that other programs also implement: Llama and its near relatives, and GPT-2."""

from dataclasses import asdict, dataclass, field, fields

from configurator import Values
from model import ModelConfig


@dataclass
class Architecture:
    """Everything that determines such a model's logits, apart from its weights. The fields are named as in model.py."""

    is_gpt2: bool
    vocab_size: int
    max_context: int
    n_layer: int
    n_head: int
    n_kv_head: int
    n_embd: int
    head_dim: int
    mlp_hidden: int
    tie_embeddings: bool
    norm_eps: float
    window: int = 0
    qk_norm: bool = False
    qkv_bias: bool = False
    rope_theta: float = 10000.0
    rope_scaling: list[float] = field(default_factory=list)
    exact_gelu: bool = False

    @classmethod
    def of(cls, config: ModelConfig, is_gpt2: bool) -> "Architecture":
        shared = {entry.name: getattr(config, entry.name) for entry in fields(cls) if hasattr(config, entry.name)}
        return cls(is_gpt2, **shared)

    def settings(self) -> Values:
        """Return the settings that a checkpoint of this architecture would hold."""
        settings = asdict(self) | {"block_size": self.max_context}
        if settings.pop("is_gpt2"):
            return settings | {"variants": "classic", "positions": "learned"}
        del settings["exact_gelu"]
        return settings | {"variants": ""}

    @property
    def family(self) -> str:
        """Hugging Face's model_type for the simplest family that has all of this model's features."""
        if self.is_gpt2:
            return "gpt2"
        if self.qk_norm:
            return "qwen3"
        if self.qkv_bias:
            return "qwen2"
        return "mistral" if self.window else "llama"

    @property
    def has_usual_head_dim(self) -> bool:
        return self.head_dim * self.n_head == self.n_embd
