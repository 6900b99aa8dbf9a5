from tests.support import fill_dataset


def test_handles_and_loaders_show_their_state(cluster, client, namespace):
    shuffle = client.shuffle("s", maps=4, partitions=3, by="key")
    assert repr(shuffle) == "<shuffle 's': 4 maps, 3 partitions, by ['key']>"
    dataset = fill_dataset(client, fingerprint="v1")
    loader = dataset.loader(100, seed=7, rank=1, world_size=2)
    assert repr(dataset) == "<dataset 'd': 4 shards, 4000 rows, fingerprint 'v1'>"
    next(epoch := loader.epoch(3))
    assert repr(epoch) == "<epoch 3: 19 of 20 steps left>"
    assert repr(loader) == (
        "<loader of dataset 'd': epoch 3, row 200 of 4000, batches of 100, seed 7, rank 1 of 2>"
    )
    (other := cluster.connect(namespace=namespace)).close()
    assert repr(other) == f"<closed client of {cluster.address}, namespace {namespace!r}>"
