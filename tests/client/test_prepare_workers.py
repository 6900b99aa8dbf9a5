"""Where `prepare` runs, which functions can go to a worker, and how workers end."""

import decimal
import importlib
import json
import os
import pickle
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import shuffled
from shuffled.sources.loading import corpus, cutting
from shuffled.sources.preparing import pool
from tests.loader.corpora import Gate, a_shard_for_each_file, flat, write_parquet
from tests.support import eventually

ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(tmp_path):
    with a_shard_for_each_file():
        yield write_parquet(tmp_path / "data", [10] * 4)


def column(source, name="id"):
    return [
        value for batch in source.loader(9, seed=None) for value in np.array(batch[name]).tolist()
    ]


def where(table):
    return {"id": [os.getpid()] * len(table)}


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_workers_share_the_tables_of_one_shard_in_order_and_end_with_the_client(
    cluster, client, namespace, tmp_path, monkeypatch
):
    monkeypatch.setattr(cutting, "TABLE_BYTES", 1000)
    folder, gate = write_parquet(tmp_path / "data", [300]), Gate(tmp_path / "gate", holds=0)
    opener = threading.Thread(
        target=lambda: eventually(lambda: len(gate.calls()) > 1, 60) and gate.open()
    )
    opener.start()
    with cluster.connect(namespace=namespace) as own:
        dataset = own.dataset_from_files("d", folder, prepare=gate, prepare_workers=2)
        assert column(dataset) == list(range(300))
    opener.join()
    pids = {pid for pid, _ in gate.calls()}
    assert len(pids - {os.getpid()}) == 2
    assert not any(map(psutil.pid_exists, pids))


def test_a_worker_ends_once_it_has_been_idle_for_long(client, folder, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_S", 0)
    monkeypatch.setattr("shuffled.client.core.session._POOL_TICK_S", 0.1)
    pids = set(column(client.dataset_from_files("d", folder, prepare=where, prepare_workers=1)))
    eventually(lambda: not any(map(is_running, pids)))


HANGING = """
import os, pickle, re, sys
def prepare(table):
    print(os.getpid(), flush=True)
    re.match("(a*)*b", "a" * 32)  # This keeps the GIL for minutes.
pickle.load(sys.stdin.buffer).dataset_from_files("d", sys.argv[1], prepare=prepare)
"""


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGINT])
def test_no_worker_outlives_a_client_that_is_killed_or_interrupted(client, folder, end):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HANGING, folder], **pipes, cwd=ROOT) as process:
        try:
            pickle.dump(client, process.stdin)
            process.stdin.close()
            pid = int(process.stdout.readline())
            process.send_signal(end)
            process.wait(30)
        finally:
            process.kill()
        eventually(lambda: not is_running(pid))
        assert process.stderr.read().count(b"Traceback") == (end == signal.SIGINT)


def test_a_worker_that_dies_is_named_and_replaced(client, folder, tmp_path):
    def prepare(table):
        if table["id"][0].as_py() == 20 and (tmp_path / "kill").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return table

    (tmp_path / "kill").touch()
    loader, batches = (
        client.stream_from_files("s", folder, prepare=prepare).loader(5, seed=None),
        [],
    )
    with pytest.raises(
        shuffled.ShuffledError, match=r"(?s)killed by SIGKILL: if memory.*002\.parquet"
    ):
        batches.extend(loader)
    (tmp_path / "kill").unlink()
    assert flat(batches + list(loader)) == list(range(40))


