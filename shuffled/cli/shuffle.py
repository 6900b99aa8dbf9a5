"""`shuffled shuffle`."""

import os
import secrets
import time
from pathlib import Path

import click

from shuffled import config
from shuffled.cli import console


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--out", metavar="FOLDER", required=True, help="A new or empty folder.")
@click.option(
    "--partitions",
    metavar="N",
    type=click.IntRange(1, config.MAX_PARTITIONS),
    help="The number of files to write. By default it follows the input's size.",
)
@click.option(
    "--by",
    metavar="COLUMN",
    multiple=True,
    help="Put rows with equal values into the same file. Repeat it for several columns.",
)
@click.option(
    "--seed",
    metavar="N",
    type=click.IntRange(0, 2**64 - 1),
    help="Makes the order repeatable. By default a new one, which is printed.",
)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["parquet", "arrow", "npy", "jsonl", "text"]),
    help="What the files are, if their names do not say.",
)
@click.option("--memory", metavar="SIZE", help="Data past this spills to disk. By default 2GiB.")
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
    by: tuple[str, ...],
    seed: int | None,
    format_name: str | None,
    memory: str | None,
    dir: str | None,
    dask: str | None,
    registry: str | None,
) -> None:
    """Shuffle files, also ones larger than memory, into files of the same format.

    INPUT is a file, a folder or a glob: Parquet, Arrow IPC, .npy, or JSON Lines or text, which may
    be gzipped. The order is random unless --by is given.
    """
    from shuffled.cli.files import job, venues  # not needed by nodes, whose start-up time counts

    if by and seed is not None:
        raise click.UsageError("--by groups rows and --seed orders them at random: choose one.")
    if not by and seed is None:
        seed = secrets.randbelow(10**9)
    venue: venues.Venue
    if dask is None:
        if registry is not None:
            raise click.UsageError("--registry goes with --dask, and without it none is needed.")
        size = config.DEFAULT_MEMORY_BYTES if memory is None else memory
        venue = venues.ThisMachine(config.parse_size(size, "--memory"), dir)
    else:
        if memory is not None or dir is not None:
            raise click.UsageError("With --dask, --memory and --dir are flags of `shuffled serve`.")
        if not (registry or os.environ.get("SHUFFLED_REGISTRY")):
            raise click.UsageError("--dask needs --registry, the cluster that holds the data.")
        venue = venues.DaskCluster(dask, registry)
    began = time.perf_counter()
    rows, read, files = job.run(
        inputs,
        Path(out),
        format_name=format_name,
        partitions=partitions,
        by=list(by),
        seed=seed,
        venue=venue,
    )
    how = f"by {', '.join(by)}" if by else f"with --seed {seed}"
    click.echo(
        console.printable(
            f"shuffled {rows:,} rows of {read} file{'s' * (read != 1)} {how} "
            f"into {files} file{'s' * (files != 1)} in {out} "
            f"({time.perf_counter() - began:.1f} s)"
        )
    )
