"""Finds the files that `prepare` reads, such as those of a tokenizer that it loads by itself."""

import collections
import contextlib
import functools
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from shuffled.sources.preparing import modules

_NOT_DATA = "/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib/", "/usr/share/zoneinfo/"
_FILE_NAME = re.compile(r"[^\n]*\w\.\w+")
# Such a file is seldom read by native code, and often written while the job runs.
_LOG_OR_CODE = re.compile(r"(?!.*(vocab|merges)[^/]*$).*\.(log|out|txt|jsonl|py|ipynb)")

_this_thread = threading.local()
# A module reads its files only when it is first imported, but they count for each function that
# uses it. The keys are the files of the user's modules.
_read_by_import = collections.defaultdict[str, set[str]](set)


class Opened(NamedTuple):
    """These are the files that a thread has opened, and the user's modules that it has imported."""

    read: set[str]
    written: set[str]


@contextlib.contextmanager
def watching(source_files: Iterable[str] = ()) -> Iterator[Opened]:
    """Give sets which are filled afterwards. A file that was written does not count as read.

    What was read when any of `source_files` was imported counts too.
    """
    _add_hook()
    found, written, modules_before = set[str](), set[str](), set(sys.modules)
    _this_thread.opened = opened = list[tuple[Any, int, str | None]]()
    try:
        yield Opened(found, written)
    finally:
        _this_thread.opened = None
    for path, flags, importing in opened:
        if not isinstance(path, str | bytes | os.PathLike):
            continue
        name = str(Path(os.fsdecode(path)).absolute())
        if flags & (os.O_WRONLY | os.O_RDWR):
            written.add(name)
        elif (importing is None or modules.is_own_file(importing)) and _is_data(name):
            found.add(name)
            if importing:
                _read_by_import[importing].add(name)
    found.update(modules.own_files(set(sys.modules) - modules_before))
    found.update(*(_read_by_import.get(file, ()) for file in source_files))
    found -= written


def _is_data(path: str) -> bool:
    return modules.is_own_file(path) and not path.startswith(_NOT_DATA) and _is_file(path)


@functools.cache
def _add_hook() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or str(arguments[0]).endswith(".pyc"):
            return
        if (opened := getattr(_this_thread, "opened", None)) is not None:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            importing = next((f.f_code.co_filename for f in frames if _is_import(f)), None)
            opened.append((arguments[0], arguments[2], importing))

    sys.addaudithook(note)


def _is_import(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__"


def named_files(texts: set[str]) -> set[str]:
    """Return the files that some texts name, whole or as a folder and a name.

    Libraries such as tokenizers, pyarrow and SQLite open files in native code, which no hook sees.
    """
    names = set(filter(_FILE_NAME.fullmatch, texts))
    folders = {text for text in texts if os.path.isdir(text)}  # noqa: PTH112
    folders |= {str(Path(name).parent) for name in names if name.endswith(".py")}
    below = "tokenizer.json", *(name.lstrip("/") for name in names)
    joined = (Path(folder, name) for folder in folders for name in below)
    paths = {str(path.absolute()) for path in (*map(Path, names), *joined)}
    return {path for path in paths if not _LOG_OR_CODE.fullmatch(path) and _is_data(path)}


def _is_file(path: str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  `Path.is_file` raises for a name that is too long.
