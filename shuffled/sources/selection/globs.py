"""Matches globs against paths, both as lists of their parts."""

import fnmatch
import glob
import itertools


def parts_of(path: str) -> list[str]:
    """Split a path. On an object store, two slashes in a row count as one."""
    return [part for part in path.split("/") if part]


def root_of(pattern: str) -> str:
    """Return the folder in which a glob begins."""
    return "/".join(itertools.takewhile(lambda part: not glob.has_magic(part), pattern.split("/")))


def matches(pattern: list[str], parts: list[str], is_folder: bool = False) -> bool:
    """Return whether a glob takes a path or a folder above it.

    For a folder, return whether the glob may take a file in it.
    """
    if not (pattern and parts):
        return not pattern or is_folder
    if pattern[0] == "**":
        return matches(pattern[1:], parts, is_folder) or matches(pattern, parts[1:], is_folder)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and matches(pattern[1:], parts[1:], is_folder)
