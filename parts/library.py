"""`import wrenlm`: load_model, Generator and Sampling. The wheel installs this file as wrenlm/__init__.py.

The repo's files say `from model import ...` and `from parts import ...`, and the program that imports us may have a
model.py and a parts/ of its own. So our files are loaded as `wrenlm.model` and `wrenlm.parts`, and each is given an
`__import__` that adds that prefix. Imports anywhere else in the program are left as they are.
"""

import builtins
import importlib
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

_DEFINED_IN = {"Generator": "parts.generation", "Sampling": "parts.sampling", "load_model": "parts.checkpoint"}
__all__ = list(_DEFINED_IN)
_OUR_NAMES = {module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])} - {"__main__"}


def _import(
    name: str,
    globals: Mapping[str, object] | None = None,
    locals: Mapping[str, object] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    first = name.partition(".")[0]
    if level > 0 or first not in _OUR_NAMES:
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = builtins.__import__(f"{__name__}.{name}", fromlist=fromlist)
    return module if fromlist else sys.modules[f"{__name__}.{first}"]  # `import a.b` binds a


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        # Functions keep their module's builtins, so this also holds for the imports that they make later.
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{__name__}.") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


sys.meta_path.insert(0, _Finder)


def __getattr__(name: str) -> object:
    """The names load on first use, so that the `wrenlm` command imports torch only where its script does."""
    if name not in _DEFINED_IN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_DEFINED_IN[name]}"), name)


def __dir__() -> list[str]:
    return __all__
