"""The folder or URL that gets the files. A failed run leaves nothing there."""

import abc
import contextlib
import functools
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from shuffled.base.files import sync
from shuffled.base.units import MIB
from shuffled.sources import storage, workers

T = TypeVar("T")

_SUCCESS = "_SUCCESS"
_SYNCS_AT_ONCE = 16
_UPLOAD_PART_BYTES = 16 * MIB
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
    new_parents = [parent for parent in target.parents if not parent.exists()]
    partial = target.with_name(f".{target.name[:50]}.partial-{secrets.token_hex(4)}")
    try:
        try:
            partial.mkdir(parents=True)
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
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        with contextlib.suppress(OSError):
            for parent in new_parents:
                parent.rmdir()
        raise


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
            system, path = storage.filesystem(url := f"{self.url}/{name}")
            upload = functools.partial(system.put_file, str(local), path)
            if storage.is_s3(url):
                part_bytes = max(_UPLOAD_PART_BYTES, local.stat().st_size // 9000)
                upload = functools.partial(upload, chunksize=part_bytes, max_concurrency=4)
            else:
                storage.request(url, lambda: system.makedirs(path.rpartition("/")[0], True))
            storage.request(url, upload)


def _files_below(url: str) -> list[str]:
    system, path = storage.filesystem(url)
    found = storage.request(url, lambda: system.find(path))
    return [name for name in found if not name.endswith("/")]


@contextlib.contextmanager
def _uploading(url: str, names: list[str], scratch: str | None) -> Iterator[OutputTarget]:
    if _files_below(url):
        raise FileExistsError(f"{url} already exists, and nothing is replaced: name a new folder")
    output = _UrlTarget(url, scratch)
    try:
        yield output
        names.append(_SUCCESS)
        with output.file(_SUCCESS):
            pass
    except BaseException as error:
        system, path = storage.filesystem(url)
        try:
            ours = {f"{path}/{name}" for name in names}
            for written in ours.intersection(_files_below(url) if ours else ()):
                storage.request(url, functools.partial(system.rm_file, written))
        except OSError:
            reason = str(error) if isinstance(error, Exception) else "interrupted"
            raise OSError(
                f"{reason}; files of this run may be left in {url}: remove them"
            ) from error
        raise
