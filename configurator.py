"""Settings: the defaults of a dataclass, then config files and --key=value arguments, later over earlier.

A setting is one line of the dataclass. Its type checks the value, and its comment is its --help.
"""

import ast
import math
import os
import sys
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from parts.errors import UserError, note

Count = Annotated[int, "0 or more"]
Amount = Annotated[float, "0 or more"]
Values = dict[str, Any]  # settings by name

_Settings = TypeVar("_Settings")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class _Typed(str):
    """Text from the command line, which the setting's type decides how to read."""


def configure(schema: type[_Settings], positional: str = "") -> _Settings:
    """The settings that this process's command line asks for. Bare arguments may go to a `positional` list."""
    return build(schema, read_arguments(schema, positional=positional))


def read_arguments(schema: type, positional: str = "") -> Values:
    """The keys that the command line and its config files give, in the order given, as yet unchecked."""
    arguments = sys.argv[1:]
    if "--help" in arguments or "-h" in arguments:
        from parts.setting_help import print_help

        print_help(schema)
        sys.exit()
    given: Values = {}
    while arguments:
        argument = arguments.pop(0)
        if argument.startswith("--"):
            update = _read_flag(argument, arguments, schema)
        elif positional and not argument.endswith(".py"):
            update = {positional: [*given.get(positional, []), argument]}
        else:
            from parts.config_files import read_config_file

            update = read_config_file(argument)
            for key, value in update.items():
                if isinstance(given.get(key), _Typed) and given[key] != str(value):
                    note(f"--{key} is overridden by {argument}, which sets {value!r}. Put flags after config files.")
        given = {key: value for key, value in given.items() if key not in update} | update
    return given


def build(schema: type[_Settings], values: Values) -> _Settings:
    try:
        return schema(**check(schema, values))
    except ValueError as error:
        raise UserError(str(error)) from None


def check(schema: type, values: Mapping[str, object]) -> Values:
    """`values`, each converted to the type of its setting."""
    types, defaults = _types(schema), {entry.name: entry.default for entry in fields(schema)}
    checked: Values = {}
    for key, value in values.items():
        if key not in types:
            from parts.errors import suggest

            raise UserError(f"there is no setting called {key}.{suggest(key, types)} --help lists them all.")
        try:
            is_auto = defaults[key] is None and str(value) in ("None", "auto")
            checked[key] = None if is_auto else _convert(value, types[key])
        except ValueError:
            from parts.setting_help import describe

            raise UserError(f"{key} must be {describe(types[key])}, not {value!r}.") from None
    return checked


def marked(schema: type, mark: str) -> set[str]:
    """The settings whose type carries this mark, as Shape[int] carries "shape"."""
    return {key for key, kind in _types(schema).items() if mark in _unwrap(kind)[1]}


def _types(schema: type) -> dict[str, object]:
    hints = get_type_hints(schema, include_extras=True)
    return {entry.name: hints[entry.name] for entry in fields(schema)}


def _unwrap(kind: object) -> tuple[object, list[str]]:
    """A type without its marks, and the marks."""
    bare, *marks = get_args(kind) if get_origin(kind) is Annotated else (kind,)
    return bare, marks


def _alternatives(kind: object) -> tuple[object, ...]:
    bare = _unwrap(kind)[0]
    return get_args(bare) if get_origin(bare) in (Union, UnionType) else (kind,)


def _convert(value: object, kind: object) -> object:
    """`value` as the first of the type's alternatives that it fits. Failing that, as a list of that one value."""
    alternatives = _alternatives(kind)
    if NoneType in alternatives and str(value).lower() == "none":
        return None
    as_list = [_Typed(part) for part in value.split(",")] if isinstance(value, _Typed) else [value]
    for candidate in (value, as_list):
        for alternative in alternatives:
            try:
                return _convert_to(candidate, *_unwrap(alternative))
            except (ValueError, SyntaxError, TypeError, KeyError):
                continue
    raise ValueError


def _convert_to(value: object, kind: object, marks: list[str]) -> object:
    if get_origin(kind) is Literal:
        return {str(choice): choice for choice in get_args(kind)}[str(value)]
    if kind is str and isinstance(value, str | Path):
        return str(value)
    if kind is bool and str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    if isinstance(value, _Typed):
        value = ast.literal_eval(value)
    if kind in (int, float) and isinstance(value, int | float) and not isinstance(value, bool):
        if not math.isfinite(value) or (value < 0 and "0 or more" in marks) or (kind is int and value % 1):
            raise ValueError
        return int(value) if kind is int else float(value)
    if not isinstance(value, list | tuple | dict | set):
        raise ValueError
    from parts.setting_containers import convert_container

    return convert_container(value, kind, _convert, _Typed)


def _read_flag(flag: str, following: list[str], schema: type) -> Values:
    """--key=value; or --key value, which takes the value out of `following`; or a bare --key, which means true."""
    key, equals, text = flag[2:].partition("=")
    key = key.replace("-", "_")
    if equals:
        return {key: _Typed(text)}
    if not following or following[0].startswith("--"):
        return {key: True}
    is_switch = any(_unwrap(kind)[0] is bool for kind in _alternatives(_types(schema).get(key)))
    if is_switch and following[0].lower() not in (*_BOOLEANS, "auto"):
        return {key: True}
    text = following.pop(0)
    if os.path.isfile(text) and following and not following[0].startswith("--"):
        raise UserError(f"--{key} takes one value. Put a glob in quotes, and config files first.")
    return {key: _Typed(text)}
