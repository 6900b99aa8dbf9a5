"""Ray Data on one node, with its input and output in the object store."""

import contextlib
import functools
import logging

from bench import tables
from bench.peers import driver
from bench.ranks import WORKERS

# Ray starts more workers in each of its first keyed shuffles, which takes seconds.
REHEARSALS = 4


def started(cpus=WORKERS):
    import ray

    quiet = {"include_dashboard": False, "log_to_driver": False, "logging_level": "ERROR"}
    return ray.init(address="local", num_cpus=cpus, object_store_memory=8 << 30, **quiet)


@contextlib.contextmanager
def _job(workload, through_files=False):
    import ray

    def loaded(workload):
        make = ray.remote(tables.table)
        blocks = [make.remote(workload, map_id) for map_id in range(workload.maps)]
        return ray.data.from_arrow_refs(blocks).materialize()

    def run(data):
        if workload.keyed:
            return data.repartition(data.num_blocks(), keys=["key"]).materialize()
        return data.random_shuffle().materialize()

    def summarise(output):
        return driver.summaries(map(ray.get, output.to_arrow_refs()))

    with started():
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        context.use_disk_based_hash_shuffle = through_files
        context.shuffle_compression = "none"
        context.shuffle_input_batch_bytes = 128 << 20  # the default would leave one map task
        if workload.keyed or through_files:
            for _ in range(REHEARSALS):
                run(loaded(driver.rehearsal(workload)))
        yield functools.partial(run, loaded(workload)), summarise


def shuffle(workload):
    return driver.driven(_job, workload)


def shuffle_through_files(workload):
    """Maps write files, which are never synced, and reducers fetch them by Arrow Flight."""
    return driver.driven(functools.partial(_job, through_files=True), workload)
