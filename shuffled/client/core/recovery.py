"""`recompute`: a reader has lost maps or shards written again, and then reads on."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

from shuffled.base.errors import DataLostError, ShuffledError
from shuffled.base.tasks import cancel
from shuffled.base.wording import list_ids
from shuffled.client.core.claims import Producer
from shuffled.client.core.reference import Operation
from shuffled.client.core.user_thread import user_thread
from shuffled.protocol.claims import Claimed, LostOutputs

T = TypeVar("T")

Recompute = Callable[[int], object]  # writes one map; under asyncio it may return an awaitable


def check_recompute(recompute: Any) -> Recompute | None:
    if recompute is not None and not callable(recompute):
        raise TypeError(f"recompute must be a function of a map or shard id, not {recompute!r}")
    return cast(Recompute | None, recompute)


class Recovery(Producer):
    """This class calls `recompute` for the outputs that one read finds lost.

    Fetches meet losses in the background, but the user's code runs only while the reader is inside
    a call, on its own thread. So `repair` waits for the next `serve_during`. Outputs are written
    one at a time, so that readers who miss the same ones share the work.
    """

    max_attempts = 3

    def __init__(self, operation: Operation, recompute: Recompute) -> None:
        super().__init__(operation, LostOutputs(operation.collection), None)
        self._recompute = recompute
        self._needed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._repaired = asyncio.Event()

    async def repair(self, loss: DataLostError) -> None:
        if not self._needed.done():
            self._needed.set_result(None)
        await self._repaired.wait()

    async def serve_during(self, step: Awaitable[T]) -> T:
        """Wait for a step of the read, and meanwhile do the repairs that are asked for."""
        task = asyncio.ensure_future(step)
        try:
            while not task.done():
                either: list[asyncio.Future[Any]] = [task, self._needed]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if not task.done():
                    await self.run()
                    self._repaired.set()
                    self._needed, self._repaired = task.get_loop().create_future(), asyncio.Event()
        finally:
            if not task.done():
                await cancel([task])
        return task.result()

    async def produce(self, item: int) -> None:
        with user_thread() as thread:
            outcome = await thread.run(lambda: self._recompute(item))
            if inspect.isawaitable(outcome):
                await outcome

    def describe(self, claimed: Claimed) -> str:
        return (
            f"other readers are writing {list_ids(self._operation.spec.noun, claimed.lost)} again"
        )

    def timed_out(self, summary: str, claimed: Claimed) -> ShuffledError:
        return DataLostError(summary, claimed.lost)

    def lost_again(self, item: int, claimed: Claimed) -> DataLostError:
        return DataLostError(
            f"gave up {self._operation.doing}: {self._operation.spec.noun} {item} is lost after "
            f"{self.max_attempts} calls of recompute, which must write it",
            claimed.lost,
        )
