"""The folder or URL that gets the files. A failed run leaves nothing there."""

import abc
import contextlib
import functools
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from shuffled.base.files import sync
from shuffled.base.partial_folders import partial_folder
from shuffled.sources import storage, workers
from shuffled.sources.selection.names import SUCCESS, UNFINISHED

T = TypeVar("T")

_SYNCS_AT_ONCE = 16
_MAKE_ROOM = "make room there, or name another --out"


@dataclass(frozen=True)
class NewFile:
    """This local file becomes a file of the output once it is whole."""

    path: Path
    descriptor: int | None  # It is None unless the file must reach the disk.

    def flushing(self, batches: Iterable[T]) -> Iterator[T]:
        for batch in batches:
            workers.check()
            self.start_flush()
            yield batch

    def start_flush(self) -> None:
        """Have Linux write to the disk while the work goes on, so that the last sync is short."""
        if self.descriptor is not None and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


class OutputTarget(abc.ABC):
    """This is the folder or the URL to which the workers write the output's files.

    It can be pickled. Dask may run a task twice, so a file may be written twice.
    """

    @property
    @abc.abstractmethod
    def shared_paths(self) -> list[Path]:
        """Every worker must see these paths."""

    @abc.abstractmethod
    def file(self, name: str) -> contextlib.AbstractContextManager[NewFile]: ...

    def has_header(self, name: str) -> bool:
        """Tell whether a file begins with a header, if its format has one."""
        return True

    def send(self, names: list[str]) -> None:  # noqa: B027
        """Take note that these files, and all before them, are whole."""


def publishing(
    out: str, names: list[str], scratch: str | None
) -> contextlib.AbstractContextManager[OutputTarget]:
    """Open the output, which is published when the context ends and removed if it fails.

    The caller adds the name of each file to `names` before it begins that file.
    """
    out = storage.without_file_scheme(out)
    return _uploading(out.rstrip("/"), names, scratch) if storage.is_url(out) else _renaming(out)


@dataclass(frozen=True)
class _FolderTarget(OutputTarget):
    """This target is a hidden local folder, which is renamed once all files are in it."""

    name: str  # Messages call the folder by this name.
    partial: Path

    @property
    def shared_paths(self) -> list[Path]:
        return [self.partial]

    @contextlib.contextmanager
    def file(self, name: str) -> Iterator[NewFile]:
        final = self.partial / name
        attempt = self.partial / f".{secrets.token_hex(4)}-{final.name}"
        with storage.needing_room(self.name, _MAKE_ROOM), attempt.open("xb") as file:
            yield (new := NewFile(attempt, file.fileno()))
            new.start_flush()
            final.parent.mkdir(exist_ok=True)
            attempt.rename(final)


@contextlib.contextmanager
def _renaming(out: str) -> Iterator[OutputTarget]:
    """Make a hidden folder that becomes `out` once it is complete."""
    target = Path(out).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{out} already exists, and nothing is replaced: name a new folder")
    if target.is_mount() or target == Path.cwd():
        raise FileExistsError(f"{out} cannot appear all at once: name a new folder inside it")
    with contextlib.ExitStack() as stack:
        stack.callback(_remove_if_empty, [each for each in target.parents if not each.exists()])
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = stack.enter_context(partial_folder(target))
        except OSError as error:
            raise type(error)(error.errno, error.strerror, out) from None
        yield _FolderTarget(out, partial)
        for attempt in partial.glob(".*"):  # Workers that died have left these.
            attempt.unlink()
        # Syncing comes last, so that no worker waits for it. Syncs that overlap share a commit.
        with storage.needing_room(out, _MAKE_ROOM), workers.pool(_SYNCS_AT_ONCE) as pool:
            syncs = [
                # Not every file system can sync a folder.
                functools.partial(sync, path, *([OSError] if path.is_dir() else []))
                for path in [*partial.rglob("*"), partial]
            ]
            list(workers.results(pool, syncs))
        try:
            partial.rename(target)  # This replaces nothing but an empty folder.
        except OSError as error:
            raise OSError(f"the output could not be moved to {out}: {error.strerror}") from None
        sync(target.parent, OSError)


def _remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()


@dataclass(frozen=True)
class _UrlTarget(OutputTarget):
    """This target uploads each file from a local copy, so that a failed upload can restart."""

    url: str
    scratch: str | None

    @property
    def shared_paths(self) -> list[Path]:
        return []

    @contextlib.contextmanager
    def file(self, name: str) -> Iterator[NewFile]:
        place = self.scratch or tempfile.gettempdir()
        with (
            storage.needing_room(
                place, "each file waits there for its upload, so name a larger --dir"
            ),
            tempfile.TemporaryDirectory(prefix="shuffled-", dir=self.scratch) as folder,
        ):
            (local := Path(folder, Path(name).name)).touch()
            yield NewFile(local, None)
            store, path = storage.store_of(url := f"{self.url}/{name}")
            store.upload(local, path, url)


def _files_below(url: str) -> set[str]:
    """Return the paths of the files below a URL, from there."""
    system, path = storage.filesystem(url)
    system.invalidate_cache()
    found = storage.request(url, lambda: system.find(path))
    return {name.removeprefix(f"{path}/") for name in found if not name.endswith("/")}


def _remove(url: str, name: str) -> None:
    system, path = storage.filesystem(f"{url}/{name}")
    storage.request(url, lambda: system.rm_file(path))


@contextlib.contextmanager
def _uploading(url: str, names: list[str], scratch: str | None) -> Iterator[OutputTarget]:
    """Upload to a new folder, with a marker that keeps readers away until it is complete."""
    shown = storage.shown(url)
    if UNFINISHED in (found := _files_below(url)) and SUCCESS not in found:
        raise FileExistsError(
            f"{shown} already exists, as the output of a run that has not finished: name a new "
            "folder, or remove this one if that run has died"
        )
    if found:
        raise FileExistsError(f"{shown} already exists, and nothing is replaced: name a new folder")
    output, is_marked = _UrlTarget(url, scratch), False
    try:
        with output.file(UNFINISHED) as marker:
            marker.path.write_text("shuffled has not finished writing this folder.\n")
        is_marked = True
        yield output
        with output.file(SUCCESS):
            pass
    except BaseException as error:
        if isinstance(error, storage.StorageError) and not is_marked:
            raise
        try:
            found = _files_below(url)
            for name in filter(found.__contains__, [SUCCESS, *names, UNFINISHED]):
                _remove(url, name)
        except OSError:
            reason = str(error) if isinstance(error, Exception) else "interrupted"
            raise OSError(
                f"{reason}; files of this run may be left in {shown}: remove them"
            ) from error
        raise
    with contextlib.suppress(OSError):  # Beside `_SUCCESS`, the marker does no harm.
        _remove(url, UNFINISHED)
