"""Producers and trainers that die at any point, while discards race the steps of their queue."""

import asyncio
import contextlib
import itertools

from shuffled import DataLostError, DeadlineError, OutOfSpaceError, UnreachableError
from shuffled.base.tasks import cancel
from tests.simulation import world

KEYS = 24
CAPACITY = 6
PRODUCERS = 2


def name_of(item):
    name = item.value.partition(b" ")[0].decode(errors="replace")
    assert item.value == value_of(name), "wrong rows in a queue"
    assert name.partition("-")[0] == str(item.key), "an item has another's key"
    return name


def value_of(name):
    return f"{name} ".encode() * (sum(name.encode()) % 100 + 1)


class QueueJob:
    """Each put has a name of its own, which begins with its key.

    In one half of the runs, producers restore what is lost. In the other, the trainers give it up,
    and some items have no key.
    """

    def __init__(self, scenario):
        self._scenario, self._rng = scenario, scenario.rng
        self._gives_up = self._rng.random() < 0.5
        self._numbers = itertools.count()
        self._stored, self._refused = set(), set()  # the names, by what `put` has returned
        self._discarded = 0
        self._order = []  # of all that was ever handed out
        self._orders = {}  # of each attempt, which may lack what was given up
        self._checkpoints = []  # since the last commit: the state, and what was trained before it
        self._is_stormy = True

    async def run(self):
        works = [self._until_done(self._produce, rank) for rank in range(PRODUCERS)]
        async with self._queue(None) as (process, queue):
            state = (await process.start(queue.loader(1))).state_dict()
            self._checkpoints.append((state, []))
            producing = [asyncio.ensure_future(work) for work in works]
            training = asyncio.ensure_future(self._train_to_the_end())
            directing = process.start(self._direct(queue))
            try:
                tasks = [*producing, training, directing]
                while not training.done():
                    done, tasks = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                    for task in done:
                        task.result()
            finally:
                await cancel([*producing, training, directing])
            self._check(training.result())
            await process.start(queue.release())

    def _check(self, trained):
        if self._gives_up:
            assert not self._refused & set(trained), (
                "not exactly once: a refused item was trained on"
            )
            untrained = self._stored - set(trained)
            if self._scenario.may_lose:  # A later put of a lost item's key takes its place.
                keys = {name.partition("-")[0] for name in trained} - {"None"}
                untrained = {name for name in untrained if name.partition("-")[0] not in keys}
            assert len(untrained) <= self._discarded, "not exactly once: an item was skipped"
        else:
            assert sorted(trained) == list(range(KEYS)), "not exactly once: an item was skipped"
        self._scenario.note(f"trained on {len(trained)} items")

    @contextlib.asynccontextmanager
    async def _queue(self, host):
        """Give a new process and its handle. The process is killed at the end."""
        scenario = self._scenario
        process, client = scenario.cluster.client(f"10.0.2.{self._rng.randrange(2)}", host, 120)
        options = {"capacity": CAPACITY, "replicas": scenario.replicas}
        try:
            yield process, await process.start(scenario.with_room(client.queue, "q", **options))
        finally:
            scenario.loop.kill(process, silently=self._is_stormy and self._rng.random() < 0.5)
            await process.start(client.close())

    def _lifetime_s(self):
        return self._rng.choice([0.3, 1, 5]) * self._rng.random() if self._is_stormy else None

    async def _until_done(self, work, rank):
        while True:
            async with self._queue(f"host-{rank}") as (process, queue):
                task = process.start(work(queue, rank))
                try:
                    await asyncio.wait([task], timeout=self._lifetime_s())
                    if task.done():
                        return task.result()
                    self._scenario.loop.kill(process, silently=False)
                finally:
                    await cancel([task])

    async def _direct(self, queue):
        """Discard at random while the storm lasts, and finish once all keys are there."""
        scenario = self._scenario
        while scenario.loop.now < scenario.WORK_S:
            await scenario.pause(1)
            bound = {self._rng.choice(["before", "after"]): self._rng.randrange(4)}
            await self._discard(queue, **bound)
        self._is_stormy = False
        while await queue.missing(range(KEYS)):  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        await scenario.with_room(queue.finish)

    def _maybe_cut(self):
        """Cut this process's connections within its next call, which may then be made twice."""
        loop, ends = self._scenario.loop, world.running.get().ends
        if self._is_stormy and self._rng.random() < 0.4:
            delay_s = self._rng.uniform(0, 3 * loop.latency_s)
            loop.call_later(delay_s, lambda: [end.cut() for end in list(ends)])

    async def _discard(self, queue, **which):
        self._maybe_cut()
        self._discarded += KEYS * 100  # Its answer may never come.
        count = await self._scenario.with_room(queue.discard, **which)
        self._discarded += count - KEYS * 100

    async def _produce(self, queue, rank):
        rng = self._rng
        while True:
            keys = await queue.missing(range(KEYS))
            keys = [key for key in keys if key % PRODUCERS == rank or rng.random() < 0.2]
            keys = keys[: rng.choice([1, 3, 9])]
            if self._gives_up and self._is_stormy:
                keys.insert(rng.randint(0, len(keys)), None)
            names = [f"{key}-{next(self._numbers)}" for key in keys]
            self._maybe_cut()
            try:
                values, version = list(map(value_of, names)), rng.randrange(4)
                outcomes = await queue.put_many(values, keys=keys, version=version, timeout=10)
            except (DeadlineError, UnreachableError):
                pass  # The trainers may wait for a lost item, which `missing` then lists.
            except OutOfSpaceError:
                assert self._scenario.may_be_full, "a put found no room, though no disk was full"
            except Exception as error:
                if not (self._gives_up and "is finished" in str(error)):
                    raise
            else:
                for name, is_stored in zip(names, outcomes, strict=True):
                    (self._stored if is_stored else self._refused).add(name)
            await self._scenario.pause(0.2)

    async def _train_to_the_end(self):
        while True:
            size, (state, trained) = self._rng.randint(1, 3), self._rng.choice(self._checkpoints)
            async with contextlib.AsyncExitStack() as stack:
                hosts = [f"host-{rank}" for rank in range(size)]
                ranks = [await stack.enter_async_context(self._queue(host)) for host in hosts]
                self._scenario.note(f"{size} ranks resume after {len(trained)} items")
                task = asyncio.ensure_future(self._train(ranks, state, list(trained)))
                try:
                    await asyncio.wait([task], timeout=self._lifetime_s())
                    if task.done():
                        return task.result()
                    for process, _ in ranks:
                        self._scenario.loop.kill(process, silently=False)
                finally:
                    await cancel([task])

    async def _train(self, ranks, state, trained):
        batch_size, loaders = self._rng.randint(1, 2), []
        for rank, (process, queue) in enumerate(ranks):
            making = queue.loader(batch_size, rank=rank, world_size=len(ranks))
            loaders.append(await process.start(making))
            loaders[-1].load_state_dict(state)
        while True:
            steps = (p.start(self._step(q, loaders[n])) for n, (p, q) in enumerate(ranks))
            lists, states = await asyncio.gather(*steps), [each.state_dict() for each in loaders]
            assert states == states[:1] * len(ranks), "the ranks disagree on a step"
            if None in lists:
                assert lists == [None] * len(ranks), "one rank has ended before another"
                return trained
            self._note_step(trained, [item for items in lists for item in items])
            if self._rng.random() < 0.4:
                self._checkpoints.append((states[0], list(trained)))
            if self._rng.random() < 0.3:
                await ranks[0][0].start(self._commit(ranks[0][1], states[0]["position"]))

    async def _commit(self, queue, position):
        state, _ = self._rng.choice([c for c in self._checkpoints if c[0]["position"] <= position])
        self._checkpoints = [c for c in self._checkpoints if c[0]["position"] >= state["position"]]
        await queue.commit(state)

    async def _step(self, queue, loader):
        await self._scenario.pause(0.2)
        self._maybe_cut()
        while True:
            try:
                return await self._scenario.with_room(anext, loader, None)
            except DataLostError:
                assert self._scenario.may_lose, "an item was lost to fewer faults than its replicas"
                await self._scenario.pause(1)
                if self._gives_up:
                    await self._discard(queue, lost=True)

    def _note_step(self, trained, items):
        names = list(map(name_of, items))
        trained += names if self._gives_up else [item.key for item in items]
        assert len(set(trained)) == len(trained), "not exactly once: an item was trained on twice"
        self._order += [each for each in trained if each not in self._order]
        if self._gives_up and self._scenario.may_lose:
            self._orders[id(trained)] = trained
            for other in self._orders.values():
                common = [
                    [each for each in a if each in b]
                    for a, b in itertools.permutations([trained, other])
                ]
                assert common[0] == common[1], "a resume has changed the order"
        else:
            assert trained == self._order[: len(trained)], "a resume has changed the order"
