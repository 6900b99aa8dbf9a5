"""Digests of all that a function reaches: its code, its values, and the user's own modules.

A pickle would not do. It has only the names of what lies in other modules, and it differs between
two processes for no reason, as in the order of a set or the file name of a notebook's cell.
"""

import collections
import contextlib
import importlib
import os
import re
import sys
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import xxhash

from shuffled.sources.preparing import modules, variables
from shuffled.sources.preparing.hasher import CACHED_FUNCTION, Hasher, digest_of

_SLOTS = types.MemberDescriptorType, types.GetSetDescriptorType
_SETTINGS = int, float, str, bytes, tuple, list, dict, set, type(None), types.FunctionType
_DESCRIPTIONS = "__annotations__", "__doc__", "__pydantic_fields__"
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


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
        self.unloaded_files: set[str] = set()  # A function may yet import these.
        self.uses_globals = False  # The main program's variables may be reached by any name.
        self._variables: list[tuple[variables.Variable, object]] = []
        self._stored: set[str] = set()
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
        """This digest covers only what the user has written."""
        return digest_of([sorted(self._code), sorted(self._sources.items())])

    @property
    def program(self) -> str:
        """This digest covers the user's files, which ranks share even in other branches."""
        with contextlib.suppress(OSError):
            if script := modules.file_of(sys.modules["__main__"]):
                return digest_of([Path(script).read_bytes(), sorted(self._sources.items())])
        return self.source

    @property
    def is_rebound(self) -> bool:
        """Whether a variable has been given another object since, not by the function itself."""
        return any(
            variable.get() is not value and self._stored.isdisjoint(variable.name.split("."))
            for variable, value in self._variables
        )

    @property
    def values(self) -> str:
        """This digest covers all else that is in memory."""
        versions = {name: modules.version_of(name) for name in sorted(self._libraries)}
        named = self.texts & os.environ.keys() if self._names & {"environ", "getenv"} else set()
        return digest_of([*self._all, versions, {name: os.environ[name] for name in sorted(named)}])

    @property
    def imported(self) -> str:
        """This digest covers what a pickle leaves to the imports of the process that loads it."""
        return digest_of(sorted(self._imported))

    def digest(self, value: object) -> str:
        if id(value) not in self._digests:
            hasher = Hasher(self)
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
        parts: list[Any] = [function.__defaults__, function.__kwdefaults__]
        parts += [pair for pair in vars(function).items() if not pair[0].startswith("__")]
        if not modules.is_own_file(code.co_filename):
            return parts + list(map(variables.in_cell, function.__closure__ or ()))
        parts.append(_described(function.__annotations__))
        if not is_imported:
            self._code.add(self.digest(code))
        self._names.update(name for each in modules.with_inner(code) for name in each.co_names)
        self._stored |= variables.stored_by(code)
        for variable in variables.used_by(function):
            self._variables.append((variable, value := variable.get()))
            parts += [variable.name, value]
            if variable.name == "globals" and space.get("__name__") == "__main__":
                self.uses_globals = True
                self.opaque.add("call of globals")
        for name in modules.imported_by(code, space.get("__package__")):
            self._add_import(name)
            if self._has_loaded(name) and modules.is_own(module := importlib.import_module(name)):
                self.loaded.add(name)
                self.name(module)
        return [code, *parts]

    def _visit_attributes(self, module: types.ModuleType) -> None:
        """Visit those attributes of a module that any of the code has a name for."""
        space, done = vars(module), self._attributes[module]
        names = self._names | self.texts
        if names & {"getattr", "vars", "__dict__"}:  # The code may make up any name.
            names |= {name for name, value in space.items() if isinstance(value, _SETTINGS)}
        for name in sorted(names & space.keys() - done):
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
            self.unloaded_files.add(file)
        package = name if file.endswith("__init__.py") else name.rpartition(".")[0]
        with contextlib.suppress(SyntaxError, ValueError):
            code = compile(source, file, "exec")
            for each in modules.with_inner(code):
                self._names.update({"environ", "getenv"}.intersection(each.co_names))
            self.digest(code)  # This notes its texts.
            for inner in modules.imported_by(code, package):
                self._add_import(inner)


def _members(kind: type) -> list[tuple[str, object]]:
    """Return a class's methods and values, without what Python and libraries note down in it."""
    methods = types.FunctionType, staticmethod, classmethod, property
    described: list[tuple[str, object]] = [
        (name, _described(vars(kind).get(name) or None)) for name in _DESCRIPTIONS
    ]
    return described + [
        (name, value)
        for name, value in sorted(vars(kind).items())
        if isinstance(value, methods)
        or not (name.startswith(("__", "_abc_")) or isinstance(value, _SLOTS))
    ]


def _described(value: object) -> bytes:
    """Annotations and the like may shape the rows, as in a chat template's list of tools."""
    return _ADDRESS.sub("", repr(value)).encode(errors="replace")
