"""One round with a queue, whose producers and trainers are cut off at random moments."""

import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import shuffled
from shuffled.base.errors import CLOSED

KEYS, CAPACITY, MORTAL = 36, 12, 2


def value_of(key):
    return key.to_bytes(2) * (key * 97 % 9000)


@contextlib.contextmanager
def mortal(client, lifetime_s):
    """Close the client from another thread, so that it has no time to say or to finish anything."""
    timer = threading.Timer(lifetime_s, client.close)
    timer.start()
    try:
        yield client
    except shuffled.ShuffledError as error:
        if error.args != CLOSED.args:
            raise
    finally:
        timer.cancel()
        timer.join()
        client.close()


class QueueRound:
    """`connect` makes a new client. Each key must be trained on once, in an order that stays."""

    def __init__(self, connect, name, seed, replicas):
        self._connect, self._name, self._rng = connect, name, random.Random(seed)
        self._options = {"capacity": CAPACITY, "replicas": replicas}
        self._order, self._checkpoints = [], []
        self._discards = 3
        self._is_over = threading.Event()

    def run(self, client):
        queue = client.queue(self._name, **self._options)
        with ThreadPoolExecutor(1) as pool:
            try:
                self._checkpoints.append((queue.loader(1).state_dict(), []))
                producing = pool.submit(self._produce_all, queue)
                for attempt in itertools.count():
                    with self._life(attempt) as trainer:
                        reopened = trainer.queue(self._name)
                        len(queue)  # Only the older handle hears of an abort before this life.
                        self._train(reopened)
                        break
            except shuffled.AbortedError:
                producing.result()
                raise
            finally:
                self._is_over.set()
                queue.release()
        assert sorted(self._order) == list(range(KEYS)), "wrong rows: an item was skipped"

    def _life(self, attempt):
        return mortal(self._connect(), self._rng.uniform(0, 0.06) if attempt < MORTAL else 3600)

    def _produce_all(self, queue):
        """A failure reaches the trainer as an abort."""
        with queue:
            for attempt in itertools.count():
                with self._life(attempt) as producer:
                    return self._produce(producer.queue(self._name))
        return None

    def _produce(self, queue):
        while not self._is_over.is_set():
            if keys := queue.missing(range(KEYS))[: self._rng.choice([1, 5, 20])]:
                queue.put_many(map(value_of, keys), keys=keys, version=self._rng.randrange(2))
            if self._discards and self._rng.random() < 0.3:
                self._discards -= 1
                queue.discard(before=1)
            elif not keys:
                self._discards = 0
                queue.finish()
            if not keys:
                self._is_over.wait(0.02)  # It stays, to put again what gets lost.

    def _train(self, queue):
        size, (state, trained) = self._rng.randint(1, 3), self._rng.choice(self._checkpoints)
        self._checkpoints = [each for each in self._checkpoints if len(each[1]) <= len(trained)]
        loaders = [queue.loader(2, rank=rank, world_size=size) for rank in range(size)]
        for loader in loaders:
            loader.load_state_dict(state)
        while items := [item for loader in loaders for item in self._step(loader)]:
            assert all(item.value == value_of(item.key) for item in items), "wrong rows"
            trained = [*trained, *(item.key for item in items)]
            self._order += trained[len(self._order) :]
            assert trained == self._order[: len(trained)], "wrong rows: another order"
            if self._rng.random() < 0.3:
                self._checkpoints = [self._checkpoints[-1], (loaders[0].state_dict(), trained)]
                queue.commit(self._checkpoints[0][0])

    def _step(self, loader):
        """The producer restores a lost item, unless it waits on the full queue with others."""
        for _ in range(20):
            with contextlib.suppress(shuffled.DataLostError):
                return next(loader, [])
            self._is_over.wait(0.1)
        return next(loader, [])