def test_in_this_process_one_call_runs_at_a_time(client, folder, caplog):
    busy = threading.Lock()

    def prepare(table):
        assert busy.acquire(blocking=False)
        time.sleep(0.02)
        busy.release()
        return where(table)

    for workers in (0, None):
        dataset = client.dataset_from_files("d", folder, prepare=prepare, prepare_workers=workers)
        assert column(dataset) == column(pickle.loads(pickle.dumps(dataset))) == [os.getpid()] * 40
        assert ("cannot pickle" in caplog.text) == (workers is None)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_precision_of_decimals_reaches_prepare_and_identifies_it(client, folder, workers):
    def prepare(table):
        ids = table["id"].to_pylist()
        return {"id": [str(decimal.Decimal(1) / 3) if id == 39 else "" for id in ids]}

    for digits in (3, 28, 5):
        with decimal.localcontext(prec=digits):
            rows = client.dataset_from_files("d", folder, prepare=prepare, prepare_workers=workers)
        assert column(rows)[-1] == "0." + "3" * digits


def test_an_object_that_hides_its_state_is_trusted_only_with_a_fingerprint(client, folder, stack):
    database = sqlite3.connect(":memory:", check_same_thread=False)
    stack.callback(database.close)

    def prepare(table):
        [[late]] = database.execute("pragma user_version")
        return {"id": [id if id < 39 else late for id in table["id"].to_pylist()]}

    def last(version, **options):
        database.execute(f"pragma user_version = {version}")
        return column(client.dataset_from_files("d", folder, prepare=prepare, **options))[-1]

    assert [last(1), last(2)] == [1, 2]
    assert [last(3, fingerprint="a"), last(4, fingerprint="a"), last(5, fingerprint="b")] == [
        3,
        3,
        5,
    ]


HELPER = """
import dataclasses, enum, functools, os

FACTOR = 1

class Kind(enum.Enum):
    PLAIN = 0

@dataclasses.dataclass
class Settings:
    added: int = 0
    LATE = 0

@functools.lru_cache
def factor():
    return FACTOR

def prepare(table):
    ids = table["id"].to_numpy() * factor() + Settings().added + Kind.PLAIN.value
    return {"id": ids + (ids > 30) * Settings.LATE, "parent": ids * 0 + os.getppid()}
"""


