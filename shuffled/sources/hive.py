"""The keys of Hive folders, such as `year=2024/`, which stand for columns."""

import dataclasses
import re
from collections.abc import Sequence
from urllib.parse import unquote

from shuffled.sources.listing import ListedFile, shared_depth
from shuffled.sources.storage import File

_NULL = "__HIVE_DEFAULT_PARTITION__"
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def with_keys(listed: Sequence[ListedFile]) -> list[File]:
    """Give all files the same keys. A key that a file's folders lack is null for that file.

    A key counts if it lies below an input. One that the inputs spell out, as they do when a shell
    expands a glob, counts if all files have it and the inputs part ways at or above it.
    """
    if not any("=" in each.address for each in listed):
        return [each.file for each in listed]
    folders = [each.address.split("/")[:-1] for each in listed]
    depths = [
        len(parts) - each.file.below.count("/") for each, parts in zip(listed, folders, strict=True)
    ]
    root = min(shared_depth(folders), *depths)
    found = [_keys(parts[root:]) for parts in folders]
    below = {
        name for parts, depth in zip(folders, depths, strict=True) for name in _keys(parts[depth:])
    }
    columns = {
        name: _typed([keys.get(name) for keys in found])
        for name in dict.fromkeys(name for keys in found for name in keys)
        if name in below or all(name in keys for keys in found)
    }
    return [
        dataclasses.replace(each.file, keys=tuple((n, values[i]) for n, values in columns.items()))
        for i, each in enumerate(listed)
    ]


def _keys(folders: list[str]) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
    return {unquote(name): None if value == _NULL else unquote(value) for name, value in pairs}


def _typed(values: list[str | None]) -> Sequence[int | str | None]:
    known = {value for value in values if value is not None}
    if all(_PLAIN_INTEGER.fullmatch(value) and -(2**63) <= int(value) < 2**63 for value in known):
        return [None if value is None else int(value) for value in values]
    return values
