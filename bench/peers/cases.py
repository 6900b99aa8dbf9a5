"""The cases: who runs what, and the target that `shuffled` is held to."""

import contextlib
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from bench import contenders, hosts, tables
from bench.peers import daft, dask, files, flight, footprint, processes, ray, spark
from bench.training import ours as loader
from bench.training import peers as trainers
from bench.workloads import WORKLOADS, Streamed, Workload

OURS = "shuffled"
ENGINES = {"Daft": daft.shuffle, "Spark": spark.shuffle, "Ray": ray.shuffle, "Dask": dask.shuffle}
ALL_ENGINES = {**ENGINES, "Ray-files": ray.shuffle_through_files}

TEXT = tables.Text(rows=1 << 23, row_bytes=127, maps=32, keyed=True)
SPILL = Streamed(rows=1 << 28, row_bytes=32, maps=128, keyed=True)
SPILL_NODES_BYTES = 512 << 20
MANY = Workload(rows=1 << 27, row_bytes=32, maps=4096, keyed=True)


@dataclass(frozen=True)
class Target:
    """The least of the rivals' figures, divided by ours, is to be at least `ratio`."""

    what: str
    ratio: float
    unit: str = "s"
    rivals: tuple[str, ...] | None = None  # by default, all peers of the case
    limit: float | None = None  # stands in for rivals


@dataclass(frozen=True)
class Case:
    """A run gives a figure in the unit of the first target, or a dict of figures by unit."""

    targets: list[Target]
    contenders: dict[str, Callable]
    repeats: int = 3
    warms_up: bool = True


def _frozen(contender, *arguments):
    return lambda: processes.frozen_between_turns(contender(*arguments))


def _shuffles(workload, engines):
    peers = {name: _frozen(ALL_ENGINES[name], workload) for name in engines}
    return {OURS: partial(contenders.shuffle, workload), **peers}


