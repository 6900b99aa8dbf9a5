"""Joins two Dask DataFrames through `shuffled`, and leaves the result as a dataset.

    pip install 'shuffled[dask]'
    python examples/dask_join.py

It needs no daemons: a node runs beside each Dask worker.
"""

import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd

import shuffled

USERS, DAYS, CLICKS_A_DAY = 1000, 8, 25_000


def clicks_of(day):
    rng = np.random.default_rng(day)
    return pd.DataFrame({"user": rng.integers(USERS, size=CLICKS_A_DAY), "day": day})


def join(client):
    clicks = dd.from_map(clicks_of, range(DAYS), meta=clicks_of(0))
    countries = pd.Categorical.from_codes(np.arange(USERS) % 3, ["Chile", "Ghana", "Nepal"])
    users = dd.from_dict({"user": range(USERS), "country": countries}, npartitions=2)
    sides = [
        shuffled.dask.shuffle(side, "user", client=client, npartitions=4)
        for side in (clicks, users)
    ]
    return dd.map_partitions(pd.merge, *sides, on="user", align_dataframes=False)


def main():
    with (
        distributed.Client(n_workers=2, threads_per_worker=1, dashboard_address=None),
        shuffled.LocalCluster(nodes=0) as registry,
        registry.connect() as client,
        shuffled.dask.start_nodes(registry.address, token=registry.token, memory="512MiB"),
    ):
        dataset = shuffled.dask.to_dataset(join(client), client, "clicks")
        counts = shuffled.dask.from_dataset(dataset)["country"].compute().value_counts()
        assert counts.sum() == DAYS * CLICKS_A_DAY
        print(f"all {len(dataset):,} clicks found their user: {counts.to_dict()}")


if __name__ == "__main__":
    main()
