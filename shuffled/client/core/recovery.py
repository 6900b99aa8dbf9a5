"""`recompute`: a reader has lost maps or shards written again, and then reads on."""

import asyncio
import collections
import contextlib
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

from shuffled.base.errors import DataLostError, ShuffledError
from shuffled.base.tasks import cancel
from shuffled.base.wording import list_ids
from shuffled.client.core.operation import Operation
from shuffled.client.core.user_thread import user_thread
from shuffled.protocol import registry as m
from shuffled.protocol.registry import HEARTBEAT_S

MAX_RECOMPUTES = 3  # of one map, by one read


T = TypeVar("T")

Recompute = Callable[[int], object]  # writes one map; under asyncio it may return an awaitable


def check_recompute(recompute: Any) -> Recompute | None:
    if recompute is not None and not callable(recompute):
        raise TypeError(f"recompute must be a function of a map or shard id, not {recompute!r}")
    return cast(Recompute | None, recompute)


class Recovery:
    """One read's. Losses are met by fetches in the background, but user code runs only while the
    reader is inside a call, on its own thread: `repair` waits for the next `attend`.
    """

    def __init__(self, operation: Operation, recompute: Recompute) -> None:
        self._operation = operation
        self._session = operation.session
        self._recompute = recompute
        self._attempts = collections.Counter[int]()
        self._needed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._repaired = asyncio.Event()

    async def repair(self, loss: DataLostError) -> None:
        if not self._needed.done():
            self._needed.set_result(None)
        await self._repaired.wait()

    async def attend(self, step: Awaitable[T]) -> T:
        task = asyncio.ensure_future(step)
        try:
            while not task.done():
                either: list[asyncio.Future[Any]] = [task, self._needed]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if not task.done():
                    await self._restore_all()
                    self._repaired.set()
                    self._needed, self._repaired = task.get_loop().create_future(), asyncio.Event()
        finally:
            if not task.done():
                await cancel([task])
        return task.result()

    async def _restore_all(self) -> None:
        """One map at a time, so that readers who miss the same maps share the work."""
        deadline, wait_s, hold = self._operation.deadline(), 0.0, self._session.new_hold()
        try:
            while True:
                request = m.Claim(self._operation.collection, hold, wait_s=wait_s)
                claimed = await self._session.registry.call(request, deadline)
                if not claimed.lost:
                    return
                deadline.progress(claimed.idle_s)
                if claimed.output is not None:
                    await self._restore(claimed.output, hold, claimed.lost)
                    deadline.progress()
                    continue
                lost = list_ids(self._operation.spec.noun, claimed.lost)
                state = f"other readers are writing {lost} again"
                if deadline.expired:
                    raise DataLostError(deadline.summary(state), claimed.lost)
                deadline.report(state)
                wait_s = deadline.poll_s
        finally:
            self._session.unhold(hold)

    async def _restore(self, map_id: int, hold: int, lost: list[int]) -> None:
        if self._attempts[map_id] == MAX_RECOMPUTES:
            raise DataLostError(
                f"gave up {self._operation.doing}: {self._operation.spec.noun} {map_id} is lost "
                f"after {MAX_RECOMPUTES} calls of recompute, which must write it",
                lost,
            )
        self._attempts[map_id] += 1
        renewal = asyncio.create_task(self._renew(map_id, hold))
        try:
            with user_thread() as thread, contextlib.suppress(DataLostError):
                outcome = await thread.run(lambda: self._recompute(map_id))
                if inspect.isawaitable(outcome):
                    await outcome
        finally:
            await cancel([renewal])

    async def _renew(self, map_id: int, hold: int) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            with contextlib.suppress(ShuffledError):  # the write will meet the same trouble
                await self._operation.call(m.Claim(self._operation.collection, hold, renew=map_id))
