"""Ranks as threads around one store, for the turns of events that torchrun makes hard to hit."""

import concurrent.futures
import pickle
import time

import pytest

import shuffled
from shuffled.cluster.job import JobClient
from shuffled.cluster.ranks import Ranks

dist = pytest.importorskip("torch.distributed")


def together(work, count):
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        return [future.exception() for future in [pool.submit(work, n) for n in range(count)]]


def test_an_offer_that_an_earlier_attempt_left_is_not_taken():
    store = dist.HashStore()
    assert together(lambda rank: Ranks(store, rank, 2, 30).meet(), 2) == [None, None]
    with pytest.raises(shuffled.DeadlineError, match="waiting for rank 0 to call init"):
        Ranks(store, 1, 2, 0.3).meet()
    ranks = [Ranks(store, rank, 2, 30) for rank in range(2)]
    assert together(lambda rank: ranks[rank].meet(), 2) == [None, None]
    assert ranks[0]._attempt == ranks[1]._attempt


def test_a_wait_for_the_other_ranks_names_those_that_did_not_come():
    with pytest.raises(shuffled.DeadlineError, match="ranks 1, 2 of 3 did not come"):
        Ranks(dist.HashStore(), 0, 3, 0.1).meet()


def test_a_cluster_that_cannot_start_fails_all_ranks_with_the_cause():
    store = dist.HashStore()
    errors = together(lambda r: JobClient(Ranks(store, r, 2, 30), None, {"memory": "lots"}), 2)
    assert list(map(type, errors)) == [ValueError, shuffled.AbortedError]
    assert all("--memory must be a size" in str(error) for error in errors)


def test_a_rank_that_still_moves_data_keeps_finished_ones_waiting(cluster, client, namespace):
    store = dist.HashStore()
    options = {"address": cluster.address, "token": cluster.token, "namespace": namespace}

    def work(rank):
        with JobClient(Ranks(store, rank, 2, 3), None, options) as mine:
            for step in range(40 * rank):
                mine.put("step", step, overwrite=True)
                time.sleep(0.1)

    assert together(work, 2) == [None, None]


def test_closing_in_a_finally_tells_the_others_of_the_exception(cluster):
    store, options = dist.HashStore(), {"address": cluster.address, "token": cluster.token}

    def work(rank):
        mine = JobClient(Ranks(store, rank, 2, 30), None, options)
        try:
            1 / rank
        finally:
            mine.close()

    assert "rank 0 raised ZeroDivisionError" in str(together(work, 2)[1])


def test_a_failure_leaves_the_daemons_data_for_the_next_attempt(cluster, client, namespace):
    store = dist.HashStore()
    options = {"address": cluster.address, "token": cluster.token, "namespace": namespace}

    def work(rank):
        with JobClient(Ranks(store, rank, 3, 30), None, {**options, "memory": "1MiB"}) as mine:
            if rank == 0:
                pickle.loads(pickle.dumps(mine)).put("kept", 1)
                raise SystemExit(3)
            if rank == 1:
                mine.get("never")

    errors = together(work, 3)
    assert list(map(type, errors)) == [SystemExit, shuffled.AbortedError, shuffled.AbortedError]
    assert client.get("kept") == 1
