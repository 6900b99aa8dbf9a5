"""Spark prepares features, torchrun trains on them, and the driver collects the model.

    pip install 'shuffled[spark,torch]'
    python examples/spark_to_torch.py

The trainers start first, and wait for the dataset by its name. The driver needs nothing but the
registry's port: with SHUFFLED_REGISTRY and SHUFFLED_TOKEN set it uses that cluster, and on other
machines the trainers are `torchrun ... examples/spark_to_torch.py train`.
"""

import contextlib
import os
import subprocess
import sys

import shuffled

ROWS, EPOCHS = 20_000, 3
TRUE_WEIGHTS = [2.0, -3.0]


def prepare(client):
    """In the Spark driver. Each user's label is a linear function of two of their averages."""
    from pyspark.sql import SparkSession
    from pyspark.sql import functions as f

    with SparkSession.builder.appName("features").getOrCreate() as spark:
        events = spark.range(4 * ROWS).select(
            (f.col("id") % ROWS).alias("user"), f.randn(1).alias("a"), f.randn(2).alias("b")
        )
        users = events.groupBy("user").agg(f.avg("a").alias("a"), f.avg("b").alias("b"))
        label = TRUE_WEIGHTS[0] * users.a + TRUE_WEIGHTS[1] * users.b
        features = users.select(f.array("a", "b").alias("x"), label.alias("y"))
        return shuffled.spark.to_dataset(features.repartition(4), client, "features")


def train():
    """In each rank."""
    import torch
    import torch.distributed as dist

    def to_tensors(table):
        x = table["x"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
        return torch.tensor(x).float(), torch.tensor(table["y"].to_numpy()).float()

    dist.init_process_group("gloo")
    with shuffled.torch.init() as client:
        place = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
        loader = client.dataset("features").loader(256, seed=7, transform=to_tensors, **place)
        model = torch.nn.Linear(len(TRUE_WEIGHTS), 1)
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
        for epoch in range(EPOCHS):
            for x, y in loader.epoch(epoch):
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(parallel(x).squeeze(1), y).backward()
                optimizer.step()
        if dist.get_rank() == 0:  # as arrays, so that the driver needs no torch
            client.put("model", {name: p.numpy() for name, p in model.state_dict().items()})
    dist.destroy_process_group()


def main():
    with contextlib.ExitStack() as stack:
        if "SHUFFLED_REGISTRY" not in os.environ:
            cluster = stack.enter_context(shuffled.LocalCluster())
            os.environ.update(SHUFFLED_REGISTRY=cluster.address, SHUFFLED_TOKEN=cluster.token)
        os.environ["SHUFFLED_NAMESPACE"] = f"spark-to-torch-{os.getpid()}"
        client = stack.enter_context(shuffled.connect())
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        trainers = stack.enter_context(subprocess.Popen([*torchrun, *meeting, __file__, "train"]))
        stack.callback(trainers.terminate)
        features = prepare(client)
        if trainers.wait(timeout=600):
            sys.exit("the trainers failed")
        features.release()
        weights = client.get("model")["weight"][0]
        client.delete("model")
        print(f"learnt {weights[0]:.2f} and {weights[1]:.2f}, where the truth is {TRUE_WEIGHTS}")


if __name__ == "__main__":
    train() if sys.argv[1:] == ["train"] else main()
