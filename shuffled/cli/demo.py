"""`shuffled demo`."""

import time
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from shuffled.base.errors import CorruptionError, DataLostError
from shuffled.base.units import format_size
from shuffled.base.wording import list_ids
from shuffled.cli import console
from shuffled.client.blocking import Shuffle
from shuffled.cluster.local import LocalCluster

_NODES, _MAPS, _PARTITIONS = 3, 12, 8
_ROWS_PER_MAP, _USERS = 250_000, 100_003


def _columns(ids: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
    """A row is a function of its id, so it can be checked wherever it turns up."""
    return {"id": ids, "user": ids * 7919 % _USERS, "amount": np.sqrt(ids)}


def _write(shuffle: Shuffle, map_id: int) -> None:
    shuffle.write(map_id, _columns(np.arange(_ROWS_PER_MAP) + map_id * _ROWS_PER_MAP))


def _verify(shuffle: Shuffle) -> None:
    seen, home = np.zeros(_MAPS * _ROWS_PER_MAP, np.int64), np.full(_USERS, -1)
    with console.progress("read", "partition") as progress:
        for partition, batch in shuffle.read_many(range(_PARTITIONS)):
            if not all(np.array_equal(batch[k], v) for k, v in _columns(batch["id"]).items()):
                raise CorruptionError(f"partition {partition} has a damaged row")
            if (home[batch["user"]] != -1).any():
                raise CorruptionError(f"a user of partition {partition} is in another one too")
            home[batch["user"]] = partition
            seen += np.bincount(batch["id"], minlength=len(seen))
            progress(partition + 1, _PARTITIONS)
    if (seen != 1).any():
        raise CorruptionError(f"{np.count_nonzero(seen != 1)} rows were lost or doubled")
    click.echo(f"verified: each of {len(seen):,} rows came once, and each user in one partition")


@click.command()
def demo() -> None:
    """Run a verified shuffle on a local cluster, and repair it after a crash."""
    with LocalCluster(_NODES) as cluster, cluster.connect() as client:
        pids = ", ".join(str(node.pid) for node in cluster.nodes)
        click.echo(f"started a registry at {cluster.address} and {_NODES} nodes (pids {pids})")
        shuffle = client.shuffle("demo", maps=_MAPS, partitions=_PARTITIONS, by="user")
        began = time.perf_counter()
        with console.progress("write", "map") as progress:
            for map_id in range(_MAPS):
                _write(shuffle, map_id)
                progress(map_id + 1, _MAPS)
        _verify(shuffle)
        size = format_size(sum(partition.bytes for partition in shuffle.sizes()))
        click.echo(f"made, shuffled and checked {size} in {time.perf_counter() - began:.2f} s")

        click.echo(f"killing {cluster.nodes[0].name} and restarting it on the same port")
        cluster.nodes[0].restart()
        try:
            shuffle.read_all(0)
        except DataLostError as error:
            click.echo(f"the reader is told to write {list_ids('map', error.missing)} again")
            for map_id in error.missing:
                _write(shuffle, map_id)
        _verify(shuffle)
