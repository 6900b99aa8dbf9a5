"""Finds the files that `prepare` reads, such as those of a tokenizer that it loads by itself."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shuffled.sources.preparing import modules

_NOT_DATA = "/proc/", "/sys/", "/dev/", "/etc/"
_TOKENIZER_SUFFIXES = ".json", ".model"

_this_thread = threading.local()


@contextlib.contextmanager
def watching() -> Iterator[set[str]]:
    """Give a set, which afterwards has the files that this thread has read and has not written."""
    _add_hook()
    found, modules_before = set[str](), modules.own_files()
    _this_thread.opened = opened = list[tuple[Any, ...]]()
    try:
        yield found
    finally:
        _this_thread.opened = None
    written = set[str]()
    for path, _, flags in opened:
        if isinstance(path, str | bytes | os.PathLike):
            name = str(Path(os.fsdecode(path)).absolute())
            (written if flags & (os.O_WRONLY | os.O_RDWR) else found).add(name)
    found -= {name for name in found if name.endswith(".pyc") or name.startswith(_NOT_DATA)}
    found -= written | {
        name for name in found if not (_is_file(name) and modules.is_own_file(name))
    }
    found |= modules.own_files() - modules_before


@functools.cache
def _add_hook() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (opened := getattr(_this_thread, "opened", None)) is not None:
            opened.append(arguments)

    sys.addaudithook(note)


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
