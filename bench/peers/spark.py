"""Spark in one JVM. No row passes through Python on the clock."""

import contextlib
import functools
import pickle
import tempfile

import numpy as np
import pyarrow as pa

from bench import tables, workloads
from bench.peers import driver
from bench.ranks import WORKERS

# Spark's resident peak is then about that of our nodes and workers together.
STREAMING_HEAP = "2g"
WATCHED_KEYS = 1024


def _started(workload, heap):
    from pyspark.sql import SparkSession

    folder = tempfile.gettempdir()
    settings = {
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": f"-XX:+UseParallelGC -Djava.io.tmpdir={folder}",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.memory": heap,
        "spark.local.dir": folder,
        "spark.log.level": "ERROR",
        "spark.network.timeout": "1h",  # it is frozen between its turns
        "spark.shuffle.compress": "false",
        "spark.shuffle.file.buffer": "128k" if workload.is_streamed else "1m",  # per partition
        "spark.sql.ansi.enabled": "false",  # integers wrap, as NumPy's do
        "spark.sql.execution.sortBeforeRepartition": "false",
        "spark.sql.inMemoryColumnarStorage.compressed": "false",
        "spark.sql.shuffle.partitions": workload.maps,
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    return SparkSession.builder.master(f"local[{WORKERS}]").config(map=settings).getOrCreate()


def _remove_shuffle_files(spark):
    spark.sparkContext._jvm.System.gc()


def _load(workload, batches):
    for batch in batches:
        for map_id in batch["id"].to_pylist():
            yield from tables.table(workload, map_id).to_batches(10_000)


def _summarise(batches):
    [summary] = driver.summaries([pa.Table.from_batches(list(batches))])
    summary["homes"] = np.flatnonzero(summary["homes"])
    yield pa.record_batch({"summary": [pickle.dumps(summary)]})


def _with_homes(summaries, keys):
    """`keys` has each key once for every partition that it was in."""
    homes = np.bincount(keys, minlength=workloads.KEYS)
    return [{**summary, "homes": 0 if n else homes} for n, summary in enumerate(summaries)]


@contextlib.contextmanager
def _job(workload):
    """Spark reads all of its output and drops it, which takes half as long as keeping it.

    So what is checked is one more execution of the same plan.
    """
    from pyspark import StorageLevel
    from pyspark.sql.pandas.types import from_arrow_schema

    def plan():
        return data.repartition(workload.maps, "key")

    @functools.cache
    def check_once():
        rows = plan().mapInArrow(_summarise, "summary binary").collect()
        summaries = [pickle.loads(row.summary) for row in rows]
        return _with_homes(summaries, np.concatenate([each["homes"] for each in summaries]))

    def finish(_):
        summaries = check_once()
        _remove_shuffle_files(spark)
        return summaries

    with _started(workload, "8g") as spark:
        schema = from_arrow_schema(tables.table(workload, 0).schema)
        map_ids = spark.range(0, workload.maps, 1, workload.maps)
        data = map_ids.mapInArrow(functools.partial(_load, workload), schema)
        data.persist(StorageLevel.MEMORY_ONLY).count()
        yield lambda: plan().write.format("noop").mode("overwrite").save(), finish


@contextlib.contextmanager
def _streaming_job(workload):
    """`Streamed.batch` and `fingerprint` in SQL. Only a sample of keys is held to one partition."""

    def run(workload):
        data = spark.range(0, workload.rows, 1, workload.maps)
        data = data.selectExpr("id", f"id * {workload.MIXER} as a").selectExpr(
            f"shiftright((shiftright(a, 32) + {1 << 31}) * {workloads.KEYS}, 32) as key",
            "id",
            "a",
            f"a * {workload.MIXER} as b",
        )
        output = data.repartition(workload.maps, "key").selectExpr(
            "spark_partition_id() as partition",
            f"least(key, {WATCHED_KEYS}) as watched",
            "(key + id + a + b) * (2 * id + 1) as term",
        )
        return output.groupBy("partition", "watched").agg({"*": "count", "term": "sum"}).collect()

    def finish(groups):
        _remove_shuffle_files(spark)
        summary = {
            "rows": sum(group["count(1)"] for group in groups),
            "partitions": len({group.partition for group in groups}),
            "rising": 0,
            "difference": sum(group["sum(term)"] for group in groups),
        }
        return _with_homes([summary], [g.watched for g in groups if g.watched < WATCHED_KEYS])

    with _started(workload, STREAMING_HEAP) as spark:
        finish(run(driver.rehearsal(workload)))
        yield lambda: run(workload), finish


def shuffle(workload):
    return driver.driven(_streaming_job if workload.is_streamed else _job, workload)
