"""Finds the files that `prepare` reads, such as those of a tokenizer that it loads by itself."""

import collections
import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from shuffled.sources.preparing import modules

_NOT_DATA = "/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib/", "/usr/share/zoneinfo/"
_TOKENIZER_SUFFIXES = ".json", ".model"

_this_thread = threading.local()
# A module reads its files only when it is first imported, but they count for each function that
# uses it. The keys are the files of the user's modules.
_read_by_import = collections.defaultdict[str, set[str]](set)


@contextlib.contextmanager
def watching(source_files: Iterable[str] = ()) -> Iterator[set[str]]:
    """Give a set, which afterwards has the files that this thread has read and has not written.

    It also has those that were read when any of `source_files` was imported.
    """
    _add_hook()
    found, written, modules_before = set[str](), set[str](), modules.own_files()
    _this_thread.opened = opened = list[tuple[Any, int, str | None]]()
    try:
        yield found
    finally:
        _this_thread.opened = None
    for path, flags, importing in opened:
        if not isinstance(path, str | bytes | os.PathLike):
            continue
        name = str(Path(os.fsdecode(path)).absolute())
        if flags & (os.O_WRONLY | os.O_RDWR):
            written.add(name)
        elif _is_data(name) and (importing is None or modules.is_own_file(importing)):
            found.add(name)
            if importing:
                _read_by_import[importing].add(name)
    found.update(modules.own_files() - modules_before)
    found.update(*(_read_by_import.get(file, ()) for file in source_files))
    found -= written


def _is_data(path: str) -> bool:
    is_pythons = path.endswith(".pyc") or not modules.is_own_file(path)
    return not (is_pythons or path.startswith(_NOT_DATA)) and _is_file(path)


@functools.cache
def _add_hook() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (opened := getattr(_this_thread, "opened", None)) is not None:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            importing = next((f.f_code.co_filename for f in frames if _is_import(f)), None)
            opened.append((arguments[0], arguments[2], importing))

    sys.addaudithook(note)


def _is_import(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__"


def named_tokenizers(texts: set[str]) -> set[str]:
    """Return the tokenizers' files that some texts name, whole or as a folder and a name.

    The libraries `tokenizers` and `sentencepiece` open those in native code, which no hook sees.
    """
    names = {text for text in texts if text.endswith(_TOKENIZER_SUFFIXES)}
    folders = [text for text in texts if os.path.isdir(text)]  # noqa: PTH112
    joined = (Path(folder, name) for folder in folders for name in (*names, "tokenizer.json"))
    paths = {str(path.absolute()) for path in (*map(Path, names), *joined)}
    return {path for path in paths if _is_file(path) and _is_tokenizer(Path(path))}


def _is_file(path: str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  `Path.is_file` raises for a name that is too long.


def _is_tokenizer(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return path.suffix == ".model" or b'"added_tokens"' in file.read(4096)
    return False
