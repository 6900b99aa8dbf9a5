"""The pickles in which a function travels to a worker."""

import contextlib
import functools
import importlib
import io
import marshal
import pickle
import sys
import threading
import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import cloudpickle

from shuffled.base.units import MIB
from shuffled.sources.preparing import tokenizers
from shuffled.sources.preparing.hasher import CACHED_FUNCTION
from shuffled.sources.preparing.reach import Reach
from shuffled.sources.preparing.settings import Settings

_MOST_MODULE_BYTES = 64 * MIB  # A copy of the user's modules may add so much to a pickle.

_registering = threading.Lock()  # cloudpickle has one list of modules for the whole process.


class UnshippableError(Exception):
    """A worker cannot have the same function as the caller."""


class Shipment(NamedTuple):
    """This is a function as it was when it was passed.

    The first pickle leaves the user's modules to the worker's imports. Those may give something
    else than the caller has, if a file was edited since or the program has set a module's variable.
    So a second pickle, if there is one, has copies of the modules.
    """

    pickles: tuple[bytes, ...]
    imported: str  # This and `loaded` are those of the function's `Reach`.
    loaded: tuple[str, ...]
    settings: Settings

    def unpack(self) -> tuple[Callable[..., Any], Reach]:
        reasons = []
        for data in self.pickles:
            try:
                for name in self.loaded:
                    importlib.import_module(name)
                reach = Reach(function := pickle.loads(data), self.loaded)
            except (Exception, SystemExit) as error:
                reasons.append(f"unpickling it has raised {error!r}")
                continue
            if reach.imported == self.imported:
                return function, reach
            reasons.append(f"the modules {sorted(reach.modules)} differ from what an import gives")
        raise UnshippableError(reasons[0])


def pack(function: Callable[..., Any], reach: Reach, settings: Settings) -> Shipment:
    if reach.uses_globals:
        raise UnshippableError("it calls globals()")
    try:
        pickles = [_dumps(function, (), sys.maxsize)]
    except Exception as error:
        raise UnshippableError(f"pickling it has raised {error!r}") from None
    if reach.modules:
        with contextlib.suppress(Exception):
            pickles.append(_dumps(function, reach.modules, len(pickles[0]) + _MOST_MODULE_BYTES))
    return Shipment(tuple(pickles), reach.imported, tuple(sorted(reach.loaded)), settings)


def _dumps(function: object, copied: Collection[str], most_bytes: int) -> bytes:
    with _registering, contextlib.ExitStack() as stack:
        for name in set(copied) - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        _Pickler(buffer := _Buffer(most_bytes), copied).dump(function)
    return buffer.getvalue()


class _Buffer(io.BytesIO):
    """This buffer refuses to grow beyond a size."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._most_bytes:
            raise MemoryError
        return super().write(data)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """This also copies functions under `functools.cache`, which cloudpickle only names.

    It keeps the name of each function's file, which cloudpickle hides from tracebacks.
    """

    def __init__(self, file: io.BytesIO, copied: Collection[str]) -> None:
        super().__init__(file)
        self._copied = {"__main__", *copied}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CACHED_FUNCTION) and (
            value.__module__ in self._copied or "<" in value.__qualname__
        ):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if tokenizers.is_backend(value):
            return tokenizers.reduced(value)
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
