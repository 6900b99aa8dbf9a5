"""Two ranks that publish weights, die half way and restart, and read them, sometimes late."""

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
        self._attempts = {}  # of each version that a reader has seen

    async def run(self, client, rank):
        options = {"keep": self._keep, "replicas": self._scenario.replicas}
        series = await self._scenario.with_room(client.weights, "weights", **options)
        await asyncio.gather(self._publish(series, rank), self._follow(series))

    async def finish(self, client):
        """Once the faults are over, a third attempt must get a version through."""
        series = await client.weights("weights")
        for rank in range(2):
            state = part_of(STEPS, "c", rank)
            assert await series.publish(STEPS, state, rank=rank, world_size=2, attempt="c")
        version, state = await series.load()
        assert version == STEPS, "versions went backwards"
        check(version, state)

    async def _publish(self, series, rank):
        steps = [("a", step) for step in range(min(STEPS, self._restart_at + 1))]
        steps += [("b", step) for step in range(self._restart_at, STEPS)]
        for attempt, step in steps:
            await self._scenario.pause(1)
            state = part_of(step, attempt, rank)
            with contextlib.suppress(ConflictError, OutOfSpaceError, DataLostError, TimeoutError):
                async with asyncio.timeout(self._rng.choice([None, None, None, 0.1])):
                    await series.publish(step, state, rank=rank, world_size=2, attempt=attempt)

    async def _follow(self, series):
        newest = -1
        for _ in range(STEPS):
            await self._scenario.pause(2)
            with (
                contextlib.suppress(DeadlineError, UnreachableError),
                self._scenario.excusing_loss(),
            ):
                version, state = await series.load(after=newest, timeout=2)
                assert version > newest, "versions went backwards"
                check(newest := version, state)
                attempt = self._attempts.setdefault(version, state["attempt of 0"])
                assert attempt == state["attempt of 0"], "a version has changed"
                self._scenario.note(f"loaded version {version}")
