"""Walks trees of dicts, lists and tuples, such as the state of a model."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shuffled.base.errors import LimitError
from shuffled.rows.lanes import MAX_NESTING

Path = tuple[Any, ...]  # A path has the keys and indexes that lead from the root to a node.

# A replacement that removes a leaf in `rebuild`. In a list or a tuple, None takes the leaf's place.
# An inner dict that loses all of its keys is removed too.
LEFT_OUT = object()

_CONTAINERS = dict, list, tuple


def name_of(path: Path) -> str:
    """Name a node of a model's state for a message, as in `'optimizer'['lr']`."""
    if len(path) == 1:
        return repr(path[0])
    return repr(path[0]) + "".join(f"[{key!r}]" for key in path[1:]) if path else "the state"


def check_depth(depth: int, tree: str = "the state") -> None:
    if depth > MAX_NESTING:
        raise LimitError(f"{tree} is nested more than {MAX_NESTING} deep, or a cycle")


def children(node: Any, depth: int) -> Iterable[tuple[Any, Any]] | None:
    """Return each child of a container with its key or index, or None for a leaf."""
    check_depth(depth)
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else None


def leaves(tree: Any, path: Path = (), *, with_empty: bool = False) -> Iterator[tuple[Path, Any]]:
    """Yield each leaf with its path. `with_empty` counts an empty container as a leaf."""
    if (found := children(tree, len(path))) is None or (with_empty and not len(tree)):
        yield path, tree
    has_room = len(path) < MAX_NESTING
    for key, child in found or ():
        if has_room and not isinstance(child, _CONTAINERS):  # This spares a call for each leaf.
            yield (*path, key), child
        else:
            yield from leaves(child, (*path, key), with_empty=with_empty)


def find(tree: Any, path: Path, default: Any = None) -> Any:
    """Return the node at a path, or `default` if there is none."""
    for key in path:
        if isinstance(tree, dict):
            if key not in tree:
                return default
        elif not (isinstance(tree, list | tuple) and type(key) is int and 0 <= key < len(tree)):
            return default
        tree = tree[key]
    return tree


def rebuild(tree: Any, replace: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """Copy the containers and replace each leaf, in the order in which `leaves` yields them."""
    if (found := children(tree, len(path))) is None:
        return replace(path, tree)
    has_room = len(path) < MAX_NESTING
    items = {
        key: replace((*path, key), child)
        if has_room and not isinstance(child, _CONTAINERS)
        else rebuild(child, replace, (*path, key))
        for key, child in found
    }
    is_emptied = items and all(each is LEFT_OUT for each in items.values())
    return LEFT_OUT if is_emptied and path and isinstance(tree, dict) else like(tree, items)


def like(container: Any, items: dict[Any, Any]) -> Any:
    """Put items into a new container with this one's class and attributes, such as `_metadata`."""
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
