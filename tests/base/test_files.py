import errno
import math
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from shuffled.base import files


@pytest.mark.parametrize("lock_file", [None, "owner"])
def test_a_lock_has_one_holder_at_a_time(tmp_path, lock_file):
    def take(wait_s):
        with files.locked(tmp_path, lock_file, wait_s=wait_s):
            return "taken"

    with ThreadPoolExecutor(1) as pool:
        with files.locked(tmp_path, lock_file):
            with pytest.raises(BlockingIOError, match=f"another process keeps {tmp_path} locked"):
                take(0.05)
            waiting = pool.submit(take, math.inf)
        assert waiting.result() == "taken"
    assert [path.name for path in tmp_path.iterdir()] == ([lock_file] if lock_file else [])


def test_a_lock_leaves_the_contents_of_its_file(tmp_path):
    (tmp_path / "owner").write_text("before")
    with files.locked(tmp_path, "owner") as descriptor:
        assert os.read(descriptor, 64) == b"before"


def test_an_open_file_is_flushed_before_it_is_synced(tmp_path, monkeypatch):
    sizes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: sizes.append(os.fstat(descriptor).st_size))
    with (tmp_path / "file").open("wb") as file:
        file.write(b"abc")
        files.sync(file)
    files.sync(tmp_path / "file")
    assert sizes == [3, 3]


def test_a_sync_raises_all_errors_but_those_that_it_is_told_to_ignore(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail)
    files.sync(tmp_path / "gone", FileNotFoundError)
    with pytest.raises(OSError, match="Input/output error"):
        files.sync(tmp_path, FileNotFoundError)
