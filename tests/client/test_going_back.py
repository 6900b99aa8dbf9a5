"""A job that restarts from an earlier step, and the readers of its weights."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shuffled


@pytest.fixture
def reader(client):
    return client.weights("policy")


@pytest.fixture
def publish(client):
    def publish(attempt, *numbers):
        for number in numbers:
            assert client.weights("policy").publish(number, {"run": attempt}, attempt=attempt)

    return publish


def assert_waits(call, **arguments):
    with pytest.raises(shuffled.DeadlineError):
        call(**arguments, timeout=0.05)


@pytest.mark.parametrize("number", [5, 10])
def test_the_reader_of_an_abandoned_version_gets_the_new_one(client, reader, publish, number):
    publish("a", 9, 10)
    assert reader.load() == (10, {"run": "a"})
    copy = pickle.loads(pickle.dumps(reader))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(reader.load, after=10)
        publish("b", number)
        assert waiting.result() == copy.load(after=10) == (number, {"run": "b"})
    assert_waits(reader.load, after=number)
    assert_waits(client.weights("policy").load, after=10)


def test_nothing_is_abandoned_until_the_new_attempt_completes_a_version(reader, publish):
    publish("a", 10)
    reader.publish(5, {}, rank=0, world_size=2, attempt="b")
    assert (reader.wait(), reader.versions()) == (10, [10])
    with pytest.raises(shuffled.ReleasedError, match="keeps no abandoned version"):
        reader.load(abandoned=True)
    assert_waits(reader.wait, after=10)
    reader.publish(5, {}, rank=1, world_size=2, attempt="b")
    assert (reader.wait(after=10), reader.versions()) == (5, [5])


def test_waiting_for_a_repeated_number_does_not_count_as_loading_it(reader, publish):
    publish("a", 10)
    reader.load()
    publish("b", 10)
    assert reader.wait(after=10) == 10
    assert_waits(reader.wait, after=10)
    assert reader.load(after=10) == (10, {"run": "b"})
    assert_waits(reader.load, after=10)


def test_ranks_that_load_what_one_of_them_has_chosen_go_back_together(client, publish):
    ranks, version = [client.weights("policy") for _ in range(2)], None
    for attempt, number in [("a", 10), ("b", 10), ("c", 3), ("c", 10)]:
        publish(attempt, number)
        version = ranks[0].wait(after=version)
        assert [rank.load(version=version) for rank in ranks] == [(number, {"run": attempt})] * 2


def test_a_version_that_is_abandoned_between_wait_and_load_is_not_waited_for(reader, publish):
    publish("a", 10)
    assert reader.wait() == 10
    publish("b", 5)
    with pytest.raises(shuffled.ReleasedError, match="version 10 of .* is abandoned"):
        reader.load(version=10)
    assert reader.load(after=10)[0] == 5
    with pytest.raises(shuffled.DeadlineError, match="a new attempt has abandoned version 10"):
        reader.load(version=10, timeout=0.05)


@pytest.mark.parametrize("numbers", [[1], [1, 2, 3]])
def test_all_ranks_read_what_one_has_prefetched_and_then_go_back(client, reader, publish, numbers):
    publish("a", 8)
    (rank := client.weights("policy")).load()
    publish("a", 9)
    assert reader.prefetch() == 9
    publish("b", *numbers)
    ranks = [reader, rank, client.weights("policy")]
    assert [each.load(version=9) for each in ranks] == [(9, {"run": "a"})] * 3
    assert rank.load(after=9) == (numbers[-1], {"run": "b"})
    assert_waits(rank.load, version=9)
    assert reader.prefetch(after=9) == numbers[-1]
    assert [each.load(version=numbers[-1])[1] for each in ranks] == [{"run": "b"}] * 3


def test_a_rank_that_was_told_an_abandoned_number_does_not_wait_for_it(reader, publish):
    publish("a", 7)
    reader.load()
    publish("a", 8, 9)
    publish("b", 5)
    for told in (7, 8, 9):
        with pytest.raises(shuffled.ReleasedError, match=f"version {told} of .* is abandoned"):
            reader.load(version=told)
    assert_waits(reader.load, version=6)
    assert_waits(reader.load, version=10)


def test_ranks_that_got_two_versions_under_one_number_load_again(client, reader, publish):
    publish("a", 10)
    assert client.weights("policy").load(version=reader.wait())[1] == {"run": "a"}
    publish("b", 10)
    assert reader.load(version=10)[1] == {"run": "b"}
    assert_waits(reader.load, after=10)
    assert reader.wait(after=10, timeout=30) == 10
    reader.load(version=10)
    assert_waits(reader.wait, after=10)


def test_versions_and_tensors_return_numbers_too(client, publish, set_limits):
    set_limits(BATCH_BYTES=1)
    state = {"a": np.ones(1), "b": np.ones(1)}
    listing, partly, wholly = (client.weights("policy") for _ in range(3))
    listing.publish(10, state, attempt="a")
    assert listing.versions() == [10]
    next(partly.tensors())
    wholly.load()
    listing.publish(10, state, attempt="b")
    assert listing.wait(after=10, timeout=30) == partly.wait(after=10, timeout=30) == 10
    tensors = wholly.tensors(after=10)
    assert [next(tensors)[0] for _ in state] == ["a", "b"]
    assert_waits(wholly.load, after=10)


def test_a_load_that_has_failed_has_returned_nothing(reader, publish):
    publish("a", 10)
    reader.load()
    publish("b", 10)
    with pytest.raises(shuffled.SchemaError):
        reader.load({"absent": {}}, after=10)
    assert reader.load(after=10) == (10, {"run": "b"})


def test_a_handle_forgets_the_numbers_that_it_has_returned_first(reader, publish, monkeypatch):
    monkeypatch.setattr("shuffled.client.weights.finding.MAX_REMEMBERED", 2)
    for number in (1, 2, 3):
        publish("a", number)
        reader.wait()
    publish("b", 0)
    assert_waits(reader.wait, after=1)
    assert reader.wait(after=2) == 0


def test_a_checkpoint_outlasts_a_stray_job(reader, publish):
    publish("a", 499, 500)
    publish("stray", 1)
    assert reader.load() == (1, {"run": "stray"})
    assert reader.load(abandoned=True) == (500, {"run": "a"})
    with pytest.raises(ValueError, match="after or abandoned"):
        reader.load(after=1, abandoned=True)
    publish("stray", 2)
    with pytest.raises(shuffled.ReleasedError, match=r"no abandoned version.*\[1, 2\]"):
        reader.load(abandoned=True)


def test_the_only_checkpoint_outlasts_a_stray_job_with_a_higher_number(client, publish):
    reader = client.weights("policy", keep=1)
    publish("a", 499, 500)
    publish("stray", 1000)
    assert (reader.versions(), reader.load(abandoned=True)) == ([1000], (500, {"run": "a"}))
    with pytest.raises(shuffled.ReleasedError, match=r"not kept.*with abandoned=True \[500\]"):
        reader.load(version=500)


def test_a_publisher_without_an_attempt_is_one_of_its_own(client, reader):
    (first := client.weights("policy")).publish(500, {"run": 1})
    assert reader.wait() == 500
    restarted = pickle.loads(pickle.dumps(first))
    assert restarted.publish(1, {"run": 2})
    assert reader.load(after=500) == (1, {"run": 2})
    for zombie in (first, client.weights("policy")):
        with pytest.raises(shuffled.ConflictError, match="may no longer publish"):
            zombie.publish(501, {"run": 1})


def test_the_handles_of_a_client_are_one_publisher_until_a_new_one_goes_back(client):
    handles = [client.weights("policy") for _ in range(2)]
    for number in range(4):
        assert handles[number % 2].publish(2 * number, {})
        assert client.weights("policy").publish(2 * number + 1, {})
    assert client.weights("policy").publish(3, {})
    assert (handles[0].versions(), handles[0].load(abandoned=True)[0]) == ([3], 7)
