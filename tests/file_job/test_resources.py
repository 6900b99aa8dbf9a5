"""Memory, long rows and full disks."""

import gzip
import os
import shlex
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from shuffled.base.units import MIB
from shuffled.file_job import exchange
from tests.file_job.support import lines_of, put, tar
from tests.support import COMMAND, cli_error, python

PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the peak has another unit elsewhere")
@pytest.mark.parametrize("order", ["--seed 1", "--sort line"])
def test_short_lines_in_one_partition_take_no_more_memory_than_is_allowed(tmp_path, order):
    put("a.txt", b"ab\ncd\n" * (2 * MIB))
    flags = f"shuffle in --out out {order} --partitions 1 --workers 1 --memory 96MiB".split()
    assert int(python(PEAK, *COMMAND, *flags)) * 1024 < 250 * MIB
    assert (tmp_path / "out/part-00000.txt").stat().st_size == 12 * MIB


def test_a_file_that_unpacks_to_more_than_its_start_suggests_gives_several(shuffle, set_limits):
    set_limits(HEAD_BYTES=1000, SMALL_PARTITION_BYTES=50_000, LARGE_PARTITION_BYTES=50_000)
    noise = np.random.default_rng(0).bytes(600).hex()
    put("a.txt.gz", f"{noise}\n" + f"{'x' * 99}\n" * 3000)
    files = shuffle("in --seed 1").files
    assert max(len(gzip.decompress(path.read_bytes())) for path in files) < 55_000
    assert lines_of(files) == lines_of(shuffle("in --seed 1 --partitions 1", "one").files)


LONG = {
    "a.txt": lambda n: b"a\n" + b"x" * n + b"\nb\n",
    "a.jsonl.gz": lambda n: b'"' + b"x" * (n - 2) + b'"',
    "a.csv": lambda n: b'a\n"' + b"x\n" * (n // 2 - 1) + b'"\n',
    "a.tar": lambda n: tar([("a.x", bytes(n // 2)), ("a.y", bytes(n // 4))]),
    "a.parquet": lambda n: pa.table({"v": ["x" * n, ""]}),
    "a.arrow": lambda n: pa.table({"v": [[0] * (n // 8), []]}),
}


@pytest.mark.parametrize("name", LONG)
def test_a_row_may_reach_the_limit_and_a_longer_one_is_refused(shuffle, refusal, set_limits, name):
    set_limits(MAX_ROW_BYTES=16_384, BATCH_BYTES=1000)
    put(name, LONG[name](16_384))
    assert shuffle().files
    put(name, LONG[name](40_000))
    message = refusal()
    assert f"in/{name}" in message
    assert "16.0 KiB, the limit for one row" in message


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("a.txt", "--out small/out", "small/out: No space left on device; make room"),
        ("a.parquet", "--out small/out", "small/out: No space left on device; make room"),
        ("a.txt", "--out out --memory 0 --dir small", "small: No space left on device; rows"),
        ("a.tar.gz", "--out out --dir small", "small: No space left on device; in/a.tar.gz"),
    ],
)
def test_a_full_disk_is_named_and_left_empty(tmp_path, name, flags, message):
    text = np.random.default_rng(0).bytes(500_000).hex()
    contents = {"a.parquet": pa.table({"v": [text]}), "a.tar.gz": tar([("a.x", text.encode())])}
    put(name, contents.get(name, text))
    (tmp_path / "small").mkdir()
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs user namespaces, to mount a small disk")
    command = f"{shlex.join(COMMAND)} shuffle in {flags}"
    script = f"mount -t tmpfs -o size=256k none small && ! {command} && ls -A small"
    done = subprocess.run(["unshare", "-rm", "sh", "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
    assert message in done.stderr
    assert "--disk" not in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "small"]


def test_spilled_rows_that_have_changed_are_not_written(refusal, monkeypatch):
    put("a.txt", "a\nb\n")
    pread = os.pread
    monkeypatch.setattr(exchange.os, "pread", lambda *place: pread(*place)[:-2] + b"z\n")
    assert "rows have changed on the disk" in refusal("in --memory 0")


@pytest.mark.parametrize(
    ("package", "argument", "extra"), [("s3fs", "s3://a/b", "s3"), ("pyarrow", "in", "arrow")]
)
def test_a_missing_extra_is_named(tmp_path, package, argument, extra):
    put("a.csv", "a\n1\n")
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules['{package}'] = None")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    error = cli_error("shuffle", argument, "--out", "out", env={"PYTHONPATH": path})
    assert error.endswith(f"pip install 'shuffled[{extra}]'")
