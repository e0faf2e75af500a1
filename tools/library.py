"""`import wrenlm`: load_model, Generator and Sampling. The wheel has this file as wrenlm/__init__.py."""

import importlib

_DEFINED_IN = {"Generator": "parts.generation", "Sampling": "parts.sampling", "load_model": "parts.checkpoint"}
__all__ = list(_DEFINED_IN)


def __getattr__(name: str) -> object:
    """The names load on first use, so that the `wrenlm` command imports torch only where its script does."""
    if name not in _DEFINED_IN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_DEFINED_IN[name]}"), name)


def __dir__() -> list[str]:
    return __all__
