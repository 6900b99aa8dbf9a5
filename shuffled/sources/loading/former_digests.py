"""The digests by which a checkpoint of release 0.2.0 may know some files."""

import os
from collections.abc import Iterator, Sequence

import xxhash

from shuffled.rows.schemas.schema import pack
from shuffled.sources import listing, urls
from shuffled.sources.storage import File


def former_digests(files: Sequence[File]) -> Iterator[str]:
    """Yield a digest of the files' names, sizes and keys for each way that they had been named.

    That release took a file's path below its input, and the name on the web with its query. A user
    may now have to name the same files one by one, so the input may have been any folder above.
    """

    def digest(names: list[str]) -> str:
        listed = [[name, f.size_bytes, f.keys] for name, f in zip(names, files, strict=True)]
        return xxhash.xxh3_128_hexdigest(pack(listed))

    yield digest([f.name.rpartition("/")[2] if urls.is_web(f.name) else f.below for f in files])
    names = (os.path.abspath(f.name) if f.is_local else f.name for f in files)  # noqa: PTH100
    paths = [name.split("/") for name in names]
    for depth in range(listing.shared_depth([parts[:-1] for parts in paths]), 0, -1):
        yield digest(["/".join(parts[depth:]) for parts in paths])
