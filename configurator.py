"""Settings: the defaults of a dataclass, then config files and --key=value arguments, later over earlier.

A setting is one line of the dataclass. Its type checks the value, and its comment is its --help.
"""

import ast
import inspect
import math
import os
import re
import sys
import traceback
from dataclasses import fields
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from parts.errors import UserError, suggest

_Settings = TypeVar("_Settings")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class _Typed(str):
    """Text from the command line, which the setting's type decides how to read."""


def configure(schema: type[_Settings], positional: str = "") -> _Settings:
    """The settings that this process's command line asks for. Bare arguments may go to a `positional` list."""
    return build(schema, read_arguments(schema, positional=positional))


def read_arguments(schema: type, *more_help: type, positional: str = "") -> dict[str, Any]:
    """The keys that the command line and its config files give, in the order given, as yet unchecked."""
    arguments = sys.argv[1:]
    if "--help" in arguments or "-h" in arguments:
        print(inspect.getdoc(sys.modules[schema.__module__]), "\n\nArguments: [config.py ...] [--key=value ...]\n")
        print("\n".join(dict.fromkeys(line for each in (schema, *more_help) for line in _help_lines(each))))
        sys.exit()
    switches = {entry.name for entry in fields(schema) if bool in _alternatives(entry.type)}
    given: dict[str, Any] = {}
    while arguments:
        argument = arguments.pop(0)
        if argument.startswith("--"):
            key, equals, text = argument[2:].partition("=")
            key = key.replace("-", "_")
            if not equals and arguments and not arguments[0].startswith("--"):
                equals = "=" if key not in switches or arguments[0].lower() in (*_BOOLEANS, "auto") else ""
                text = arguments.pop(0) if equals else ""
                if os.path.isfile(text) and arguments and not arguments[0].startswith("--"):
                    raise UserError(f"--{key} takes one value. Put a glob in quotes, and config files first.")
            update: dict[str, Any] = {key: _Typed(text) if equals else True}
        elif positional and not argument.endswith(".py"):
            update = {positional: [*given.get(positional, []), argument]}
        else:
            update = _read_file(argument)
        given = {key: value for key, value in given.items() if key not in update} | update
    return given


def build(schema: type[_Settings], values: dict[str, Any]) -> _Settings:
    try:
        return schema(**check(schema, values))
    except ValueError as error:
        raise UserError(str(error)) from None


def check(schema: type, values: dict[str, Any]) -> dict[str, Any]:
    """`values`, each converted to the type of its setting."""
    known = {entry.name: entry for entry in fields(schema)}
    checked: dict[str, Any] = {}
    for key, value in values.items():
        if key not in known:
            raise UserError(f"there is no setting called {key}.{suggest(key, known)} --help lists them all.")
        if known[key].default is None and str(value) in ("None", "auto"):
            checked[key] = None
            continue
        kinds = _alternatives(known[key].type)
        fitting = [result for kind in kinds if (result := _convert(value, kind)) is not None]
        if not fitting:
            raise UserError(f"{key} must be {' or '.join(map(_describe, kinds))}, not {value!r}.")
        checked[key] = fitting[0]
    return checked


def _alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _convert(value: Any, kind: Any) -> Any:
    """`value` as a `kind`, or None if it is not one."""
    container = get_origin(kind) or kind
    if container is Literal:
        return str(value) if value in get_args(kind) else None
    if kind is str:
        return str(value) if isinstance(value, str | Path) else None
    if kind is bool:
        return _BOOLEANS.get(str(value).lower())
    if isinstance(value, _Typed):
        try:
            value = ast.literal_eval(value)
        except (ValueError, SyntaxError, TypeError):
            return None
    if kind in (int, float):
        is_number = isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf
        return kind(value) if is_number and (kind is float or value == int(value)) else None
    if not isinstance(value, list | tuple if container is list else container):
        return None
    try:  # only literals survive both a checkpoint and RUN/config.py
        return container(ast.literal_eval(repr(value)))
    except (ValueError, SyntaxError):
        return None


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(get_args(kind))
    names = {bool: "true or false", int: "a whole number (0 or more)", float: "a number (0 or more)", str: "text"}
    return names.get(kind) or f"a {(get_origin(kind) or kind).__name__} of plain values"


def _read_file(name: str) -> dict[str, Any]:
    # The presets beside this file are found from any folder.
    path = next((p for p in (Path(name), Path(__file__).parent / name) if p.is_file()), None)
    if path is None or path.suffix != ".py":
        raise UserError(f"{name} is not an existing .py config file. A setting is written --key=value.")
    namespace: dict[str, Any] = {"__file__": str(path)}
    try:
        tree = ast.parse(path.read_bytes(), str(path))
        exec(compile(tree, str(path), "exec"), namespace)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        raise UserError(f"{path}, line {line}: {type(error).__name__}: {error}") from None
    imported = {node.asname or node.name.split(".")[0] for node in ast.walk(tree) if isinstance(node, ast.alias)}
    return {k: v for k, v in namespace.items() if not (k.startswith("_") or k in imported or callable(v))}


def _help_lines(schema: type) -> list[str]:
    source = "".join(inspect.getsource(base) for base in schema.__mro__[:-1])
    comments = dict(re.findall(r"^ +(\w+): .*?  # (.*)$", source, re.MULTILINE))
    defaults = {e.name: e.default_factory() if callable(e.default_factory) else e.default for e in fields(schema)}
    flags = {key: f"--{key}={'auto' if value is None else repr(value)}" for key, value in defaults.items()}
    return [f"  {flag:36} {comments.get(key, '')}" for key, flag in flags.items()]