def _spills(workload, nodes_bytes):
    def measured(contender, **options):
        return processes.with_resident_peaks(contender(workload, **options))

    return {
        OURS: partial(measured, contenders.shuffle, memory=nodes_bytes // hosts.NODES),
        **{name: _frozen(measured, ENGINES[name]) for name in ("Spark", "Dask")},
    }


@contextlib.contextmanager
def _many_blocks(workload):
    def measure():
        seconds, registry_mib = run(), processes.peak_resident_mib(cluster.registry_pid)
        return {"s": seconds, "s a block": seconds / workload.maps**2, "MiB": registry_mib}

    with hosts.cluster(memory="3GiB") as cluster, contenders.shuffle_on(cluster, workload) as run:
        yield measure


@contextlib.contextmanager
def _per_block(workload):
    with contenders.shuffle(workload) as run:
        run()
        yield lambda: statistics.median(run() for _ in range(3)) / workload.maps**2


def _file_cases(scale):
    commands = {
        OURS: files.ours,
        "DuckDB": files.duckdb,
        "Polars": files.polars,
        "shuf": files.shuf,
    }

    def case(what, ratio, kind, order, peers=("DuckDB",), is_large=False):
        targets = [Target(f"files: {what}", ratio)]
        if "DuckDB" in peers and not is_large:
            targets.append(Target(f"files: {what}, the output's size", 1 / 1.05, "MB", ("DuckDB",)))
        contenders = {
            name: partial(files.contender, commands[name], kind, order, scale, is_large)
            for name in (OURS, *peers)
        }
        return Case(targets, contenders, 1 if is_large else 3, warms_up=not is_large)

    both = "DuckDB", "Polars"
    return {
        "files-text": case("text at random", 1.1, "text", "random", both),
        "files-numbers": case("numbers at random", 2, "numbers", "random", both),
        "files-text-by": case("text by key", 0.95, "text", "keyed"),
        "files-numbers-by": case("numbers by key", 1.3, "numbers", "keyed"),
        "files-lines": case("JSON Lines at random", 1.5, "lines", "random", ["shuf"]),
        "files-convert-csv": case("CSV to Parquet", 1, "records", "converted"),
        "files-convert-objects": case("short JSON Lines to Parquet", 1, "objects", "converted"),
        "files-convert-lines": case("long JSON Lines to Parquet", 1, "lines", "converted"),
        "files-sort": case("numbers sorted", 1, "numbers", "sorted"),
        "files-large": case("8 GB at random in 1 GiB", 1.5, "text", "random", is_large=True),
    }


def cases(scale=1):
    keyed, tiny, epoch = (WORKLOADS[name].shrunk(scale) for name in ("keyed", "tiny", "epoch"))
    text, spill, many = (workload.shrunk(scale) for workload in (TEXT, SPILL, MANY))
    bulk_bytes = contenders.BULK_BYTES // scale
    blocks = f"{many.maps:,} x {many.maps:,} of {many.size_bytes // many.maps**2} B"
    return {
        "keyed": Case([Target("keyed", 4)], _shuffles(keyed, ALL_ENGINES)),
        "tiny": Case([Target("tiny", 15)], _shuffles(tiny, ENGINES)),
        "epoch": Case(
            [Target("epoch, by a seeded shuffle", 2)], _shuffles(epoch, ["Ray", "Ray-files"]), 5
        ),
        "loader": Case(
            [Target("epoch, by the loader", 1)],
            {
                OURS: partial(loader.epoch, loader.sample, epoch),
                "gloo": _frozen(trainers.gloo, True, epoch),
            },
            repeats=5,
        ),
        "text": Case([Target("keyed by a string, with text", 2.5)], _shuffles(text, ENGINES)),
        "spill": Case(
            [Target("keyed, 8 GiB through 512 MiB", 2.5)],
            _spills(spill, SPILL_NODES_BYTES // scale),
            repeats=1,
            warms_up=False,
        ),
        "near": Case(
            [Target("get of 1 GiB on the node's host", 2.5)],
            {
                OURS: partial(contenders.bulk, bulk_bytes, host=0),
                "Flight": partial(flight.bulk, bulk_bytes),
            },
            repeats=5,
        ),
        "bulk": Case(
            [
                Target("get of 1 GiB from another host", 1, rivals=("socket", "Flight")),
                Target("the same, beside a socket that reuses its array", 1, rivals=("reusing",)),
            ],
            {
                OURS: partial(contenders.bulk, bulk_bytes),
                "socket": partial(contenders.raw_socket, bulk_bytes),
                "reusing": partial(contenders.raw_socket, bulk_bytes, reuses=True),
                "Flight": partial(flight.bulk, bulk_bytes),
            },
            repeats=5,
        ),
        "tls": Case(
            [Target("get of 1 GiB from another host, with TLS", 1)],
            {
                OURS: partial(contenders.bulk, bulk_bytes, tls=True),
                "socket": partial(contenders.raw_socket, bulk_bytes, tls=True),
                "Flight": partial(flight.bulk, bulk_bytes, tls=True),
            },
            repeats=5,
        ),
        "near-get": Case(
            [Target("get of 1 KiB on the node's host", 2)],
            {OURS: partial(contenders.small_get, host=0), "Flight": flight.action},
        ),
        "get": Case(
            [Target("get of 1 KiB from another host", 1.2)],
            {OURS: contenders.small_get, "Flight": flight.action},
        ),
        "many": Case(
            [
                Target(f"{blocks}: time per fragment", 1, "s a block"),
                Target(f"{blocks}: the registry's peak", 1, "MiB", rivals=(), limit=100),
            ],
            {OURS: partial(_many_blocks, many), "tiny": partial(_per_block, tiny)},
            repeats=1,
            warms_up=False,
        ),
        "memory": Case(
            [Target("peak memory in epoch", 1, "MiB")],
            {
                OURS: partial(processes.peak_memory, partial(contenders.shuffle, epoch)),
                "Ray": partial(processes.peak_memory, partial(ray.shuffle, epoch)),
            },
            repeats=1,
            warms_up=False,
        ),
        **_file_cases(scale),
        "cold": Case(
            [Target("cold start", 3)],
            {
                OURS: partial(footprint.cold_start, footprint.COLD_SHUFFLED),
                "Dask": partial(footprint.cold_start, footprint.COLD_DASK),
            },
        ),
        "size": Case(
            [Target("installed size", 3, "MB")],
            {
                OURS: partial(footprint.installed_size, "shuffled"),
                "Dask": partial(footprint.installed_size, "dask[dataframe]", "distributed"),
            },
            repeats=1,
            warms_up=False,
        ),
    }
