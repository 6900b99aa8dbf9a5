"""Nothing hangs in silence: capacity, room, timeouts and aborts."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import shuffled
from shuffled.client.admin import Admin
from tests.queue.support import keys_of, put_keys
from tests.support import eventually, noise, status


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def waits(client):
    label = f"in namespace {Admin(client).options.namespace!r}"
    return sorted(each.what for each in Admin(client).overview().waits if label in each.what)


def test_producers_wait_for_steps_and_never_for_a_commit(client, pool):
    queue = client.queue("q", capacity=4)
    producers = [pool.submit(put_keys, queue, range(n, 90, 3)) for n in range(3)]
    batches, keys = queue.loader(3), []
    for _ in range(30):
        keys += keys_of(next(batches))
        assert len(queue) <= 4
    assert [each.result() for each in producers] == [[True] * 30] * 3
    for number in range(3):
        assert [key for key in keys if key % 3 == number] == list(range(number, 90, 3))


def test_a_producer_on_a_full_queue_says_whom_it_waits_for(client, caplog):
    queue = client.queue("q", capacity=2)
    put_keys(queue, "ab")
    assert queue.put(b"", key="a", timeout=0) is False
    with pytest.raises(
        shuffled.DeadlineError, match=r"full with 2 .* none has taken a step, and no"
    ):
        queue.put(b"", key="c", timeout=0.2)
    assert "so it waits for a trainer" in caplog.text
    next(queue.loader(1))
    with pytest.raises(shuffled.DeadlineError, match=f"taken a step was pid {os.getpid()}"):
        put_keys(queue, "de", timeout=0)
    assert queue.missing(list("abcde")) == ["c", "e"]
    eventually(lambda: sum(node.usage.copies for node in status(client)) == 2)


def test_a_trainer_on_an_empty_queue_says_whom_it_waits_for(client):
    queue = client.queue("q")
    batches = queue.loader(2, timeout=0.1)
    with pytest.raises(shuffled.DeadlineError, match=r"it has 0.* producer; none has put an item"):
        next(batches)
    put_keys(queue, "a")
    with pytest.raises(shuffled.DeadlineError, match=f"it has 1.* was pid {os.getpid()}"):
        next(batches)
    put_keys(queue, "b")
    assert keys_of(next(batches)) == ["a", "b"]


def test_an_exception_wakes_both_sides_and_the_job_resumes(client, pool):
    queue = client.queue("q", capacity=2)
    put_keys(queue, "ab")
    (ahead := queue.loader(2)).__next__()
    put_keys(queue, "c")
    calls = [pool.submit(next, ahead)]
    eventually(lambda: waits(client))
    full = client.queue("full", capacity=1)
    calls.append(pool.submit(put_keys, full, "ab"))
    eventually(lambda: len(waits(client)) == 2)
    assert [what.split(" queue ")[0] for what in waits(client)] == [
        "a producer to put items into",
        "room in",
    ]
    with pytest.raises(KeyError), client.queue("q"), client.queue("full"):
        raise KeyError("no such reward")
    calls.append(pool.submit(len, pickle.loads(pickle.dumps(queue))))
    for call in calls:
        with pytest.raises(shuffled.AbortedError, match="KeyError: 'no such reward'"):
            call.result()
    resumed = client.queue("q")
    with pytest.raises(shuffled.AbortedError), queue:
        queue.put(b"")
    assert keys_of(next(resumed.loader(2))) == ["a", "b"]
    assert len(resumed) == 1
    resumed.abort("again")
    with pytest.raises(shuffled.AbortedError, match="again"):
        len(resumed)
    with pytest.raises(shuffled.AbortedError, match="no such reward"):
        len(queue)


def test_a_clean_end_of_a_with_block_aborts_nothing(client):
    with client.queue("q") as queue:
        queue.put(b"")
    with pytest.raises(SystemExit), queue:
        raise SystemExit(0)
    assert len(queue) == 1


def test_finish_and_release_end_the_waits(client, pool):
    empty, full = client.queue("empty"), client.queue("full", capacity=1)
    reading, putting = pool.submit(list, empty.loader(1)), pool.submit(put_keys, full, "ab")
    eventually(lambda: len(waits(client)) == 2)
    empty.finish()
    full.release()
    assert reading.result() == []
    with pytest.raises(shuffled.ReleasedError):
        putting.result()


@pytest.mark.parametrize("limit", ["node", "quota"])
def test_without_room_the_error_names_commit(new_cluster, limit):
    _, client = new_cluster(1, memory="4MiB" if limit == "node" else "64MiB", disk=0)
    if limit == "quota":
        Admin(client).set_quota("default", 4 << 20)
    queue, value = client.queue("q"), noise(1_200_000)
    batches = queue.loader(1)
    for _ in range(3):
        queue.put(value, key=batches.state_dict()["position"])
        next(batches)
    with pytest.raises(shuffled.OutOfSpaceError, match="commit"):
        queue.put(value)
    assert queue.put(value, key=0) is False
    queue.commit(batches.state_dict())
    assert queue.put_many([value] * 3) == [True] * 3


def test_an_iterator_may_wait_for_the_trainer(client, pool):
    queue, trained = client.queue("q"), threading.Semaphore(0)

    def rollouts():
        for number in range(6):
            yield number
            assert number % 2 == 0 or trained.acquire(timeout=30)

    putting, batches = pool.submit(queue.put_many, rollouts()), queue.loader(2)
    for step in range(3):
        assert [item.value for item in next(batches)] == [2 * step, 2 * step + 1]
        trained.release()
    assert putting.result() == [True] * 6


def test_going_back_also_drops_the_abandoned_items_that_wait(client, pool):
    queue = client.queue("q", capacity=2)
    put_keys(queue, "ab", version=9)
    abandoned = pool.submit(put_keys, queue, "cd", version=9)
    eventually(lambda: waits(client))
    assert queue.discard(after=3) == 4
    assert abandoned.result() == [True, True]
    assert (len(queue), queue.missing(list("abcd"))) == (0, list("abcd"))
    eventually(lambda: not any(node.usage.copies for node in status(client)))


def test_a_put_behind_others_waits_only_if_it_needs_room(client, pool, set_limits):
    set_limits(MAX_PUTS=1)
    queue = client.queue("q", capacity=1)
    first = pool.submit(put_keys, queue, "ab")
    eventually(lambda: waits(client))
    assert put_keys(queue, "a") == [False]
    with pytest.raises(shuffled.DeadlineError, match=r"earlier puts come first.* for a trainer"):
        put_keys(queue, "c", timeout=0.1)
    next(queue.loader(1))
    assert first.result() == [True, True]


def test_a_state_that_is_loaded_during_a_step_holds(client, pool):
    queue = client.queue("q")
    start = (batches := queue.loader(1)).state_dict()
    waiting = pool.submit(next, batches)
    eventually(lambda: waits(client))
    with pytest.raises(RuntimeError, match="one call at a time"):
        next(batches)
    batches.load_state_dict(start)
    put_keys(queue, "a")
    with pytest.raises(RuntimeError, match="one call at a time"):
        waiting.result()
    assert keys_of(next(batches)) == ["a"]
