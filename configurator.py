"""Reads settings from a dataclass's defaults, config files and --key=value arguments. Later ones override earlier ones.

A setting is one line of the dataclass. Its type checks the value, and its comment is its --help.
"""

import ast
import inspect
import math
import os
import re
import shutil
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from parts.errors import UserError, note, suggest

Count = Annotated[int, "0 or more"]
Amount = Annotated[float, "0 or more"]
Values = dict[str, Any]  # settings by name

_Settings = TypeVar("_Settings")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_TYPE_NAMES = {NoneType: "None", bool: "true or false", int: "a whole number", float: "a number", str: "text"}

# In a dataclass's source, this matches a "# Heading" line, or a setting's name and comment.
_HELP_LINE = re.compile(r"^    (?:# ([^.\n]+).*|(\w+): .*?  # (.*))$", re.MULTILINE)


class _CommandLineText(str):
    """Text from the command line. It is parsed later, according to the setting's type."""


def configure(schema: type[_Settings], positional: str = "") -> _Settings:
    """Build the settings from the command line. If `positional` names a list setting, bare arguments go into it."""
    return build(schema, read_arguments(schema, positional))


def read_arguments(schema: type, positional: str = "", also_in_help: Iterable[type] = ()) -> Values:
    """Return the values that the command line and its config files give, in that order. They are not checked yet."""
    arguments = sys.argv[1:]
    if "--help" in arguments or "-h" in arguments:
        _print_help([schema, *also_in_help])
        sys.exit()

    given: Values = {}
    while arguments:
        argument = arguments.pop(0)
        if argument.startswith("--"):
            update = _read_flag(argument, arguments, schema)
        elif positional and not argument.endswith(".py"):
            update = {positional: [*given.get(positional, []), argument]}
        else:
            update = _read_config_file(argument, schema)
            for key, value in update.items():
                if isinstance(given.get(key), _CommandLineText) and given[key] != str(value):
                    note(f"--{key} is overridden by {argument}, which sets {value!r}. Put flags after config files.")
        # A key that is given again moves to the end.
        given = {key: value for key, value in given.items() if key not in update}
        given.update(update)
    return given


def build(schema: type[_Settings], values: Values) -> _Settings:
    try:
        return schema(**check(schema, values))
    except ValueError as error:
        raise UserError(str(error)) from None


def check(schema: type, values: Mapping[str, object]) -> Values:
    """Convert each value to the type of its setting. An unknown key or an invalid value raises a UserError."""
    types = types_of(schema)
    defaults = {entry.name: entry.default for entry in fields(schema)}
    checked: Values = {}
    for key, value in values.items():
        if key not in types:
            message = f"there is no setting called {key}.{suggest(key, types)} --help lists them all."
            if not isinstance(value, _CommandLineText):
                message += f" In a config file, a leading underscore makes a name a helper: _{key}."
            raise UserError(message)
        try:
            is_auto = defaults[key] is None and str(value) in ("None", "auto")
            checked[key] = None if is_auto else _convert(value, types[key])
        except ValueError:
            raise UserError(f"{key} must be {_describe(types[key])}, not {value!r}.") from None
    return checked


def defaults_of(schema: type) -> Values:
    """Return each setting's default. It is None for a setting that is computed from other settings."""
    return {
        entry.name: entry.default_factory() if callable(entry.default_factory) else entry.default
        for entry in fields(schema)
    }


def marked(schema: type, *marks: str) -> set[str]:
    """Return the settings whose type has one of these marks. For example, Shape[int] has the mark "shape"."""
    names = set()
    for key, kind in types_of(schema).items():
        _, own_marks = _unwrap(kind)
        if set(marks) & set(own_marks):
            names.add(key)
    return names


def types_of(schema: type) -> dict[str, object]:
    hints = get_type_hints(schema, include_extras=True)
    return {entry.name: hints[entry.name] for entry in fields(schema)}


def _read_flag(flag: str, following: list[str], schema: type) -> Values:
    """Read --key=value, --key value or a bare --key, which means true. The second form pops from `following`."""
    key, equals, text = flag[2:].partition("=")
    key = key.replace("-", "_")
    if equals:
        return {key: _CommandLineText(text)}
    if not following or following[0].startswith("--"):
        return {key: True}

    # A boolean flag takes the next argument only if it is a word such as "true".
    is_switch = any(_unwrap(kind)[0] is bool for kind in _alternatives(types_of(schema).get(key)))
    if is_switch and following[0].lower() not in (*_BOOLEANS, "auto"):
        return {key: True}

    # A file followed by another bare argument is probably a glob that the shell expanded.
    text = following.pop(0)
    if os.path.isfile(text) and following and not following[0].startswith("--"):
        raise UserError(f"--{key} takes one value. Put a glob in quotes, and config files first.")
    return {key: _CommandLineText(text)}


def _read_config_file(name: str, schema: type) -> Values:
    """Run a Python config file and return its top-level names as settings, except for its helpers."""
    # Look beside this file too, so that the presets in config/ work from any folder.
    locations = (Path(name), Path(__file__).parent / name)
    path = next((location for location in locations if location.is_file()), None)
    if path is None or path.suffix != ".py":
        raise UserError(f"{name} is not an existing .py config file. A setting is written --key=value.")

    # Run the file. An error is reported with its line number in that file.
    namespace: Values = {"__file__": str(path)}
    try:
        tree = ast.parse(path.read_bytes(), str(path))
        exec(compile(tree, str(path), "exec"), namespace)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        raise UserError(f"{path}, line {line}: {type(error).__name__}: {error}") from None

    # An imported name is a helper, unless it is a setting, as in `from config.demo import learning_rate`.
    imported = {node.asname or node.name.split(".")[0] for node in ast.walk(tree) if isinstance(node, ast.alias)}
    helpers = {name for name in imported if name not in types_of(schema) or inspect.ismodule(namespace.get(name))}
    # Functions and _names are helpers too, except for settings that accept a function.
    helpers |= {key for key, value in namespace.items() if key.startswith("_") or callable(value)}
    for key, kind in types_of(schema).items():
        if Callable in map(get_origin, _alternatives(kind)):
            helpers.discard(key)
    return {key: value for key, value in namespace.items() if key not in helpers}


