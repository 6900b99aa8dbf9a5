"""What commands show: progress, tables and errors."""

import contextlib
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence

import click

from shuffled.base.errors import ShuffledError
from shuffled.base.units import format_size

# A user can cause these errors, and so gets one line for each.
EXPECTED = (ShuffledError, OSError, ValueError, TypeError, IndexError, ImportError, MemoryError)

_LINE_EVERY_S = 5.0


def printable(text: str) -> str:
    """Return a user's text as one line that cannot steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    elif isinstance(error, MemoryError):
        text = f"out of memory. {error}"
    else:
        text = str(error)
    return printable(" ".join(text.strip().splitlines()))


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    click.echo("\n".join(table_lines(header, rows)))


def table_lines(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    lines = [header, *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def fit(sections: Sequence[Sequence[str]], columns: int, rows: int) -> list[str]:
    """Return the lines of one screen. The longest sections are cut short, so each has a share."""
    # On a full line, clearing the rest would take its last character.
    wrap = textwrap.TextWrapper(max(columns - 1, 16), subsequent_indent="      ").wrap
    wrapped = [[part for line in section for part in wrap(line)] for section in sections]
    most = rows
    while most > 2 and sum(min(len(lines), most) + 1 for lines in wrapped) > rows:
        most -= 1
    screen: list[str] = []
    for lines in wrapped:
        cut = [*lines[: most - 1], f"({len(lines) - most + 1} more lines)"]
        screen += [*(lines if len(lines) <= most else cut), ""]
    return screen[: min(len(screen), rows) - 1]


@contextlib.contextmanager
def progress(label: str, unit: str) -> Iterator[Callable[[int, int], None]]:
    """Give a callback for (done, total). It draws a bar on a terminal, and else writes lines."""
    if sys.stderr.isatty():
        from tqdm import tqdm

        with tqdm(desc=label, unit=unit, unit_scale=unit == "B", unit_divisor=1024) as bar:

            def draw(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            yield draw
        return
    written_at = time.monotonic()

    def write(done: int, total: int) -> None:
        nonlocal written_at
        if done == total or time.monotonic() - written_at >= _LINE_EVERY_S:
            written_at = time.monotonic()
            if unit == "B":
                click.echo(f"{label}: {format_size(done)} of {format_size(total)}", err=True)
            else:
                click.echo(f"{label}: {done} of {total} {unit}s", err=True)

    yield write
