"""`shuffled shuffle`."""

import contextlib
import csv
import math
import os
import secrets
import sys
import time
from collections.abc import Callable
from typing import Any

import click

from shuffled.base.units import parse_size
from shuffled.cli import console
from shuffled.file_job import pipes
from shuffled.file_job.backend import Backend, ThisMachine
from shuffled.file_job.overlap import check_outside
from shuffled.file_job.plan import JobOptions, SortColumn
from shuffled.file_job.run import run
from shuffled.file_job.writing import PIPE
from shuffled.protocol.kinds.shuffle import MAX_PARTITIONS
from shuffled.sources.options import FormatOptions
from shuffled.sources.storage import shown

Command = Callable[..., None]

MAX_FILE_WORKERS = 1024

_FORMATS = ["parquet", "arrow", "npy", "jsonl", "text", "csv", "tsv", "webdataset"]


class _Console:
    """This shows the progress of a file job on stderr."""

    def progress(self, phase: str) -> contextlib.AbstractContextManager[Callable[[int, int], None]]:
        return console.progress(phase, "task")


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


def _types(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    if odd := [pair for pair in pairs if "=" not in pair]:
        raise click.BadParameter(f"{odd[0]!r} is not a column and its type, as in zip=text.")
    return {name: kind for name, _, kind in (pair.rpartition("=") for pair in pairs)}


def _list(_: click.Context, __: click.Parameter, lists: tuple[str, ...]) -> list[str]:
    """A name with a comma stands between double quotes, as in CSV."""
    names = [name.strip() for each in csv.reader(lists, skipinitialspace=True) for name in each]
    if (lists and not names) or len(set(names)) < len(names):
        raise click.BadParameter("it needs one name or more, and each only once.")
    return names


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
@click.option(
    "--out",
    metavar="FOLDER",
    required=True,
    help="A new or empty folder, its URL, or - for standard output.",
)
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
@click.option(
    "--to",
    type=click.Choice(["parquet", "arrow", "jsonl", "csv", "tsv"]),
    help="Convert the rows. An --out with such a suffix implies it.",
)
@click.option(
    "--columns", metavar="A,B", multiple=True, callback=_list, help="Keep only these columns."
)
@click.option("--compression", metavar="NAME", help="The codec of the output, or none.")
@click.option(
    "--header/--no-header",
    default=None,
    help="Whether the first record of CSV holds names. Without them, columns are 1, 2 and so on.",
)
@click.option(
    "--separator", metavar="CHAR", help="Between the cells of CSV. By default the data shows it."
)
@click.option(
    "--quotes/--no-quotes", default=None, help="Whether a cell of CSV may stand between quotes."
)
@click.option("--decimal", metavar="MARK", help="The decimal mark of CSV: a point or a comma.")
@click.option(
    "--skip-lines", metavar="N", type=click.IntRange(0), help="Lines above the header of CSV."
)
@click.option("--encoding", metavar="NAME", help="The encoding of text. By default UTF-8.")
@click.option(
    "--type",
    "types",
    metavar="COLUMN=TYPE",
    multiple=True,
    callback=_types,
    help="text, number, or a time format such as %d/%m/%Y. Repeat it for more.",
)
@click.option("--hive/--no-hive", default=True, help="Whether folders like year=2024 are columns.")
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
    to: str | None,
    columns: list[str],
    compression: str | None,
    **others: Any,
) -> None:
    """Shuffle, group, sort or convert files, also ones larger than memory.

    INPUT is a file, a folder or a glob, the URL of one, or - for standard input: Parquet, Arrow
    IPC, .npy, JSON Lines, text, CSV, TSV or WebDataset. The order is random unless --by or --sort
    is given.
    """
    if (by or sort) and seed is not None:
        flag = "--by groups" if by else "--sort sorts"
        raise click.UsageError(f"{flag} rows and --seed orders them at random: choose one.")
    if split_by and not split:
        raise click.UsageError("--split-by goes with --split, which names the sides.")
    if split and out == PIPE:
        raise click.UsageError("--split writes a folder for each side, so --out cannot be -.")
    if not (by or sort) and seed is None:
        seed = secrets.randbelow(10**9)
    options = FormatOptions.of({name: others.pop(name) for name in vars(FormatOptions())})
    backend, began = _backend(**others), time.perf_counter()
    orders = seed, by, [*map(SortColumn.parse, sort)], unique, split, split_by, partitions
    request = JobOptions(*orders, columns, to, compression)
    check_outside(out, inputs, [*split])
    with pipes.finding(inputs, format_name, options, backend.scratch) as found:
        if found.note:
            click.echo(console.printable(found.note), err=True)
        try:
            summary = run(found, request, out, backend, _Console())
        except pipes.ClosedPipeError:
            return  # The reader has all that it wants, as `head` does.

    how = f"with --seed {seed}" if seed is not None else f"by {', '.join(by or sort)}"
    how += f", sorted by {', '.join(sort)}," * bool(by and sort)
    place = (
        f"{_counted(summary.files, 'file')} in {shown(out)}" if out != PIPE else "standard output"
    )
    sides = "".join(f", {rows:,} in {name}" for name, rows in summary.rows.items() if name)
    dropped = f", without {_counted(summary.duplicates, 'duplicate')}" if unique else ""
    click.echo(
        console.printable(
            f"{'sorted' if sort and not by else 'shuffled'} "
            f"{_counted(sum(summary.rows.values()), 'row')} "
            f"of {_counted(len(found.files), 'file')} "
            f"{how} into {place}{sides}{dropped} ({time.perf_counter() - began:.1f} s)"
        ),
        err=out == PIPE,
    )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _backend(
    workers: int | None, memory: str | None, dir: str | None, dask: str | None, registry: str | None
) -> Backend:
    if dask is None:
        if registry is not None:
            raise click.UsageError("--registry goes with --dask, and without it none is needed.")
        memory_bytes = None if memory is None else parse_size(memory, "--memory")
        sys.meta_path.insert(0, _NoPandas())
        # On NumPy's heap, Arrow reuses the pages that NumPy has freed, and faults in fewer.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        return ThisMachine.fitting(workers, memory_bytes, dir)
    if memory is not None or dir is not None:
        raise click.UsageError("With --dask, --memory and --dir are flags of `shuffled serve`.")
    if workers is not None:
        raise click.UsageError("With --dask, the workers are Dask's: leave out --workers.")
    if not (registry or os.environ.get("SHUFFLED_REGISTRY")):
        raise click.UsageError("--dask needs --registry, the cluster that holds the data.")
    from shuffled.file_job.on_dask import DaskCluster  # Only this needs the client.

    return DaskCluster(dask, registry)
