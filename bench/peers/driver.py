"""What the four engines share: a process for the driver, a scratch folder, and the check."""

import contextlib
import dataclasses
import functools
import os
import tempfile

from bench import tables, workloads
from bench.ranks import on_ranks


@contextlib.contextmanager
def _job(_, folder, job, workload):
    os.environ |= dict.fromkeys(("HOME", "RAY_TMPDIR", "TMPDIR"), folder)
    tempfile.tempdir = folder
    with job(workload) as (run, summarise):
        yield run, summarise


@contextlib.contextmanager
def driven(job, workload):
    """`job(workload)` is a context that gives a function to time, and one to summarise its output.

    No engine promises an order within a partition, so none is held to one.
    """

    def verify(answers):
        [summaries] = answers
        inputs = workloads.summarise(_fingerprint(workload), [])
        workloads.verify(workload, [inputs, *summaries], keeps_order=False)

    with (
        tempfile.TemporaryDirectory(prefix="") as folder,  # Ray's socket paths must stay short
        on_ranks(_job, verify, folder, job, workload, ranks=1) as run,
    ):
        yield run


@functools.cache
def _fingerprint(workload):
    return workload.fingerprint(range(workload.maps))


def summaries(partitions):
    """Of an iterable of Arrow tables."""
    return [workloads.summarise(0, (tables.arrays(each) for each in partitions if len(each)))]


def rehearsal(workload):
    """A small shuffle of the same kind, for warming up where whole runs would take too long."""
    return dataclasses.replace(workload, rows=workload.rows // 64, maps=8)
