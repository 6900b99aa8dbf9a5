"""Digests of all that a function reaches: its code, its values, and the user's own modules.

A pickle would not do. It has only the names of what lies in other modules, and it differs between
two processes for no reason, as in the order of a set or the file name of a notebook's cell.
"""

import collections
import contextlib
import dis
import functools
import importlib
import os
import pickle
import sys
import threading
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import cloudpickle
import xxhash

from shuffled.rows.conversion import tensors
from shuffled.rows.conversion.ndarrays import stable_bytes
from shuffled.sources.preparing import modules

CACHED_FUNCTION: Any = type(functools.cache(len))

_PLAIN = {int, float, complex, bool, bytes, tuple, type(None)}
_LOCKS = type(threading.Lock()), type(threading.RLock())
_SLOTS = types.MemberDescriptorType, types.GetSetDescriptorType
_MOST_TEXTS = 1000  # of one value, as a vocabulary has many thousands


def digest_of(parts: Iterable[object]) -> str:
    return xxhash.xxh3_128_hexdigest(repr(list(parts)).encode(errors="surrogatepass"))


class Reach:
    """This walks from a function through the user's functions, classes and modules.

    A library's are known by their names and its version. `loaded` is for the walk through a copy
    in another process, and is the attribute of that name from the walk through the original.
    """

    def __init__(self, function: Callable[..., Any], loaded: Iterable[str] | None = None) -> None:
        self.modules: set[str] = set()  # These are the user's, apart from the main program.
        self.loaded: set[str] = set()  # A function imports these, and this process has them.
        self.source_files: set[str] = set()
        self.texts: set[str] = set()  # These may name a file, an attribute or a variable.
        self.caches: list[Any] = []  # These are the user's functions under `functools.cache`.
        self.opaque: set[str] = set()  # Objects of these types do not show their state.
        self._has_loaded = set(sys.modules if loaded is None else loaded).__contains__
        self._waiting = collections.deque[Any]()
        self._met: dict[int, object] = {}
        self._digests: dict[int, tuple[str, object]] = {}
        self._names: set[str] = set()
        self._libraries: set[str] = set()
        self._sources: dict[str, str] = {}
        self._scanned: set[str] = set()
        self._attributes: dict[types.ModuleType, set[str]] = {}
        self._code: set[str] = set()
        self._imported: set[str] = set()
        self._all = [self.digest(function)]
        while self._waiting:
            while self._waiting:
                self._visit(self._waiting.popleft())
            for module in list(self._attributes):
                self._visit_attributes(module)

    @property
    def source(self) -> str:
        """This digest covers only what the user has written, which all ranks of a job share."""
        return digest_of([sorted(self._code), sorted(self._sources.items())])

    @property
    def values(self) -> str:
        """This digest covers all else that is in memory."""
        versions = {name: modules.version_of(name) for name in sorted(self._libraries)}
        variables = {name: os.environ[name] for name in sorted(self.texts & os.environ.keys())}
        return digest_of([*self._all, versions, variables])

    @property
    def imported(self) -> str:
        """This digest covers what a pickle leaves to the imports of the process that loads it."""
        return digest_of(sorted(self._imported))

    def digest(self, value: object) -> str:
        if id(value) not in self._digests:
            hasher = _Hasher(self)
            try:
                hasher.dump(value)
            except Exception:
                self.opaque.add(type(value).__qualname__)
            self._digests[id(value)] = hasher.hash.hexdigest(), value
        return self._digests[id(value)][0]

    def name(self, value: Any) -> str:
        """Return what stands for a function, a class or a module, and visit it if need be."""
        is_module = isinstance(value, types.ModuleType)
        home = str(value.__name__ if is_module else getattr(value, "__module__", None))
        if self._is_own(value, home):
            if id(value) not in self._met:
                self._met[id(value)] = value
                self._waiting.append(value)
        else:
            self._libraries.add(home.partition(".")[0])
        return home if is_module else f"{home}:{getattr(value, '__qualname__', '')}"

    def _is_own(self, value: Any, home: str) -> bool:
        """What cannot be imported by its name counts too, as it may hold the user's values."""
        if isinstance(value, types.ModuleType):
            return modules.is_own(value)
        file = value.__code__.co_filename if isinstance(value, types.FunctionType) else "<"
        if not file.startswith("<") and modules.is_own_file(file):
            return True
        found: Any = sys.modules.get(home)
        if found is None or modules.is_own(found):
            return True
        for part in getattr(value, "__qualname__", "<").split("."):
            found = getattr(found, part, None)
        if isinstance(value, type):
            return "<locals>" in value.__qualname__
        return getattr(found, "__func__", found) is not value

    def _visit(self, value: Any) -> None:
        if isinstance(value, types.ModuleType):
            self._attributes[value] = set()
            return self._add_module(value)
        home, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "<")
        is_imported = home != "__main__" and "<" not in name
        if isinstance(value, type):
            parts = [value.__bases__, type(value), *_members(value)]
        elif isinstance(value, CACHED_FUNCTION):
            self.caches.append(value)
            parts = [value.__wrapped__]
        else:
            parts = self._parts_of_function(value, is_imported)
        self._add([self.name(value), *map(self.digest, parts)], is_imported)
        return self._add_module(sys.modules.get(home or ""))

    def _parts_of_function(self, function: types.FunctionType, is_imported: bool) -> list[Any]:
        code, space = function.__code__, function.__globals__
        parts = [function.__defaults__, function.__kwdefaults__]
        parts += [pair for pair in vars(function).items() if not pair[0].startswith("__")]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                parts.append(cell.cell_contents)
        if not modules.is_own_file(code.co_filename):
            return parts
        if not is_imported:
            self._code.add(self.digest(code))
        for each in modules.with_inner(code):
            self._names.update(each.co_names)
            for step in dis.get_instructions(each):
                if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in space:
                    parts += [step.argval, space[step.argval]]
        for name in modules.imported_by(code, space.get("__package__")):
            self._add_import(name)
            if self._has_loaded(name) and modules.is_own(module := importlib.import_module(name)):
                self.loaded.add(name)
                self.name(module)
        return [code, *parts]

    def _visit_attributes(self, module: types.ModuleType) -> None:
        """Visit those attributes of a module that any of the code has a name for."""
        space, done = vars(module), self._attributes[module]
        for name in sorted((self._names | self.texts) & space.keys() - done):
            done.add(name)
            is_submodule = sys.modules.get(f"{module.__name__}.{name}", done) is space[name]
            if not name.startswith("__") and (name in self._names or not is_submodule):
                self._add([module.__name__, name, self.digest(space[name])], is_imported=True)

    def _add(self, parts: list[str], is_imported: bool) -> None:
        self._all.append(digest := digest_of(parts))
        if is_imported:
            self._imported.add(digest)

    def _add_module(self, module: types.ModuleType | None) -> None:
        if module and module.__name__ != "__main__" and modules.is_own(module):
            self.modules.add(module.__name__)
            self._read_source(module.__name__, modules.file_of(module))

    def _read_source(self, name: str, file: str | None) -> bytes:
        self.source_files.add(file or "")
        with contextlib.suppress(OSError):
            source = Path(file).read_bytes() if file else b""
            self._sources[name] = xxhash.xxh3_128_hexdigest(source)
            return source
        return b""

    def _add_import(self, name: str) -> None:
        """Follow an import inside a function through the files, as it may not yet have run."""
        if name in self._scanned:
            return
        self._scanned.add(name)
        if not ((file := modules.find_file(name)) and modules.is_own_file(file)):
            self._libraries.add(name.partition(".")[0])
            return
        source = self._read_source(name, file)
        if not self._has_loaded(name):
            self._imported.add(xxhash.xxh3_128_hexdigest(source))
        package = name if file.endswith("__init__.py") else name.rpartition(".")[0]
        with contextlib.suppress(SyntaxError, ValueError):
            for inner in modules.imported_by(compile(source, file, "exec"), package):
                self._add_import(inner)


