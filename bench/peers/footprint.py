"""What it costs to have at all: the time to a first result, and the size on disk."""

import contextlib
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

import shuffled

COLD_SHUFFLED = """
import numpy as np, shuffled
with shuffled.LocalCluster(2) as cluster, cluster.connect() as client:
    s = client.shuffle("cold", maps=2, partitions=2, by="key")
    for m in range(2):
        s.write(m, {"key": np.arange(512) + 512 * m})
    print(sum(len(batch["key"]) for _, batch in s.read_many(range(2))), flush=True)
"""

COLD_DASK = """
import dask.dataframe as dd, numpy as np, pandas as pd
from distributed import Client, LocalCluster
options = dict(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
with LocalCluster(**options, silence_logs=50) as cluster, Client(cluster):
    frame = dd.from_pandas(pd.DataFrame({"key": np.arange(1024)}), npartitions=2)
    print(len(frame.shuffle("key", shuffle_method="p2p").compute()), flush=True)
"""


@contextlib.contextmanager
def cold_start(program):
    """From the start of a Python process to the checked result of a shuffle of 1,024 rows."""

    def run():
        began = time.perf_counter()
        command = [sys.executable, "-W", "ignore", "-c", program]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout.readline() == "1024\n"
            return time.perf_counter() - began

    yield run


def _files(requirement, seen):
    if (key := (requirement.name, frozenset(requirement.extras))) in seen:
        return
    seen.add(key)
    distribution = metadata.distribution(requirement.name)
    yield from (Path(file.locate()) for file in distribution.files)
    if requirement.name == "shuffled":  # an editable install lists none of its modules
        yield from Path(shuffled.__file__).parent.rglob("*")
    extras = [{"extra": extra} for extra in ("", *requirement.extras)]
    for needed in map(Requirement, distribution.requires or ()):
        if needed.marker is None or any(map(needed.marker.evaluate, extras)):
            yield from _files(needed, seen)


@contextlib.contextmanager
def installed_size(*requirements):
    """Megabytes with all dependencies, but without bytecode, which depends on the installer."""

    def run():
        files = {
            file.resolve() for each in requirements for file in _files(Requirement(each), set())
        }
        return sum(f.stat().st_size for f in files if f.is_file() and f.suffix != ".pyc") / 1e6

    yield run
