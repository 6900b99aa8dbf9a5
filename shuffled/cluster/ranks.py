"""The ranks of a job, who meet, wait for each other and hear of a failure through a shared store.

The store may outlive an attempt of the job, so all keys but two are under the attempt's random id.
"""

import contextlib
import itertools
import secrets
import threading
import time
from collections.abc import Callable
from typing import Protocol

from shuffled.base.deadline import FIRST_BACKOFF_S, Deadline, backoff_s
from shuffled.base.errors import AbortedError
from shuffled.base.wording import list_ids
from shuffled.protocol.registry import MAX_REASON_CHARS

RANK_POLL_S = 0.2
RANK_LINGER_S = 3.0  # The other ranks get so long to hear how a job ended.


class KeyValueStore(Protocol):
    """This is a store like `torch.distributed`'s. Its calls raise `RuntimeError` if it is gone."""

    def set(self, key: str, value: str, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def check(self, keys: list[str], /) -> bool: ...
    def compare_set(self, key: str, expected: str, value: str, /) -> bytes: ...


class Ranks:
    """Through this, a rank shares values with the others, waits for them and hears of failures."""

    def __init__(self, store: KeyValueStore, rank: int, world_size: int, timeout_s: float) -> None:
        self.rank = rank
        self.world_size = world_size
        self._store = store
        self._timeout_s = timeout_s
        self._attempt: str | None = None
        self._has_heard = threading.Lock()

    def meet(self) -> None:
        """Agree on this attempt's id.

        Each rank draws a ticket, and rank 0 offers the id to the tickets that it has seen. An offer
        that an earlier attempt has left behind cannot cover a new ticket.
        """
        store, ticket = self._store, self._store.add("tickets", 1)

        def offer() -> None:
            store.set("offer", f"{store.add('tickets', 0)} {self._attempt}")

        def accept() -> bool:
            if store.check(["offer"]):
                covered, attempt = store.get("offer").decode().split()
                self._attempt = attempt if int(covered) >= ticket else None
            return self._attempt is not None

        if self.rank == 0:
            self._attempt = secrets.token_hex(8)
            self.barrier("call init", offer)
        else:
            self.wait("waiting for rank 0 to call init", accept)
            self.barrier("call init")

    def _key(self, name: str) -> str:
        return f"{self._attempt}/{name}"

    def is_first(self, name: str) -> bool:
        return self._store.add(self._key(f"first/{name}"), 1) == 1

    def tell(self, name: str, text: str) -> None:
        self._store.set(self._key(name), text)

    def ask(self, name: str) -> str:
        key = self._key(name)
        self.wait(f"waiting for rank 0's {name}", lambda: self._store.check([key]))
        return self._store.get(key).decode()

    def look_up(self, name: str) -> str | None:
        """Return what has been told under this name by now, without waiting."""
        return self.ask(name) if self._store.check([self._key(name)]) else None

    def show_progress(self) -> None:
        with contextlib.suppress(RuntimeError):  # `check` will report it.
            self._store.add(self._key("progress"), 1)

    def arrive(self, step: str) -> None:
        self.check()
        self._store.set(self._key(f"{step}/{self.rank}"), "")
        self._store.add(self._key(step), 1)

    def barrier(self, step: str, meanwhile: Callable[[], None] = lambda: None) -> None:
        store, key, most = self._store, self._key(step), 0
        deadline = Deadline(self._timeout_s, f"waiting for all ranks to {step}")

        def all_came() -> bool:
            nonlocal most
            meanwhile()
            count = store.add(key, 0)
            if (signs := count + store.add(self._key("progress"), 0)) > most:
                most = signs
                deadline.progress()
            return count >= self.world_size

        def absent() -> str:
            ranks = [r for r in range(self.world_size) if not store.check([f"{key}/{r}"])]
            return f"{list_ids('rank', ranks)} of {self.world_size} did not come yet"

        self.arrive(step)
        self._wait(deadline, all_came, absent)

    def wait(self, doing: str, is_done: Callable[[], bool], state: str = "no sign of it") -> None:
        self._wait(Deadline(self._timeout_s, doing), is_done, lambda: state)

    def _wait(
        self, deadline: Deadline, is_done: Callable[[], bool], state: Callable[[], str]
    ) -> None:
        for looks in itertools.count():
            self.check()
            if is_done():
                return
            if deadline.expired or deadline.report_due:
                deadline.check(state(), "look at the other ranks' logs")
            time.sleep(min(backoff_s(looks), RANK_POLL_S))

    def check(self) -> None:
        """Raise if a rank has failed."""
        try:
            if self._attempt is None or not self._store.check([self._key("failure")]):
                return
            failure = self._store.get(self._key("failure")).decode()
        except RuntimeError as error:
            failure = f"rank 0 or its launcher is gone ({str(error).splitlines()[0]})"
        self._sign_off()
        raise AbortedError(f"the job was aborted, as {failure}")

    def fail(self, error: BaseException) -> str | None:
        """Tell the others, and return the failure of another rank, if that came first."""
        text = f"rank {self.rank} raised {error!r}"[:MAX_REASON_CHARS]
        text = text.encode(errors="backslashreplace").decode()
        with contextlib.suppress(RuntimeError):
            if self._attempt is not None:
                first = self._store.compare_set(self._key("failure"), "", text).decode()
                return None if first == text else first
        return None

    def _sign_off(self) -> None:
        if self._has_heard.acquire(blocking=False):
            with contextlib.suppress(RuntimeError):
                self._store.add(self._key("heard"), 1)

    def leave(self, linger: bool) -> None:
        """The store may end with this process, so the others get a moment to hear how it ended."""
        if self._attempt is None:
            return
        self._sign_off()
        deadline = Deadline(RANK_LINGER_S * linger, "leaving")
        with contextlib.suppress(RuntimeError):
            while not deadline.expired and self._store.add(self._key("heard"), 0) < self.world_size:
                time.sleep(FIRST_BACKOFF_S)
