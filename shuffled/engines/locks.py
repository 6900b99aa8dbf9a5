"""Lets one job at a time write a dataset. Two would each store some shards, of different rows.

The lock is an empty shuffle in a namespace of its own, so it works with a registry of any release.
Its seed is the holder's secret, which makes opening it a conflict for any other job. Like all data,
it expires once its holder is gone.
"""

import contextlib
import secrets
import time
from collections.abc import Callable
from typing import Self

import xxhash

from shuffled.base.deadline import TICK_S, Deadline
from shuffled.base.errors import ConflictError, ShuffledError
from shuffled.client.admin import Admin
from shuffled.client.blocking import Client, Shuffle

NAMESPACE = "shuffled.to_dataset"
LOCK_TTL_S = 2.0  # after the holder's connection has ended
LOCK_WAIT_S = 5.0  # outlasts the lock of a driver that was killed a moment ago

_SHOWN_CHARS = 200


class JobLock:
    def __init__(self, client: Client, name: str) -> None:
        admin = Admin(client)
        namespace, self._timeout_s = admin.options.namespace, admin.options.timeout_s
        digest = xxhash.xxh3_64_hexdigest(ascii((namespace, name)).encode())
        self._key = f"{f'{namespace}/{name}'[:_SHOWN_CHARS]} {digest}"
        self._name = name
        self._client = admin.in_namespace(NAMESPACE)
        self._seed = secrets.randbits(63)
        self._held: Shuffle | None = None

    def take(self, watch: Callable[[], object] | None = None) -> None:
        """With `watch`, wait for the holder for as long as the result of `watch` keeps changing."""
        patience_s = LOCK_WAIT_S if watch is None else max(LOCK_WAIT_S, self._timeout_s)
        deadline, last = Deadline(patience_s, f"waiting to write dataset {self._name!r}"), None
        while not self._try():
            if watch and last != (last := watch()):
                deadline.progress()
            if deadline.expired:
                raise ConflictError(
                    f"another job is writing dataset {self._name!r}: wait for it to end, stop it, "
                    "or use another name"
                )
            deadline.report("another job is writing it")
            time.sleep(TICK_S)

    def _try(self) -> bool:
        try:
            self._held = self._client.shuffle(
                self._key, maps=1, partitions=1, seed=self._seed, ttl=LOCK_TTL_S
            )
        except ConflictError:
            return False
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._client, contextlib.suppress(ShuffledError):  # it would expire anyway
            if self._held is not None:
                self._held.release()
