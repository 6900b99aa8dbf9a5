"""Ray Data prepares images, a model scores them without Ray, and Ray reads the scores.

    pip install 'shuffled[ray]'
    python examples/ray_predictions.py

It needs no daemons: a node runs on each machine of the Ray cluster.
"""

import numpy as np
import ray

import shuffled

ROWS = 2000


def draw(batch):
    """Noise, which is brighter for odd ids."""
    rng, label = np.random.default_rng(batch["id"][0]), batch["id"] % 2
    images = rng.random((len(label), 8, 8)) + label[:, None, None]
    return {"label": label, "image": images.astype(np.float32)}


def predict(client):
    """It needs only a client, so it could be another job on other machines."""
    images = client.dataset("images")
    predictions = client.dataset("predictions", shards=images.shards)
    for shard in range(images.shards):
        predictions.write(shard, (score(table) for table in images.read(shard) if len(table)))
    return predictions


def score(table):
    brightness = table["image"].combine_chunks().to_numpy_ndarray().mean(axis=(1, 2))
    return {"label": table["label"].to_numpy(), "guess": (brightness > 1).astype(np.int64)}


def main():
    ray.init()
    with (
        shuffled.LocalCluster(nodes=0) as registry,
        registry.connect() as client,
        shuffled.ray.start_nodes(registry.address, token=registry.token, memory="512MiB"),
    ):
        images = ray.data.range(ROWS, override_num_blocks=4).map_batches(draw, batch_size=500)
        shuffled.ray.to_dataset(images, client, "images")
        scored = shuffled.ray.from_dataset(predict(client))
        right = scored.filter(lambda row: row["guess"] == row["label"]).count()
        assert right == ROWS
        print(f"all {right:,} predictions are right")


if __name__ == "__main__":
    main()
