"""A Spark job feeds a trainer through a queue, while both run.

    pip install 'shuffled[spark]'
    shuffled serve &
    export SHUFFLED_REGISTRY=127.0.0.1:7733 SHUFFLED_NAMESPACE=run-1
    python examples/spark_feeds_trainer.py train &
    python examples/spark_feeds_trainer.py feed

The trainer begins with the first rows, and Spark waits whenever the trainer is behind. If either
side raises, the other gets an `AbortedError` that quotes the exception. A new run needs a new
namespace.
"""

import itertools
import sys
from concurrent import futures

import numpy as np

import shuffled

USERS = 10_000
TRUE_WEIGHTS = [2.0, -3.0]
CAPACITY, ROWS_PER_PUT, BATCH_SIZE = 2048, 256, 100


def features(spark):
    """Return a row for each user, whose label is a linear function of two of their averages."""
    from pyspark.sql import functions as f

    events = spark.range(4 * USERS).select(
        (f.col("id") % USERS).alias("user"), f.randn(1).alias("a"), f.randn(2).alias("b")
    )
    users = events.groupBy("user").agg(f.avg("a").alias("a"), f.avg("b").alias("b"))
    label = TRUE_WEIGHTS[0] * users.a + TRUE_WEIGHTS[1] * users.b
    return users.select("user", f.array("a", "b").alias("x"), label.alias("y"))


def feed(df, client):
    queue = client.queue("examples", capacity=CAPACITY)

    def put_rows(rows):
        # A key comes from the row and not from its position, which a repeated task may change.
        while chunk := list(itertools.islice(rows, ROWS_PER_PUT)):
            queue.put_many([(row.x, row.y) for row in chunk], keys=[row.user for row in chunk])

    # Only the driver aborts the queue, since Spark repeats a task that has failed.
    with futures.ThreadPoolExecutor(1) as pool, queue:
        job = pool.submit(df.foreachPartition, put_rows)
        try:
            # `len` raises if the trainer has failed, also while no task has rows to put.
            while futures.wait([job], timeout=1).not_done:
                print(f"{len(queue)} rows are waiting for the trainer", flush=True)
        except BaseException:
            df.sparkSession.sparkContext.cancelAllJobs()
            raise
        job.result()
        queue.finish()


def train(client):
    weights, rows = np.zeros(len(TRUE_WEIGHTS)), 0
    with client.queue("examples", capacity=CAPACITY) as queue:
        print("the trainer is ready", flush=True)
        for items in (batches := queue.loader(BATCH_SIZE)):
            x, y = (np.array(each) for each in zip(*(item.value for item in items), strict=True))
            weights -= x.T @ (x @ weights - y) / BATCH_SIZE
            rows += len(items)
        queue.commit(batches.state_dict())
    print(f"learnt {weights.round(2).tolist()} from {rows} rows, where the truth is {TRUE_WEIGHTS}")


def main(role):
    with shuffled.connect() as client:
        if role == "train":
            train(client)
        else:
            from pyspark.sql import SparkSession

            with SparkSession.builder.appName("features").getOrCreate() as spark:
                feed(features(spark), client)


if __name__ == "__main__":
    main(sys.argv[1])
