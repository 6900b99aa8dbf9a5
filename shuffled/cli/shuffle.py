"""`shuffled shuffle`."""

import contextlib
import math
import os
import secrets
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from shuffled.base.units import parse_size
from shuffled.cli import console
from shuffled.protocol.kinds.shuffle import MAX_PARTITIONS

if TYPE_CHECKING:
    from shuffled.file_job.backends import Backend

Command = Callable[..., None]

MAX_FILE_WORKERS = 1024

_FORMATS = ["parquet", "arrow", "npy", "jsonl", "text", "csv", "tsv", "webdataset"]


class _Console:
    """This shows the progress and the warnings of a file job on stderr."""

    def progress(self, phase: str) -> contextlib.AbstractContextManager[Callable[[int, int], None]]:
        return console.progress(phase, "task")

    def note(self, text: str) -> None:
        click.echo(console.printable(f"warning: {text}"), err=True)


class _NoPandas:
    """This import hook hides pandas from pyarrow, as importing it outlasts a small shuffle."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("this command does without pandas", name=name)


def _shares(_: click.Context, __: click.Parameter, text: str | None) -> dict[str, float]:
    shares: dict[str, float] = {}
    for pair in text.split(",") if text is not None else ():
        name, _equals, share = (part.strip() for part in pair.rpartition("="))
        if not name or "/" in name or name.startswith((".", "_")):
            raise click.BadParameter(
                f"{pair!r} is not a folder's name and a share, as in train=0.9,test=0.1."
            )
        if name.lower() in map(str.lower, shares):
            raise click.BadParameter(f"{name!r} comes twice.")
        try:
            shares[name] = float(share[:-1]) / 100 if share.endswith("%") else float(share)
        except ValueError:
            shares[name] = math.nan
        if not 0 < shares[name] <= 1:
            hint = f" For a percentage, write {name}={share}%." if 1 < shares[name] <= 100 else ""
            raise click.BadParameter(
                f"the share in {pair!r} must be above 0, and at most 1.{hint * ('%' not in share)}"
            )
    if shares and not math.isclose(total := sum(shares.values()), 1, abs_tol=1e-6):
        raise click.BadParameter(f"the shares must add up to 1, not {total:g}.")
    return shares


def _separator(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    text = "\t" if text in ("tab", "\\t") else text
    if text is not None and (len(text) != 1 or not text.isascii() or text in '"\r\n'):
        raise click.BadParameter("it must be one ASCII character but a quote, or the word tab.")
    return text


def _names(
    context: click.Context, option: click.Parameter, names: tuple[str, ...]
) -> tuple[str, ...]:
    """click takes whatever follows a flag for its value, even the next flag."""
    flags = {flag for each in context.command.params for flag in each.opts if flag[0] == "-"}
    for name in names:
        if name.partition("=")[0] in flags:
            raise click.UsageError(
                f"{option.opts[0]} needs a column's name, and {name} is a flag. To compare whole "
                f"lines, pass --format text {option.opts[0]} line."
            )
    return names


def _columns(flag: str, help: str, metavar: str = "COLUMN") -> Callable[[Command], Command]:
    help = f"{help} Repeat it for more."
    return click.option(
        flag, metavar=metavar, multiple=True, callback=_names, is_eager=True, help=help
    )


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--out", metavar="FOLDER", required=True, help="A new or empty folder, or its URL.")
@click.option(
    "--partitions",
    metavar="N",
    type=click.IntRange(1, MAX_PARTITIONS),
    help="The number of files to write. By default it follows the input's size.",
)
@click.option(
    "--seed",
    metavar="N",
    type=click.IntRange(0, 2**64 - 1),
    help="Makes the order repeatable. By default a new one, which is printed.",
)
@_columns("--by", "Put rows with equal values in this column into the same file.")
@_columns("--sort", "Sort all rows by this column.", "COLUMN[:desc]")
@_columns("--unique", "Keep only the first of the rows with equal values in this column.")
@click.option(
    "--split",
    metavar="NAME=SHARE,...",
    callback=_shares,
    help="Write a subfolder for each name, as in train=0.98,test=0.02 or train=98%,test=2%.",
)
@_columns("--split-by", "With --split, keep equal values in this column on one side.")
@click.option(
    "--format",
    "format_name",
    type=click.Choice(_FORMATS),
    help="What the files are, if their names do not say.",
)
@click.option("--no-header", is_flag=True, help="CSV files have none. Columns are 1, 2 and so on.")
@click.option(
    "--separator",
    metavar="CHAR",
    callback=_separator,
    help="Between the cells of CSV files. By default their first lines show it.",
)
@click.option(
    "--workers",
    metavar="N",
    type=click.IntRange(1, MAX_FILE_WORKERS),
    help="By default one for each core that this process may use.",
)
@click.option(
    "--memory",
    metavar="SIZE",
    help="Data past this spills to disk. By default 2GiB, or what suits the machine.",
)
@click.option("--dir", metavar="FOLDER", help="For spill files. By default the temporary folder.")
@click.option("--dask", metavar="ADDRESS", help="Run the tasks on this Dask scheduler's workers.")
@click.option(
    "--registry",
    metavar="HOST:PORT",
    help="With --dask, the cluster that holds the data. Else SHUFFLED_REGISTRY is used.",
)
def shuffle(
    inputs: tuple[str, ...],
    out: str,
    partitions: int | None,
    seed: int | None,
    by: tuple[str, ...],
    sort: tuple[str, ...],
    unique: tuple[str, ...],
    split: dict[str, float],
    split_by: tuple[str, ...],
    format_name: str | None,
    no_header: bool,
    separator: str | None,
    **where: Any,
) -> None:
    """Shuffle files, also ones larger than memory, into files of the same format.

    INPUT is a file, a folder or a glob, or the URL of one: Parquet, Arrow IPC, .npy, JSON Lines,
    text, CSV, TSV or WebDataset. The order is random unless --by or --sort is given.
    """
    # Nodes do not need these, and their start-up time counts.
    from shuffled.file_job.plan import JobOptions, SortColumn
    from shuffled.file_job.run import run
    from shuffled.sources.inputs import find

    if by and seed is not None:
        raise click.UsageError("--by groups rows and --seed orders them at random: choose one.")
    if sort and (by or seed is not None):
        raise click.UsageError("--sort decides the order, so it goes with neither --by nor --seed.")
    if split_by and not split:
        raise click.UsageError("--split-by goes with --split, which names the sides.")
    if not (by or sort) and seed is None:
        seed = secrets.randbelow(10**9)
    backend, began = _backend(**where), time.perf_counter()
    settings = {"has_header": False} if no_header else dict[str, Any]()
    settings |= {"separator": separator} if separator else {}
    found = find(
        inputs,
        format_name=format_name,
        settings=settings,
        threads=backend.workers,
        as_in_0_1_0=None if sort or unique or split else by,
    )
    for note in found.notes:
        _Console().note(note)
    request = JobOptions(
        seed, by, [*map(SortColumn.parse, sort)], unique, split, split_by, partitions
    )
    summary = run(found, request, out, backend, _Console())

    how = f"with --seed {seed}" if seed is not None else f"by {', '.join(by or sort)}"
    sides = "".join(f", {rows:,} in {name}" for name, rows in summary.rows.items() if name)
    dropped = f", without {_counted(summary.duplicates, 'duplicate')}" if unique else ""
    click.echo(
        console.printable(
            f"{'sorted' if sort else 'shuffled'} {sum(summary.rows.values()):,} rows "
            f"of {_counted(len(found.files), 'file')} {how} "
            f"into {_counted(summary.files, 'file')} in {out}{sides}{dropped} "
            f"({time.perf_counter() - began:.1f} s)"
        )
    )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _backend(
    workers: int | None, memory: str | None, dir: str | None, dask: str | None, registry: str | None
) -> "Backend":
    from shuffled.file_job.backends import DaskCluster, ThisMachine

    if dask is None:
        if registry is not None:
            raise click.UsageError("--registry goes with --dask, and without it none is needed.")
        memory_bytes = None if memory is None else parse_size(memory, "--memory")
        sys.meta_path.insert(0, _NoPandas())
        return ThisMachine.fitting(workers, memory_bytes, dir)
    if memory is not None or dir is not None:
        raise click.UsageError("With --dask, --memory and --dir are flags of `shuffled serve`.")
    if workers is not None:
        raise click.UsageError("With --dask, the workers are Dask's: leave out --workers.")
    if not (registry or os.environ.get("SHUFFLED_REGISTRY")):
        raise click.UsageError("--dask needs --registry, the cluster that holds the data.")
    return DaskCluster(dask, registry)
