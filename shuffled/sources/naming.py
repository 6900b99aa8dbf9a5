"""Finding a column by the name that a user gives.

Case and the spaces around a name count only where they tell two columns apart. A name with dots
means a nested field, if no column has the whole name.
"""

import functools
from collections.abc import Collection, Iterator


def folded(name: str) -> str:
    return name.strip().casefold()


@functools.lru_cache(maxsize=16)  # Each column of a wide table is looked up among the same names.
def _by_folded(names: tuple[str, ...]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in names:
        found.setdefault(folded(name), []).append(name)
    return found


def matches(names: Collection[str], asked: str) -> list[str]:
    if asked in names:
        return [asked]
    return _by_folded(tuple(names)).get(folded(asked), [])


def find(names: Collection[str], asked: str) -> str | None:
    if len(found := matches(names, asked)) > 1:
        raise ValueError(f"{asked!r} could be any of the columns {found}: spell one exactly")
    return found[0] if found else None


def paths(asked: str) -> Iterator[tuple[str, str]]:
    """Yield each way to read a name as a column and the name of something in it."""
    for at in reversed([at for at, sign in enumerate(asked) if sign == "."]):
        yield asked[:at], asked[at + 1 :]


def needed(names: Collection[str], asked: Collection[str]) -> list[str]:
    """List the columns that may be, or may hold, one of those that are asked for."""
    heads = {folded(head) for each in asked for head in [each, *dict(paths(each))]}
    return [name for name in names if folded(name) in heads]
