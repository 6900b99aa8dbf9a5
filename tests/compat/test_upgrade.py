"""The rolling upgrade of docs/guides/cluster.md, under old and new clients that never pause."""

import concurrent.futures
import itertools
import threading
import time

import pytest

from tests.compat.support import (
    AGES,
    LARGE_ROWS,
    OTHER,
    assert_all_read_the_same,
    describe,
    fails_with,
    write_in_turns,
)
from tests.support import eventually

SHAPES = [
    ("numpy", "keyed"),
    ("arrow", "seeded"),
    ("blocks", "explicit"),
    ("numpy", "dataset"),
    ("arrow", "dataset"),
]
MOST_TRAFFIC_S = 100


class Traffic:
    """Each client writes, and reads earlier data of both, round after round until the exit."""

    def __init__(self, users, earlier):
        self.users, self.earlier = users, earlier
        self.written = {age: [] for age in users}
        self._stopped = threading.Event()

    def __enter__(self):
        self._pool = concurrent.futures.ThreadPoolExecutor(len(self.users))
        self._runs = [self._pool.submit(self._run, age) for age in self.users]
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._pool.shutdown()
        self._raise_failures()

    def wait_for_whole_rounds(self):
        """Returns once each client has begun and finished a round since this call."""
        goals = {age: len(written) + 2 for age, written in self.written.items()}

        def have_finished():
            self._raise_failures()
            return all(len(self.written[age]) >= goal for age, goal in goals.items())

        eventually(have_finished, 60)

    def _raise_failures(self):
        for run in self._runs:
            if run.done():
                run.result()

    def _run(self, age):
        user, give_up_at = self.users[age], time.monotonic() + MOST_TRAFFIC_S
        for number in itertools.count(1):
            if self._stopped.is_set():
                return
            assert time.monotonic() < give_up_at, "the upgrade did not end"
            data = describe(*SHAPES[number % len(SHAPES)], outputs=2, replicas=1 + number % 2)
            user.verify(write_in_turns([user], data))
            assert user.put(f"step-{age}", "medium", number, overwrite=True) == number
            user.verify(self.earlier[number % len(self.earlier)])
            if theirs := self.written[OTHER[age]]:
                user.verify(theirs[-1])
                user.verify_latest(f"step-{OTHER[age]}", "medium")
            self.written[age].append(data)


def stop(daemon):
    daemon.process.terminate()
    assert daemon.process.wait(60) == 0
    assert "not moved" not in (log := daemon.log.read_text()), log


@pytest.mark.parametrize("order", [("nodes", "registry"), ("registry", "nodes")], ids="-".join)
def test_a_rolling_upgrade_loses_no_data_and_fails_no_call(daemons, launch, start, connect, order):
    registry = start("old", "--registry-only")
    join = ["--join", registry.address]
    old_nodes = [launch("old", *join, "--name", f"old-{number}") for number in range(2)]
    for node in old_nodes:
        node.wait_until_ready()
    operator = daemons.connect(registry)
    users = {age: connect(age, registry) for age in AGES}

    writers = [connect(age, registry, node=f"old-{n}") for n in range(2) for age in AGES]
    earlier = [describe(*shape, replicas=replicas) for shape in SHAPES for replicas in (1, 2)]
    earlier.append(describe("wide", "seeded", outputs=1, rows=LARGE_ROWS))
    before = [users["old"].verify(write_in_turns(writers, data)) for data in earlier]
    values = [("small", 1), ("table", 2), ("medium", 2), ("large", 1)]
    for writer, (kind, replicas) in zip(writers, values, strict=True):
        writer.put(kind, kind, 1, replicas=replicas)
    dataset = next(data for data in earlier if data["rule"] == "dataset")
    epoch, begun = users["old"].train(dataset), users["old"].train(dataset, steps=5)
    unfinished, aborted = describe("arrow", "keyed", outputs=2), describe("numpy", "keyed")
    users["old"].write(unfinished, 0)
    users["old"].on_handle(aborted, "abort", "its input is gone")
    users["old"].put("deleted", "small", 1)
    users["old"].on_client("delete", "deleted")

    with Traffic(users, earlier) as traffic:
        traffic.wait_for_whole_rounds()
        for part in order:
            if part == "registry":
                stop(registry)
                registry = start("new", "--registry-only", "--listen", registry.address)
                operator.wait_for_nodes(2)
                traffic.wait_for_whole_rounds()
                continue
            for number, node in enumerate(old_nodes):
                start("new", *join, "--name", f"new-{number}")
                operator.wait_for_nodes(3)
                stop(node)
                traffic.wait_for_whole_rounds()

    assert sorted(node.name for node in operator.nodes()) == ["new-0", "new-1"]
    newcomers = [connect(age, registry) for age in AGES]
    everyone = [*users.values(), *newcomers]
    assert [assert_all_read_the_same(everyone, data) for data in earlier] == before
    for data in itertools.chain(*traffic.written.values()):
        assert_all_read_the_same(newcomers, data)
    for user in newcomers:
        assert "deleted" not in user.on_client("list")
        for kind, _ in values:
            user.verify_value(kind, kind, 1)
        for age, written in traffic.written.items():
            assert user.verify_latest(f"step-{age}", "medium") == len(written)
        rest = user.train(dataset, checkpoint=begun["checkpoint"])
        assert begun["ids"] + rest["ids"] == epoch["ids"]
        with fails_with("AbortedError", "its input is gone"):
            user.verify(aborted)
        with fails_with("ConflictError"):
            user.write(unfinished, 0, rows_of=1)
        user.write(unfinished, 0)
        user.write(unfinished, 1)
    assert_all_read_the_same(everyone, unfinished)
    assert users["new"].put("deleted", "small", 2) == 2
