def keys_of(items):
    return [item.key for item in items]


def put_keys(queue, keys, **options):
    """Put an item for each key, whose value can be told from the key."""
    return queue.put_many([value_of(key) for key in keys], keys=list(keys), **options)


def value_of(key):
    return f"value of {key!r}".encode()


def ranks_of(queue, batch_size, world_size, state=None):
    loaders = [queue.loader(batch_size, rank=r, world_size=world_size) for r in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    return loaders


def step_of(loaders):
    """Take a step on all ranks, check the values, and return the keys in the order of the ranks."""
    items = [item for loader in loaders for item in next(loader)]
    assert [item.value for item in items] == [value_of(item.key) for item in items]
    assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
    return keys_of(items)