@pytest.fixture
def helper(tmp_path, monkeypatch):
    (tmp_path / "users_helper.py").write_text(HELPER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    yield importlib.import_module("users_helper")
    del sys.modules["users_helper"]


def test_a_worker_has_a_module_as_the_caller_has_it_and_not_as_its_file_is(client, folder, helper):
    def opened():
        stream = client.stream_from_files("s", folder, prepare=helper.prepare)
        return stream, column(stream)[-1]

    assert opened()[1] == 39
    helper.FACTOR = 2
    assert opened()[1] == 78
    helper.Settings.LATE = 100
    assert opened()[1] == 178
    path = Path(helper.__file__)
    path.write_text(path.read_text().replace("added: int = 0", "added: int = 1000"))
    stream, last = opened()
    assert (last, set(column(stream, "parent"))) == (178, {os.getpid()})
    importlib.reload(helper)
    assert opened()[1] == 1039


def test_an_open_stream_keeps_its_prepare_after_the_module_was_reloaded(client, folder, helper):
    def prepare(table):
        return {"id": helper.prepare(table)["id"]}

    first = client.stream_from_files("s", folder, prepare=prepare)
    (path := Path(helper.__file__)).write_text(path.read_text().replace("FACTOR = 1", "FACTOR = 2"))
    importlib.reload(helper)
    assert column(client.stream_from_files("s", folder, prepare=prepare))[-1] == 78
    assert column(first)[-1] == 39


def test_a_file_that_prepare_reads_must_not_change_under_a_stream(client, folder, tmp_path):
    (path := tmp_path / "added.json").write_text("1")

    def prepare(table):
        return {"id": table["id"].to_numpy() + json.loads(path.read_text())}

    stream = client.stream_from_files("s", folder, prepare=prepare)
    path.write_text("2")
    with pytest.raises(shuffled.ConflictError, match=r"added\.json, which it reads"):
        column(stream)


def test_a_module_that_is_imported_only_later_must_not_change_under_a_stream(
    client, folder, tmp_path, monkeypatch
):
    (path := tmp_path / "users_late.py").write_text("ADDED = 1")
    monkeypatch.syspath_prepend(tmp_path)

    def prepare(table):
        if len(table) > 8:
            import users_late

            return {"id": table["id"].to_numpy() + users_late.ADDED}
        return table

    stream = client.stream_from_files("s", folder, prepare=prepare, prepare_workers=1)
    path.write_text("ADDED = 2")
    with pytest.raises(shuffled.ConflictError, match=r"users_late\.py, which it reads"):
        column(stream)


def test_in_this_process_a_variable_must_not_change_under_a_stream(client, folder):
    added, calls = 1000, 0

    def prepare(table):
        nonlocal calls
        calls += 1
        return {"id": table["id"].to_numpy() + added}

    options = {"prepare": prepare, "prepare_workers": 0}
    assert column(client.stream_from_files("first", folder, **options))[0] == 1000
    stream = client.stream_from_files("s", folder, **options)
    added = 2000
    with pytest.raises(shuffled.ConflictError, match="a variable that it uses has another value"):
        column(stream)


@pytest.mark.parametrize("needs_rows", [0, 9])
def test_a_file_counts_that_only_the_rows_of_one_dataset_lead_to(client, tmp_path, needs_rows):
    def prepare(table):
        assert len(table) > needs_rows
        ids = table["id"].to_pylist()
        last = int((tmp_path / f"{ids[0]}.txt").read_text())
        return {"id": [last if id % 10 == 9 else id for id in ids]}

    for first, last in (0, 1), (10, 2), (10, 3):
        (tmp_path / f"{first}.txt").write_text(str(last))
        folder = write_parquet(tmp_path / f"data-{first}", [10], first)
        assert column(client.dataset_from_files(str(first), folder, prepare=prepare))[-1] == last


def test_a_function_that_looks_into_the_main_program_runs_there(client, folder):
    space = {"__name__": "__main__"}
    exec("LAST = 1\nprepare = lambda t: {'id': [globals()['last'.upper()]]}", space)
    assert column(client.dataset_from_files("d", folder, prepare=space["prepare"])) == [1] * 4


def test_prepare_may_return_a_dict_of_arrow_columns(client, folder):
    def prepare(table):
        return {"id": table["id"], "twice": table["id"].to_numpy() * 2}

    dataset = client.dataset_from_files("d", folder, prepare=prepare)
    assert dataset.take([3]).to_pylist() == [{"id": 3, "twice": 6}]


class OddError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (lambda: OddError(1, 2), "OddError: 1 and 2"),
        (StopIteration, "prepare raised StopIteration"),
        (SystemExit, "prepare raised SystemExit"),
    ],
)
def test_an_error_that_cannot_be_raised_as_it_is_still_reaches_the_caller(
    client, folder, error, message
):
    def prepare(table):
        raise error()

    with pytest.raises(RuntimeError, match=message):
        client.dataset_from_files("d", folder, prepare=prepare)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_share_of_padding_is_logged_once_and_for_a_whole_table(client, folder, caplog, workers):
    def prepare(table):
        return shuffled.pack([[1]] * len(table), 20)

    client.dataset_from_files("d", folder, prepare=prepare, prepare_workers=workers)
    assert ["50" in message for message in caplog.messages] == [True]


def test_a_long_load_mentions_the_cache_once(client, folder, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(corpus, "WORTH_A_CACHE_S", 0)
    client.dataset_from_files("cached", folder, prepare=lambda t: t[1:], cache=tmp_path / "cache")
    assert not caplog.messages
    client.dataset_from_files("d", folder, prepare=lambda table: table)
    assert ["SHUFFLED_CACHE" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("options", "error"),
    [({"prepare_workers": -1}, ValueError), ({"prepare": 3}, TypeError), ({"cache": 3}, TypeError)],
)
def test_wrong_arguments_are_named(client, folder, options, error):
    with pytest.raises(error, match=next(iter(options))):
        client.dataset_from_files("d", folder, **options)
