"""Settings in words: a script's --help, and what a setting's type allows."""

import inspect
import re
import sys
from dataclasses import fields
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

_TYPE_NAMES = {NoneType: "None", bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def print_help(script: type) -> None:
    print(inspect.getdoc(sys.modules[script.__module__]), "\n\nArguments: [config.py ...] [--key=value ...]\n")
    schemas = [script]
    if {"variants", "n_embd"} <= {entry.name for entry in fields(script)}:  # it builds a model, so it takes theirs too
        from parts.assembly import settings_by_variant

        schemas += settings_by_variant().values()
    lines = {}
    for schema in schemas:
        source = "".join(inspect.getsource(base) for base in schema.__mro__[:-1])
        comments = dict(re.findall(r"^ +(\w+): .*?  # (.*)$", source, re.MULTILINE))
        for entry in fields(schema):
            default = entry.default_factory() if callable(entry.default_factory) else entry.default
            flag = f"--{entry.name}={'auto' if default is None else repr(default)}"
            lines[entry.name] = f"  {flag:36} {comments.get(entry.name, '')}"
    print("\n".join(lines.values()))


def describe(kind: object) -> str:
    origin, inner = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return describe(inner[0]) + (" (0 or more)" if "0 or more" in inner else "")
    if origin in (Union, UnionType):
        return " or ".join(map(describe, inner))
    if origin is Literal:
        return " or ".join(map(str, inner))
    if isinstance(kind, type) and kind in _TYPE_NAMES:
        return _TYPE_NAMES[kind]
    return f"a {kind}" if inner else f"a {getattr(kind, '__name__', kind)} of plain values"
