"""Steps, checkpoints, commits and discards."""

import json

import pytest

import shuffled
from tests.queue.support import keys_of, put_keys, ranks_of, step_of
from tests.support import eventually, status


def test_a_resume_on_any_number_of_ranks_repeats_the_order(client):
    queue = client.queue("q")
    put_keys(queue, range(30), version=1)
    loaders = ranks_of(queue, 2, 3)
    assert step_of(loaders) == list(range(6))
    state = json.loads(json.dumps(loaders[0].state_dict()))
    assert step_of(loaders) + step_of(loaders) == list(range(6, 18))
    assert len(queue) == 12
    assert queue.discard(before=2) == 12
    put_keys(queue, range(100, 120), version=2)
    for batch_size, world_size in [(5, 1), (1, 4), (5, 2)]:
        loaders = ranks_of(queue, batch_size, world_size, state)
        keys = [key for _ in range(20 // batch_size // world_size) for key in step_of(loaders)]
        assert keys == [*range(6, 18), *range(100, 108)]


def test_a_rank_that_lags_gets_its_part_of_a_step_despite_a_discard(client):
    queue = client.queue("q")
    put_keys(queue, range(8), version=1)
    first, second = ranks_of(queue, 2, 2)
    assert keys_of(next(first)) == [0, 1]
    assert queue.discard(before=2) == 4
    put_keys(queue, "abcd")
    assert keys_of(next(first)) == ["a", "b"]
    assert keys_of(next(second) + next(second)) == [2, 3, "c", "d"]


def test_what_was_prefetched_is_not_handed_out(client):
    queue = client.queue("q")
    for key in range(60):
        put_keys(queue, [key], version=key % 3)
    loaders = ranks_of(queue, 2, 2)
    assert step_of(loaders) + step_of(loaders) == list(range(8))
    assert len(queue) == 52
    assert queue.discard(before=1, after=1) == 35
    assert queue.missing(range(12)) == [8, 9, 11]
    assert queue.put(b"value of 9", key=9)
    queue.finish()
    assert [key for _ in range(5) for key in step_of(loaders)] == [*range(10, 60, 3), 9]


def test_the_last_step_is_short_and_repeats_nothing(client):
    queue = client.queue("q")
    put_keys(queue, range(8))
    queue.finish()
    steps = [[keys_of(items) for items in loader] for loader in ranks_of(queue, 2, 3)]
    assert steps == [[[0, 1], [6]], [[2, 3], [7]], [[4, 5], []]]
    assert queue.put(b"", key=3) is False
    with pytest.raises(shuffled.ConflictError, match="is finished"):
        queue.put(b"")


def test_a_commit_frees_what_is_before_it(client):
    queue = client.queue("q")
    for start in (0, 4):
        put_keys(queue, range(start, start + 4))
    batches = queue.loader(3)
    early = batches.state_dict()
    next(batches), next(batches)
    other = client.queue("q").loader(3)
    queue.commit(batches.state_dict())
    queue.commit(early)
    eventually(lambda: sum(node.usage.copies for node in status(client)) == 1)
    with pytest.raises(shuffled.ReleasedError, match="freed by a commit"):
        batches.load_state_dict(early)
    with pytest.raises(shuffled.ReleasedError, match="freed by a commit"):
        next(other)
    assert keys_of(next(client.queue("q").loader(2))) == [6, 7]


def test_a_state_fits_only_its_own_queue(client):
    state = (queue := client.queue("q")).loader(1).state_dict()
    with pytest.raises(ValueError, match="has format 2"):
        queue.commit(state | {"format": 2})
    with pytest.raises(shuffled.ConflictError, match="older journal"):
        queue.commit(state | {"position": 1})
    queue.release()
    with pytest.raises(shuffled.ReleasedError, match="was released"):
        len(queue)
    with pytest.raises(ValueError, match="another queue"):
        client.queue("q").loader(1).load_state_dict(state)


def test_ranks_with_different_batch_sizes_are_refused(client):
    queue = client.queue("q")
    put_keys(queue, range(20))
    first, second = queue.loader(2, rank=0, world_size=2), queue.loader(3, rank=1, world_size=2)
    next(first), next(second)
    with pytest.raises(shuffled.ConflictError, match="the same batch_size"):
        next(first)
