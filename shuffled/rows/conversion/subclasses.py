"""Subclasses of dict, list and tuple, and members of enums, without pickle.

A value is stored as its plain class, beside a description from which `restore` gives it its own
class again. Nothing is imported for that, and no constructor of the user's runs.
"""

import collections
import enum
import functools
import sys
from typing import Any

from shuffled.base.extras import need_extra

_PLAIN = (dict, collections.OrderedDict, list, tuple)
_DESCRIBED: tuple[type, ...] = (*_PLAIN, enum.Enum)
_FACTORIES: dict[str, Any] = {cls.__name__: cls for cls in (*_PLAIN, set, int, float, str, bool)}


def describe(value: Any, where: str) -> list[Any] | None:
    """Describe a value's class, or return None for a plain one. Refuse what cannot be restored."""
    cls: Any = type(value)
    if cls in _PLAIN or not issubclass(cls, _DESCRIBED):
        return None
    if cls is collections.Counter:
        return ["counter"]
    if cls is collections.defaultdict:
        factory = value.default_factory
        if factory is None or factory in _FACTORIES.values():
            return ["defaultdict", factory and factory.__name__]
    if cls is getattr(sys.modules.get("torch"), "Size", None):
        return ["size"]
    name = [cls.__module__, cls.__qualname__]
    if _find(*name) is cls:
        if isinstance(value, enum.Enum) and not isinstance(value, _PLAIN):
            return ["enum", *name]
        if _is_named_tuple(cls) and not getattr(value, "__dict__", None):
            return ["namedtuple", *name, list(cls._fields)]
    plain = next(base for base in cls.__mro__ if base in (*_PLAIN, int, float, str, bytes, object))
    raise TypeError(
        f"{where} is a {cls.__name__}, and nothing is pickled, so it cannot come back as one: "
        f"convert it to a plain {'value' if plain is object else plain.__name__}"
    )


def restore(plain: Any, described: Any) -> Any:
    match described:
        case ["counter"]:
            return collections.Counter(plain)
        case ["defaultdict", factory]:
            return collections.defaultdict(factory and _FACTORIES[factory], plain)
        case ["size"]:
            need_extra("torch", "torch", needed_by="a value that holds a torch.Size")
            import torch

            return torch.Size(plain)
        case ["enum", str(module), str(name)]:
            if isinstance(cls := _find(module, name), enum.EnumType):
                return _member(cls, plain)
        case ["namedtuple", str(module), str(name), list(fields)] if len(fields) == len(plain):
            cls = _find(module, name)
            if not (_is_named_tuple(cls) and list(cls._fields) == fields):
                cls = _named_tuple(name.rpartition(".")[2], tuple(fields))
            return tuple.__new__(cls, plain)
    return plain


def _find(module: str, name: str) -> Any:
    """Find a class among the loaded modules. With `getattr`, a peer's text could import one."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _is_named_tuple(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_make")


def _member(cls: Any, plain: Any) -> Any:
    if issubclass(cls, enum.IntFlag):
        return cls(plain)  # Any combination of its members is valid.
    return next((member for member in cls if member == plain), plain)


@functools.lru_cache(maxsize=64)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)
