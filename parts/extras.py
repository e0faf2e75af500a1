"""Packages that only some features need."""

import importlib
from types import ModuleType

from parts.errors import UserError


def import_extra(module: str, purpose: str, package: str = "") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.split(".")[0]
        raise UserError(f"{purpose} needs {package} ({error}). Install it with: pip install {package}") from None