def _members(kind: type) -> list[tuple[str, object]]:
    """Return a class's methods and values, without what Python and libraries note down in it."""
    methods = types.FunctionType, staticmethod, classmethod, property
    return [
        (name, value)
        for name, value in sorted(vars(kind).items())
        if isinstance(value, methods)
        or not (name.startswith(("__", "_abc_")) or isinstance(value, _SLOTS))
    ]


class _Hasher(cloudpickle.Pickler):  # type: ignore[misc]
    """This hashes one value as pickle would write it, in a form that is equal in all processes."""

    def __init__(self, reach: Reach) -> None:
        self.hash = xxhash.xxh3_128()
        super().__init__(types.SimpleNamespace(write=self.hash.update), 4)
        self.fast = True  # The memo would show which equal strings happen to be one object.
        self._reach = reach
        self._met: dict[int, tuple[int, object]] = {}
        self._texts = 0

    def persistent_id(self, value: Any) -> str | None:
        """Return a text that stands for a value, or None to have the value pickled."""
        if (kind := type(value)) is str:
            if self._texts < _MOST_TEXTS and "\0" not in value:
                self._texts += 1
                self._reach.texts.add(value)
            return None
        if kind in _PLAIN:
            return None
        if issubclass(kind, type | types.FunctionType | types.ModuleType | CACHED_FUNCTION):
            return self._reach.name(value)
        if kind is types.CodeType:
            return self._reach.digest(_without_place(value))
        if kind in _LOCKS:
            return "lock"
        if id(value) in self._met:
            return f"again {self._met[id(value)][0]}"
        self._met[id(value)] = len(self._met), value
        if kind in (set, frozenset):
            return digest_of(sorted(map(self._of_item, value)))
        if tensors.is_tensor(value):  # Its pickle has the address of its memory.
            data = stable_bytes(tensors.to_array(value)).data
            return f"{value.dtype} {value.shape} {xxhash.xxh3_128_hexdigest(data)}"
        return None

    def _of_item(self, item: object) -> str:
        return repr(item) if type(item) in (str, int, bytes) else self._reach.digest(item)

    def reducer_override(self, value: Any) -> Any:
        if type(value) in self.dispatch_table:
            return NotImplemented
        try:
            reduced = value.__reduce_ex__(4)
        except (pickle.PicklingError, TypeError, RuntimeError, ValueError, NotImplementedError):
            self._reach.opaque.add(type(value).__qualname__)
            return str, (type(value).__qualname__,)
        if isinstance(reduced, str):  # It is pickled by its name, as a built-in function is.
            return str, (reduced, self._reach.name(type(value)), getattr(value, "__wrapped__", 0))
        return reduced


def _without_place(code: types.CodeType) -> tuple[object, ...]:
    """Return what some code does, without the file and the lines in which it stands."""
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return code.co_code, code.co_exceptiontable, code.co_consts, counts, names
