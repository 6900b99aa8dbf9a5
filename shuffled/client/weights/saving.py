"""Writes a version as safetensors files and their index, in a folder that engines load from.

One rename turns the folder from the old version to the new one. Either it has `model.safetensors`,
which is replaced. Or its files get names of their own, and the index is replaced. So a reader never
gets files of two versions. A folder keeps its layout, because transformers prefers the single file
and the engines prefer the index, so no one rename could change it for both. The folder itself
stays, as it may be a mount point or be mounted in a container, and so do all other files in it.
Weights that another program has written are never deleted, but go to a subfolder.
"""

import asyncio
import contextlib
import json
import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from numpy.typing import NDArray

from shuffled.base.checks import FilePath
from shuffled.base.errors import SchemaError
from shuffled.base.files import locked, sync
from shuffled.base.partial_folders import partial_folder
from shuffled.base.tasks import Args, T, in_thread, start_ahead
from shuffled.base.units import GIB
from shuffled.client.weights.copies import Region, grouped
from shuffled.client.weights.reader import VersionReader
from shuffled.client.weights.streaming import named_regions, read_in_order
from shuffled.rows import ranges

log = logging.getLogger("shuffled")

# Loaders map a whole file privately, which Linux refuses for one that is larger than the memory.
MAX_FILE_BYTES = 4 * GIB
LOCK_WAIT_S = 60.0  # Another process may take this long to put its files into the same folder.

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

# These are the names that `save` and transformers give the files of one model.
_SHARD = re.compile(r"model(-[0-9a-f]{8})?-\d{5}-of-\d{5}\.safetensors")
_OWN_START = b'{"__metadata__":{"writer":"shuffled",'  # The header of each saved file begins so.
_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float4_e2m1fn_x2": "F4",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


def check_folder(folder: FilePath) -> Path:
    if "://" in os.fspath(folder):
        raise ValueError(f"weights are saved in a local folder, and {folder} is a URL")
    return Path(os.path.realpath(Path(folder).expanduser()))


async def save(reader: VersionReader, folder: Path) -> None:
    regions = await named_regions(reader)
    files = await in_thread(_plan_files, regions, reader, folder)
    cleanup = contextlib.ExitStack()
    try:
        partial = await _undisturbed(_begin, folder, cleanup)
        parts = await in_thread(lambda: [part for file in files for part in file.parts])
        writer = cleanup.enter_context(contextlib.closing(_Writer(partial, files)))
        async with contextlib.aclosing(read_in_order(reader, parts, may_share=True)) as batches:
            async for arrays in batches:
                await _undisturbed(writer.write, arrays)
        await _undisturbed(_commit, partial, folder, files)
    finally:
        await _undisturbed(cleanup.close)


async def _undisturbed(function: Callable[[*Args], T], *args: *Args) -> T:
    """Run a function on a thread, and let it end before a cancellation takes effect."""
    work = start_ahead(in_thread(function, *args))
    try:
        return await asyncio.shield(work)
    finally:
        await asyncio.wait([work])


class _File(NamedTuple):
    """This describes one file: its header, and then the bytes of its parts."""

    name: str
    tensors: dict[str, Region]
    header: bytes
    parts: list[Region]


def _plan_files(regions: dict[str, Region], reader: VersionReader, folder: Path) -> list[_File]:
    if not regions:
        raise SchemaError(f"{reader.label} has no tensors to save")
    if preferred := next(folder.glob("consolidated*.safetensors"), None):
        raise FileExistsError(
            f"vLLM would load {preferred} in place of {reader.label}: remove that file, or save in "
            "another folder"
        )
    named = list(regions.items())
    groups = [named[group] for group, _, _ in grouped(list(regions.values()), MAX_FILE_BYTES)]
    is_single = (folder / SINGLE_FILE).exists() or not (groups[1:] or _weights_in(folder))
    groups = [named] if is_single else groups
    files, token = [], secrets.token_hex(4)
    for number, group in enumerate(groups, 1):
        # The format allows no gaps, so tensors stay aligned only if wider elements come first.
        tensors = dict(sorted(group, key=lambda pair: -pair[1].dtype.carrier.itemsize))
        parts = [part for region in tensors.values() for part in region.cut()]
        name = f"model-{token}-{number:05}-of-{len(groups):05}.safetensors"
        files.append(
            _File(SINGLE_FILE if is_single else name, tensors, _header(tensors, reader), parts)
        )
    return files


