"""Settings that are lists, tuples, dicts or sets."""

import ast
from collections.abc import Callable
from typing import get_args, get_origin


def convert_container(
    value: object, kind: object, convert_item: Callable[[object, object], object], typed_text: type[str]
) -> object:
    """`value` as a `kind`, or a ValueError. Items that are `typed_text` come from the command line, as yet unread."""
    container, inner = get_origin(kind) or kind, get_args(kind)
    if container in (dict, set) and isinstance(value, container):
        return _literal(value)
    if container not in (list, tuple) or not isinstance(value, list | tuple):
        raise ValueError
    if inner:
        kinds = inner if container is tuple and ... not in inner else [inner[0]] * len(value)
        items = [convert_item(item, its_kind) for item, its_kind in zip(value, kinds, strict=True)]
    else:
        items = [_read(item) if isinstance(item, typed_text) else _literal(item) for item in value]
    return items if container is list else tuple(items)


def _read(text: str) -> object:
    return str(text) if text.isidentifier() else ast.literal_eval(text)


def _literal(value: object) -> object:
    """Only literals survive both a checkpoint and RUN/config.py."""
    return ast.literal_eval(repr(value))
