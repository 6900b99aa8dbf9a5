"""Two ranks that publish weights, die half way and go back, and read them, sometimes late."""

import asyncio
import contextlib

import numpy as np

from shuffled import (
    ConflictError,
    DataLostError,
    DeadlineError,
    OutOfSpaceError,
    UnreachableError,
)

STEPS = 4
ATTEMPTS = "abc"


def part_of(version, attempt, rank):
    """Few values change from one version to the next, and each shows the version and attempt."""
    values = np.arange(400) + rank
    values[::40] = 10 * version + ATTEMPTS.index(attempt)
    return {f"layer {rank}": values, f"attempt of {rank}": attempt}


def check(version, state):
    attempt = state["attempt of 0"]
    expected = part_of(version, attempt, 0) | part_of(version, attempt, 1)
    assert state.keys() == expected.keys(), "a version lacks a rank's part"
    assert all(np.array_equal(state[key], expected[key]) for key in state), "wrong rows in weights"


class WeightsJob:
    def __init__(self, scenario):
        self._scenario, self._rng = scenario, scenario.rng
        self._keep, self._restart_at = self._rng.choice([1, 2]), self._rng.randrange(2 * STEPS)
        self._restart_from = self._rng.randint(0, self._restart_at)

    async def run(self, client, rank):
        options = {"keep": self._keep, "replicas": self._scenario.replicas}
        series = await self._scenario.with_room(client.weights, "weights", **options)
        await asyncio.gather(self._publish(series, rank), self._follow(series))

    async def finish(self, client):
        """Once the faults are over, a third attempt must get a version through to each reader."""
        series, last = await client.weights("weights"), None
        kept, number = await series.versions(), self._rng.randrange(STEPS + 1)
        if kept:
            last = await series.wait()
        for rank in range(2):
            state = part_of(number, "c", rank)
            assert await series.publish(number, state, rank=rank, world_size=2, attempt="c")
        version, state = await series.load(after=last)
        assert (version, state["attempt of 0"]) == (number, "c"), "an abandoned run has won"
        check(version, state)
        if last in kept and last >= number:
            check(*(abandoned := await series.load(abandoned=True, version=last)))
            assert abandoned[1]["attempt of 0"] != "c", "a current version counts as abandoned"

    async def _publish(self, series, rank):
        steps = [("a", step) for step in range(min(STEPS, self._restart_at + 1))]
        steps += [("b", step) for step in range(self._restart_from, STEPS)]
        for attempt, step in steps:
            await self._scenario.pause(1)
            state = self._rng.choice([dict, dict.items])(part_of(step, attempt, rank))
            with contextlib.suppress(ConflictError, OutOfSpaceError, DataLostError, TimeoutError):
                async with asyncio.timeout(self._rng.choice([None, None, None, 0.1])):
                    await series.publish(step, state, rank=rank, world_size=2, attempt=attempt)

    async def _follow(self, series):
        had, attempt = None, ""
        for _ in range(STEPS):
            await self._scenario.pause(2)
            with (
                contextlib.suppress(DeadlineError, UnreachableError),
                self._scenario.excusing_loss(),
            ):
                if self._rng.random() < 0.3:
                    await series.prefetch(after=had, timeout=2)
                version, state = await series.load(after=had, timeout=2)
                check(version, state)
                found = state["attempt of 0"], version
                assert found > (attempt, had), "versions went backwards"
                attempt, had = found
                self._scenario.note(f"loaded version {version} of attempt {attempt}")
