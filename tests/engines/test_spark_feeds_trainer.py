"""`examples/spark_feeds_trainer.py`, with its trainer in a process of its own."""

from tests.engines.support import QUICK_JVM, ROOT, count, need, need_java, note

need("spark", "pyspark")
need_java()

import itertools
import os
import random
import re
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from pyspark.sql import Row, SparkSession

from examples import spark_feeds_trainer as example
from tests.engines.torch.launch import on_daemons
from tests.support import eventually

LEARNT = f"learnt [2.0, -3.0] from {example.USERS} rows"


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    settings = {
        "spark.driver.extraJavaOptions": QUICK_JVM,
        "spark.local.dir": str(tmp_path_factory.mktemp("spark")),
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.adaptive.enabled": "false",
    }
    # Spark runs two tasks at once, and tries each of them three times.
    with SparkSession.builder.master("local[2,3]").config(map=settings).getOrCreate() as session:
        yield session


@pytest.fixture
def trainer(cluster, client, namespace, stack, monkeypatch):
    for name, value in on_daemons(cluster, namespace).items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, ROOT / "examples" / "spark_feeds_trainer.py", "train"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    stack.callback(stack.enter_context(process).kill)
    assert process.stdout.readline() == "the trainer is ready\n"
    return process


def last_words(trainer):
    """The wait is far shorter than the trainer's timeout, so only news from Spark can end it."""
    return trainer.communicate(timeout=30)[0]


def feed_through(function, spark, client):
    """Feed the example's rows, which pass through `function` in the task that puts them."""
    rows = example.features(spark).rdd.mapPartitionsWithIndex(function)
    df = SimpleNamespace(foreachPartition=rows.foreachPartition, sparkSession=spark)
    example.feed(df, client)


def test_a_task_that_is_repeated_in_another_order_adds_no_row_twice(
    spark, client, trainer, tmp_path
):
    def dies_twice(partition, rows):
        rows, attempt = list(rows), note(tmp_path, partition)
        random.Random(attempt).shuffle(rows)
        yield from rows[:1000]
        if (partition, attempt) == (0, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        if (partition, attempt) == (0, 2):
            raise OSError("the disk hiccups")
        yield from rows[1000:]

    feed_through(dies_twice, spark, client)
    assert LEARNT in last_words(trainer)
    assert (count(tmp_path, 0), count(tmp_path, 1)) == (3, 1)


def test_the_trainer_says_why_spark_failed(spark, client, trainer):
    def fails(_, rows):
        yield from itertools.islice(rows, 1000)
        raise ValueError("the price of " + "user 7 is negative")  # A traceback quotes this line.

    with pytest.raises(Exception, match="the price of user 7 is negative"):
        feed_through(fails, spark, client)
    assert re.search("AbortedError.*the price of user 7 is negative", last_words(trainer), re.S)
    assert trainer.returncode == 1


@pytest.mark.parametrize("tasks", ["wait for room", "compute"])
def test_spark_says_why_the_trainer_failed(spark, client, trainer, tasks):
    def with_a_short_row(_, rows):
        yield Row(user=-1, x=[1.0], y=0.0)
        yield from itertools.islice(rows, 500)
        if tasks == "compute":
            time.sleep(1000)  # which is beyond the test's time limit
        yield from rows

    with pytest.raises(Exception, match="(?s)ValueError.*inhomogeneous shape") as caught:
        feed_through(with_a_short_row, spark, client)
    assert "AbortedError" in caught.exconly()
    assert "inhomogeneous shape" in last_words(trainer)
    eventually(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds())


def test_the_example_runs_as_it_is(spark, trainer):
    """This comes last, because the example stops the session."""
    example.main("feed")
    assert LEARNT in last_words(trainer)