def _unwrap(kind: object) -> tuple[object, list[str]]:
    """Split Annotated[type, *marks] into the type and its marks. Any other type has no marks."""
    bare, *marks = get_args(kind) if get_origin(kind) is Annotated else (kind,)
    return bare, marks


def _alternatives(kind: object) -> tuple[object, ...]:
    """Return the members of a union type, or else the type alone."""
    bare = _unwrap(kind)[0]
    return get_args(bare) if get_origin(bare) in (Union, UnionType) else (kind,)


def _convert(value: object, kind: object) -> object:
    """Convert `value` to the first member of the type that fits. If none does, try it as a list, split at commas."""
    alternatives = _alternatives(kind)
    if NoneType in alternatives and str(value).lower() == "none":
        return None
    as_list = [_CommandLineText(part) for part in value.split(",")] if isinstance(value, _CommandLineText) else [value]
    for candidate in (value, as_list):
        for alternative in alternatives:
            try:
                return _convert_to(candidate, *_unwrap(alternative))
            except (ValueError, SyntaxError, TypeError, KeyError):
                continue
    raise ValueError


def _convert_to(value: object, kind: object, marks: list[str]) -> object:
    """Convert `value` to one type that is not a union, or raise an error."""
    outer = get_origin(kind) or kind  # For list[int], outer is list and inner is (int,).
    inner = get_args(kind)

    # These types need no parsing.
    if outer is Literal:
        return {str(choice): choice for choice in inner}[str(value)]
    if outer is Callable and callable(value):
        return value
    if kind is str and isinstance(value, str | Path):
        return str(value)
    if kind is bool and str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]

    # For all other types, text from the command line is parsed as a Python literal.
    if isinstance(value, _CommandLineText):
        value = ast.literal_eval(value)
    if kind in (int, float) and isinstance(value, int | float) and not isinstance(value, bool):
        if not math.isfinite(value):
            raise ValueError
        if value < 0 and "0 or more" in marks:
            raise ValueError
        if kind is int and value % 1:
            raise ValueError
        return int(value) if kind is int else float(value)
    if outer in (dict, set) and isinstance(value, outer):
        return _literal(value)

    # A list or tuple is converted item by item.
    if outer not in (list, tuple) or not isinstance(value, list | tuple):
        raise ValueError
    if inner:
        has_fixed_length = outer is tuple and ... not in inner
        item_kinds = inner if has_fixed_length else inner[:1] * len(value)
        items = [_convert(item, item_kind) for item, item_kind in zip(value, item_kinds, strict=True)]
    else:
        items = [_literal(item) for item in value]
    return items if outer is list else tuple(items)


def _literal(value: object) -> object:
    """Return `value` as a Python literal, since only literals can be stored in both a checkpoint and RUN/config.py."""
    if isinstance(value, _CommandLineText):
        return str(value) if value.isidentifier() else ast.literal_eval(value)
    return ast.literal_eval(repr(value))


def _describe(kind: object) -> str:
    """Describe a type in words, for an error message."""
    outer, inner = get_origin(kind), get_args(kind)
    if outer is Annotated:
        return _describe(inner[0]) + (" (0 or more)" if "0 or more" in inner else "")
    if outer in (Union, UnionType):
        return " or ".join(map(_describe, inner))
    if outer is Literal:
        return " or ".join(map(str, inner))
    if outer is Callable:
        return "a function in a config file"
    if isinstance(kind, type) and kind in _TYPE_NAMES:
        return _TYPE_NAMES[kind]
    return f"a {kind}" if inner else f"a {getattr(kind, '__name__', kind)} of plain values"


def _print_help(schemas: list[type]) -> None:
    """Print the settings that the script's docstring uses first, and then the others under their headings."""
    about = inspect.getdoc(sys.modules[schemas[0].__module__]) or ""
    entries = {entry.name: entry for schema in schemas for entry in fields(schema)}
    most_used = {name: "" for name in re.findall(r"--(\w+)", about) if name in entries}
    groups = {"Most used": most_used}  # heading -> setting -> comment

    # Read the headings and comments from the source of each dataclass and of its base classes.
    classes = dict.fromkeys(base for schema in schemas for base in schema.__mro__[:-1])
    for base in classes:
        package, _, module = base.__module__.rpartition(".")
        title = f"With --variants={module}" if package.endswith("variants") else "Others"
        for heading, name, comment in _HELP_LINE.findall(inspect.getsource(base)):
            if heading:
                title = heading
                continue
            if any(group.get(name) for group in groups.values()):
                continue  # A variant may repeat a setting to change its default. It is listed only once.
            if name in most_used:
                most_used[name] = comment
            else:
                groups.setdefault(title, {})[name] = comment

    # Print each setting with its default and its comment.

    print(f"{about}\n\nArguments: [config.py ...] [--key=value ...]. A later one overrides an earlier one.")
    width = shutil.get_terminal_size((120, 0)).columns
    for title, comments in groups.items():
        print(f"\n{title}:")
        for name, comment in comments.items():
            entry = entries[name]
            default = entry.default_factory() if callable(entry.default_factory) else entry.default
            flag = f"  --{name}={'auto' if default is None else repr(default)}"
            print(textwrap.fill(comment, width, initial_indent=f"{flag:29} ", subsequent_indent=" " * 30))
