"""The cache of prepared tables, in a folder or behind a URL, which any number of jobs may share.

An entry is one file, `shuffled-cache-1/GROUP/KEY`. It never has other content than its key says,
so writers need no lock. It has `MAGIC`, the xxh3-128 digest of its key and of the rest, and then
an lz4 frame. A group has the entries of one version of `prepare`.
"""

import collections
import contextlib
import errno
import logging
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import lz4.frame
import xxhash

from shuffled.base.checks import FilePath
from shuffled.base.errors import ShuffledError
from shuffled.sources import storage, urls
from shuffled.sources.storage import Options
from shuffled.sources.stores.store import entry_of

log = logging.getLogger("shuffled")

T = TypeVar("T")

CACHE_FORMAT = 1
MAGIC = b"shuffled cache %d\n" % CACHE_FORMAT
FOLDER = f"shuffled-cache-{CACHE_FORMAT}"
VARIABLE = "SHUFFLED_CACHE"
NOTES = "notes"  # This group has what belongs to no `prepare`, such as the digests of files.
LABEL = bytes(16)  # The entry with this key says what its group is.

ABANDONED_S = 3600.0  # The writer of an unfinished entry of this age has died.
_PAUSE_S = 60.0  # After a failure, the cache is left alone for so long.
_ENTRY = re.compile(rf"/{FOLDER}/(\w+)/[0-9a-f]{{32}}(\.[0-9a-f]+)?$")


class Entry(NamedTuple):
    """This is an entry as a listing shows it."""

    used_at: float  # Behind a URL, this is when it was written.
    path: str
    group: str
    size_bytes: int
    is_unfinished: bool


class Cache:
    """This gets and puts entries. A cache that fails costs time, but never a row or the job."""

    def __init__(self, place: FilePath, options: Options | None = None) -> None:
        if not isinstance(place, str | os.PathLike):
            raise TypeError(f"cache must be a folder or a URL, not {place!r}")
        place = urls.without_file_scheme(os.fspath(place))
        self._is_local = not urls.is_url(place)
        self._options = None if self._is_local else options
        self._paused_until = {"read": 0.0, "written": 0.0}
        self._has_warned: set[str] = set()
        if self._is_local:
            place = str(Path(place).expanduser().absolute())
            if Path(place).is_file():
                raise NotADirectoryError(errno.ENOTDIR, "the cache must be a folder", place)
        else:
            storage.filesystem(place, options)  # This refuses an unknown scheme.
        self._place = place

    def __str__(self) -> str:
        return urls.shown(self._place)

    def get(self, group: str, key: bytes) -> bytearray | None:
        """Return an entry's content, or None if it is missing or damaged."""
        if (data := self._trying("read", lambda: self._read(f"{group}/{key.hex()}"))) is None:
            return None
        frame = memoryview(data)[len(MAGIC) + 16 :]
        if data.startswith(MAGIC + _digest(key, frame)):
            with contextlib.suppress(RuntimeError):
                content: bytearray = lz4.frame.decompress(frame, return_bytearray=True)
                return content
        self._warn("the cache %s has a damaged entry, which is made again", self)
        return None

    def put(self, group: str, key: bytes, content: bytes) -> None:
        def write() -> None:
            frame = lz4.frame.compress(content, block_size=lz4.frame.BLOCKSIZE_MAX1MB)
            self._write(f"{group}/{key.hex()}", b"".join([MAGIC, _digest(key, frame), frame]))

        self._trying("written", write)

    def _trying(self, done: str, call: Callable[[], T]) -> T | None:
        try:
            return call() if time.monotonic() >= self._paused_until[done] else None
        except FileNotFoundError as error:
            if done == "read" or self._is_local:  # A prune may take a writer's folder away.
                return None
            failure: Exception = error
        except (OSError, ShuffledError) as error:
            failure = error
        self._paused_until[done] = time.monotonic() + _PAUSE_S
        is_full = getattr(failure, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        advice = "; `shuffled cache prune` makes room" * is_full
        template = f"the cache %s cannot be {done}, so the job goes on without it: %s%s"
        self._warn(template, self, failure, advice)
        return None

    def _warn(self, template: str, *arguments: object) -> None:
        if template not in self._has_warned:
            self._has_warned.add(template)
            log.warning(template, *arguments)

    def _read(self, name: str) -> bytes:
        if self._is_local:
            data = (path := Path(self._place, FOLDER, name)).read_bytes()
            with contextlib.suppress(OSError):  # It may be read-only.
                os.utime(path)
            return data
        system, root = storage.filesystem(self._place, self._options)
        path_there = f"{root.rstrip('/')}/{FOLDER}/{name}"
        return storage.request(self._place, lambda: bytes(system.cat_file(path_there)))

    def _write(self, name: str, data: bytes) -> None:
        """Nothing is synced, since the digest shows an entry that a crash has cut short."""
        if not self._is_local:
            store, root = storage.store_of(self._place, self._options)
            store.write(f"{root.rstrip('/')}/{FOLDER}/{name}", data, self._place)
            return
        path = Path(self._place, FOLDER, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{secrets.token_hex(4)}")
        try:
            unfinished.write_bytes(data)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)

    def entries(self) -> list[Entry]:
        """List the entries, from the one that was used longest ago. Other files are left out."""
        system, root = storage.filesystem(self._place, self._options)
        folder = f"{root.rstrip('/')}/{FOLDER}"
        found = storage.request(self._place, lambda: system.find(folder, detail=True))
        listed = (entry_of(path, details) for path, details in found.items())
        return sorted(
            Entry(each.time_s, each.path, match[1], each.size_bytes, bool(match[2]))
            for each in listed
            if (match := _ENTRY.search(each.path))
        )

    def groups(self) -> Iterator[tuple[str, str, list[Entry]]]:
        """Yield each group's name, its label and its entries."""
        groups = collections.defaultdict[str, list[Entry]](list)
        for entry in self.entries():
            groups[entry.group].append(entry)
        for name, entries in sorted(groups.items(), key=lambda pair: pair[1][-1].used_at):
            label = next((each for each in entries if each.path.endswith(LABEL.hex())), None)
            yield name, (self.get(name, LABEL) or b"").decode(errors="replace"), entries
            if label and self._is_local:  # A look is no use.
                with contextlib.suppress(OSError):
                    os.utime(label.path, (label.used_at, label.used_at))

    def prune(self, most_bytes: int | None, most_age_s: float | None) -> list[Entry]:
        """Remove the entries that are too old, then the oldest until the rest fit. Return them."""
        entries, now, removed = self.entries(), time.time(), []
        size_bytes = sum(entry.size_bytes for entry in entries)
        for entry in entries:
            age_s = now - entry.used_at
            if (
                (most_bytes is not None and size_bytes > most_bytes)
                or (most_age_s is not None and age_s >= most_age_s)
                or (entry.is_unfinished and age_s > ABANDONED_S)
            ):
                removed.append(entry)
                size_bytes -= entry.size_bytes
        self._remove([entry.path for entry in removed])
        return removed

    def _remove(self, paths: list[str]) -> None:
        if self._is_local:
            for path in paths:
                Path(path).unlink(missing_ok=True)
            for folder in {Path(path).parent for path in paths}:
                with contextlib.suppress(OSError):  # It still has entries.
                    folder.rmdir()
        elif paths:
            system, _ = storage.filesystem(self._place, self._options)
            with contextlib.suppress(FileNotFoundError):
                storage.request(self._place, lambda: system.rm(paths))


def _digest(key: bytes, frame: bytes | memoryview) -> bytes:
    (hasher := xxhash.xxh3_128(key)).update(frame)
    return hasher.digest()