def _header(tensors: dict[str, Region], reader: VersionReader) -> bytes:
    metadata = {"writer": "shuffled", "format": "pt", "version": str(reader.number)}
    header: dict[str, Any] = {"__metadata__": metadata}
    at = 0
    for name, region in tensors.items():
        kind = _DTYPES.get(region.dtype.of_torch or region.dtype.carrier.name)
        shape = list(region.box.shape)
        if kind is None or name in header or (kind == "F4" and not shape):
            raise SchemaError(
                f"safetensors cannot hold the tensor {name!r} of {reader.label}, which is "
                f"{region.dtype}{shape}: publish it with another type or name, or use tensors()"
            )
        if kind == "F4":  # torch counts pairs of values, and the format counts values.
            shape[-1] *= 2
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [at, at + region.size_bytes]}
        at += region.size_bytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % ranges.ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def _begin(folder: Path, cleanup: contextlib.ExitStack) -> Path:
    """Make the hidden folder to write in. It lies in `folder`, or beside it if that is new."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, and weights are saved in a folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    return cleanup.enter_context(partial_folder(folder / "save" if folder.exists() else folder))


class _Writer:
    """This class writes the parts of all files, which arrive in their order."""

    def __init__(self, folder: Path, files: list[_File]) -> None:
        self._folder = folder
        self._files = iter(files)
        self._open: BinaryIO | None = None
        self._parts_left = 0

    def write(self, arrays: list[NDArray[Any]]) -> None:
        for array in arrays:
            if self._open is None:
                file = next(self._files)
                self._open, self._parts_left = (
                    (self._folder / file.name).open("wb"),
                    len(file.parts),
                )
                self._open.write(file.header)
            little = array.astype(array.dtype.newbyteorder("<"), copy=False)
            self._open.write(ranges.bytes_of(little).data)
            self._parts_left -= 1
            if not self._parts_left:
                sync(self._open)
                self.close()

    def close(self) -> None:
        file, self._open = self._open, None
        if file:
            file.close()


def _commit(partial: Path, folder: Path, files: list[_File]) -> None:
    index = {
        "metadata": {"total_size": sum(part.size_bytes for file in files for part in file.parts)},
        "weight_map": {name: file.name for file in files for name in file.tensors},
    }
    with (partial / INDEX).open("wb") as written:
        written.write(json.dumps(index, indent=2).encode())
        sync(written)
    if not folder.exists():
        sync(partial, OSError)
        with contextlib.suppress(OSError):  # Another process may have made the folder just now.
            partial.rename(folder)
            sync(folder.parent, OSError)
            return
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(folder, wait_s=LOCK_WAIT_S))
        except BlockingIOError:
            raise
        except OSError:
            pass  # This file system has no locks.
        _replace(partial, folder, [file.name for file in files])


def _replace(partial: Path, folder: Path, names: list[str]) -> None:
    stale = _weights_in(folder)
    if foreign := [name for name in stale if _is_foreign(folder / name)]:
        _set_aside(partial, folder, [*foreign, INDEX] if (folder / INDEX).exists() else foreign)
    # Without an index, engines load all files that they find, so shards must not come before it.
    is_index_first = names != [SINGLE_FILE] and not (folder / INDEX).exists()
    for group in ([INDEX], names) if is_index_first else (names, [INDEX]):
        for name in group:
            (partial / name).replace(folder / name)
        sync(folder, OSError)
    for name in stale.difference(names):
        (folder / name).unlink(missing_ok=True)
    sync(folder, OSError)


def _is_foreign(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(8 + len(_OWN_START))[8:] != _OWN_START
    return os.path.lexists(path)


def _set_aside(partial: Path, folder: Path, names: list[str]) -> None:
    """Give files a second name in a subfolder, so that they stay in place until the one rename."""
    (aside := partial / f"replaced-{secrets.token_hex(4)}").mkdir()
    for name in names:
        old, new = folder / name, aside / name
        if old.is_symlink():
            new.symlink_to(os.path.realpath(old))
            continue
        try:
            new.hardlink_to(old)
        except OSError:
            sync(Path(shutil.copy(old, new)), FileNotFoundError)
    sync(aside, OSError)
    kept = aside.rename(folder / aside.name)
    sync(folder, OSError)
    log.warning("%s had weights that save has not written, which are now in %s", folder, kept)


def _weights_in(folder: Path) -> set[str]:
    """Return the safetensors files in the folder itself that a new version replaces."""
    try:
        listed = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        listed = set()
    listed.add(SINGLE_FILE)
    files = (each.name for each in folder.glob("*.safetensors") if not each.is_dir())
    return {name for name in files if name in listed or _SHARD.fullmatch(name)}
