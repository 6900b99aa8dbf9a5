"""Nested dicts, lists and tuples, such as the state of a model or an optimizer."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from shuffled.base.errors import LimitError
from shuffled.rows.lanes import MAX_NESTING

Path = tuple[Any, ...]  # keys and indexes

# Makes `rebuild` put None into a list, and drop a dict's key, or an inner dict that has no other.
LEFT_OUT = object()


def name_of(path: Path) -> str:
    return repr(path[0]) + "".join(f"[{key!r}]" for key in path[1:]) if path else "the state"


def _children(value: Any, path: Path) -> Iterator[tuple[Any, Any]] | None:
    if len(path) > MAX_NESTING:
        raise LimitError(f"the state is nested more than {MAX_NESTING} deep, or a cycle")
    if isinstance(value, dict):
        return iter(value.items())
    return enumerate(value) if isinstance(value, list | tuple) else None


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if (children := _children(value, path)) is None:
        yield path, value
    for key, child in children or ():
        yield from leaves(child, (*path, key))


def ends(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The leaves, and the containers that are empty."""
    if (children := _children(value, path)) is None or not len(value):
        yield path, value
    for key, child in children or ():
        yield from ends(child, (*path, key))


def rebuild(value: Any, replace: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """The same containers around other leaves, which are visited in the order of `leaves`."""
    if (children := _children(value, path)) is None:
        return replace(path, value)
    items = {key: rebuild(child, replace, (*path, key)) for key, child in children}
    is_emptied = items and all(each is LEFT_OUT for each in items.values())
    return LEFT_OUT if is_emptied and path and isinstance(value, dict) else like(value, items)


def like(container: Any, items: dict[Any, Any]) -> Any:
    """Of the same class, and with the same attributes, such as a state dict's `_metadata`."""
    if isinstance(container, tuple):
        values = [None if each is LEFT_OUT else each for each in items.values()]
        return getattr(container, "_make", type(container))(values)
    (result := copy.copy(container)).clear()
    for key, value in items.items():
        if isinstance(result, list):
            result.append(None if value is LEFT_OUT else value)
        elif value is not LEFT_OUT:
            result[key] = value
    return result
