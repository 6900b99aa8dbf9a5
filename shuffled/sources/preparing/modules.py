"""Tells the user's own modules from libraries, and finds those that some code imports."""

import contextlib
import dis
import functools
import importlib.metadata
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType

_INSTALLED = ("site-packages", "dist-packages")


@functools.cache
def _library_folders() -> tuple[str, ...]:
    standard = map(sysconfig.get_path, ("stdlib", "platstdlib"))
    folders = *standard, *site.getsitepackages(), str(Path(__file__).parents[2])
    return tuple(os.path.realpath(folder) + os.sep for folder in folders)


@functools.lru_cache(1 << 14)
def is_own_file(path: str) -> bool:
    """Tell whether a file is none of Python's, of an installed package's or of this library's."""
    if path.startswith("<"):
        return not path.startswith("<frozen")
    return not (_is_in_library(path) or _is_in_library(os.path.realpath(path)))


def _is_in_library(path: str) -> bool:
    return path.startswith(_library_folders()) or any(name in path for name in _INSTALLED)


def file_of(module: object) -> str | None:
    """Return a module's file. With `getattr`, a lazy module might import much."""
    path = getattr(module, "__dict__", {}).get("__file__")
    return path if isinstance(path, str) else None


def is_own(module: object) -> bool:
    """Tell whether a module is the user's. A folder without `__init__.py` is one, too."""
    names = getattr(module, "__dict__", {})
    if names.get("__name__") == "__main__":
        return True
    paths = [file_of(module)] if file_of(module) else list(names.get("__path__", ()))
    return any(isinstance(path, str) and is_own_file(path) for path in paths)


def own_files(names: Iterable[str]) -> set[str]:
    """Return the files of those of some imported modules that are the user's."""
    files = (file_of(sys.modules.get(name)) for name in names)
    return {file for file in files if file and is_own_file(file)}


@functools.cache
def version_of(package: str) -> str:
    """Return the version of a library, without importing it."""
    if package in sys.stdlib_module_names or not find_file(package):
        return ""
    try:
        found = [importlib.metadata.distribution(package)]
    except importlib.metadata.PackageNotFoundError:
        found = list(map(importlib.metadata.distribution, _distributions().get(package, ())))
    return " ".join(f"{each.version} {_installed_sources(each)}".strip() for each in found)


def _installed_sources(distribution: importlib.metadata.Distribution) -> str:
    """A package that was installed from a folder or from git may change and keep its version."""
    record = distribution.read_text("direct_url.json") and distribution.read_text("RECORD")
    return " ".join(line for line in (record or "").splitlines() if ".py," in line)


_distributions = functools.cache(importlib.metadata.packages_distributions)


def with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)


def imported_by(code: CodeType, package: str | None) -> Iterator[str]:
    """Yield the absolute names that the import statements in some code may load as modules."""
    for each in with_inner(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with contextlib.suppress(ImportError):
                    name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                    parts = name.split(".")
                    yield from (".".join(parts[:n]) for n in range(1, len(parts) + 1))
                    yield from (f"{name}.{member}" for member in members.argval or ())


def find_file(name: str) -> str | None:
    """Return the file from which a module would be imported, without importing its packages."""
    if name in sys.modules:
        return file_of(sys.modules[name])
    top, *below = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    for part in below:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    return spec.origin if spec and spec.has_location else None
