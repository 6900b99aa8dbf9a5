"""One `load` of one version: it refuses what it must before it changes anything."""

from typing import Any

import xxhash

from shuffled.base import collector
from shuffled.base.errors import SchemaError
from shuffled.base.tasks import in_thread
from shuffled.client.core.user_thread import user_thread
from shuffled.client.weights import casts, copies, plans
from shuffled.client.weights.copies import Step
from shuffled.client.weights.destination import Destination
from shuffled.client.weights.plans import Fill, LoadPlan
from shuffled.client.weights.reader import VersionReader
from shuffled.client.weights.slices import TensorSlice, wait_for_devices
from shuffled.rows.ranges import Bytes


async def load_new(reader: VersionReader) -> Any:
    state, steps = await in_thread(plans.plan_new, await reader.state(), reader.label)
    async with reader.bringing(await in_thread(copies.wanted_bytes, steps)):
        await reader.copy(steps)
    return state


async def load_into(reader: VersionReader, into: Any, *, cast: bool, strict: bool) -> Any:
    version = await reader.state()

    @collector.paused
    def prepare() -> tuple[LoadPlan, list[Step], list[TensorSlice]]:
        plan = LoadPlan(version, destination, cast=cast, strict=strict, label=reader.label)
        wait_for_devices(targets := [fill.target for fill in plan.fills])
        return plan, plans.steps_of(plan.fills), targets

    with user_thread() as caller:
        destination = await caller.run(lambda: Destination(into))
        plan, steps, targets = await in_thread(prepare)
        async with reader.bringing(await in_thread(copies.wanted_bytes, steps)):
            for first, second in plan.ties:
                if not await reader.are_equal(first.region, second.region):
                    raise plans.different_tensors(first, second, reader.label)
            await _check_ranges(reader, plan.narrowed)
            await reader.copy(steps)
            # A copy to a strided tensor on a device ends with a kernel that nothing waits for.
            await in_thread(wait_for_devices, targets)
            await _check_entangled(reader, plan.entangled)
        if destination.modules:
            await caller.run(lambda: destination.finish(plan.state))
    return plan.state


async def _check_ranges(reader: VersionReader, fills: list[Fill]) -> None:
    """Read the tensors that a cast narrows, and refuse a value that would become infinite."""
    names = {id(fill.target): fill.name for fill in fills}

    def check(step: Step, memory: Bytes) -> None:
        # One look at all of the buffer mostly suffices. Its gaps can only cause a false alarm.
        (source, cast), *others = step.casts()
        if not others and casts.overflowing(memory, source, cast) is None:
            return
        for target, _, data, dtype in step.staged(memory):
            if (value := casts.overflowing(data, dtype, target.dtype)) is not None:
                raise SchemaError(
                    f"{names[id(target)]} has the value {value:g} in {reader.label}, which would "
                    f"be infinite as {target.dtype}: give it the type {dtype} in into"
                )

    if fills:
        await reader.run(await in_thread(plans.steps_of, fills), check)


async def _check_entangled(reader: VersionReader, pairs: list[tuple[Fill, Fill]]) -> None:
    """Fill these targets again, which changes none unless another has overwritten its elements."""
    checked = set[int]()
    for pair in pairs:
        for fill in pair:
            if id(fill) not in checked:
                checked.add(id(fill))
                before = await in_thread(_digest, fill.target)
                await reader.copy(await in_thread(plans.steps_of, [fill]))
                if await in_thread(_digest, fill.target) != before:
                    raise plans.different_tensors(*pair, reader.label)


def _digest(target: TensorSlice) -> bytes:
    wait_for_devices([target])
    state = xxhash.xxh3_128()
    for slab in target.slabs(copies.SLAB_BYTES):
        state.update(target.read(slab).data)
    return state.digest()
