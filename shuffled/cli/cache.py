"""`shuffled cache ls` and `shuffled cache prune`."""

import re
import time
from typing import TYPE_CHECKING

import click

from shuffled.base.units import format_size, parse_size
from shuffled.cli import console

if TYPE_CHECKING:
    from shuffled.sources.cache import Cache

_SECONDS = {"": 0, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}

_place = click.argument("place", metavar="[CACHE]", envvar="SHUFFLED_CACHE", required=False)


@click.group()
def cache() -> None:
    """Show and bound a cache of prepared data.

    CACHE is a folder or a URL, by default SHUFFLED_CACHE.
    """


def _open(place: str | None) -> "Cache":
    from shuffled.sources.cache import Cache  # Other commands start sooner without it.

    if not place:
        raise click.UsageError("Name the cache's folder or URL, or set SHUFFLED_CACHE.")
    return Cache(place)


@cache.command()
@_place
def ls(place: str | None) -> None:
    """List what each version of a prepare has left in CACHE."""
    rows, entries, size_bytes = [], 0, 0
    for name, label, group in (opened := _open(place)).groups():
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(group[-1].used_at))
        own_bytes = sum(entry.size_bytes for entry in group)
        rows.append([name, len(group), format_size(own_bytes), used, label])
        entries, size_bytes = entries + len(group), size_bytes + own_bytes
    if rows:
        console.table(["GROUP", "ENTRIES", "SIZE", "LAST USED", "MADE FOR"], rows)
    click.echo(console.printable(f"{opened} has {_amount(entries, size_bytes)}"))


@cache.command()
@_place
@click.option("--max-size", metavar="SIZE", help="Keep so much, such as 100GiB, of the last used.")
@click.option(
    "--max-age", metavar="TIME", help="Remove what was not used for so long, such as 30d."
)
def prune(place: str | None, max_size: str | None, max_age: str | None) -> None:
    """Remove entries from CACHE. Jobs may use it meanwhile."""
    if max_size is None and max_age is None:
        raise click.UsageError("Pass --max-size or --max-age. --max-size 0 removes everything.")
    most_bytes = None if max_size is None else parse_size(max_size, "--max-size")
    removed = _open(place).prune(most_bytes, None if max_age is None else _parse_age(max_age))
    click.echo(f"removed {_amount(len(removed), sum(entry.size_bytes for entry in removed))}")


def _parse_age(text: str) -> float:
    if not (
        match := re.fullmatch(r"(\d{1,12}(?:\.\d+)?) *([smhdw]|(?<=^0))", text.strip(), re.ASCII)
    ):
        raise ValueError(f"--max-age must be a time such as 90s, 30m, 12h or 30d, not {text!r}")
    return float(match[1]) * _SECONDS[match[2]]


def _amount(entries: int, size_bytes: int) -> str:
    return f"{entries} {'entry' if entries == 1 else 'entries'}, with {format_size(size_bytes)}"
