"""Inputs and outputs on a real S3 server, SeaweedFS."""

from tests.engines.support import need

need("s3", "s3fs")

import http.server
import threading
from pathlib import Path

import numpy as np
import pytest
import s3fs

from shuffled.sources.formats.lines import Lines
from tests.file_job.support import SUFFIXES, ids_of, lines_of, put, put_rows
from tests.s3 import proxy, server, url
from tests.support import cli
from tools.s3_server import SERVER

ROWS = [{"id": n, "key": n % 7, "text": "x"} for n in range(500)]


def contents(paths):
    return {path.name: path.read_bytes() for path in paths}


@pytest.mark.parametrize("suffix", [*SUFFIXES, "jsonl.zst"])
def test_the_objects_are_the_files_of_a_local_run(shuffle, server, url, set_limits, suffix):
    set_limits(SPLIT_BYTES=3000)
    put_rows(f"year=1/a b.{suffix}", ROWS[:300])
    put_rows(f"year=2/é+.{suffix}", ROWS[300:])
    put("README.md", "About\n")
    server.put("in", f"{url}/in", recursive=True)
    local = shuffle("in --seed 7 --partitions 3").files
    assert "README.md" in shuffle(f"{url}/in --seed 7 --partitions 3", f"{url}/out").warnings
    server.get(f"{url}/out", "copy", recursive=True)
    assert contents(Path("copy").iterdir()) == contents(local) | {"_SUCCESS": b""}
    assert sorted(ids_of(local)) == list(range(500))


@pytest.mark.timeout(400)  # it makes 4,000 requests
def test_a_listing_of_several_pages_loses_no_object(shuffle, server, url, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{SERVER}")
    server.pipe({f"{url}/{n:04}.txt": b"%04d\n" % n for n in range(1010)} | {f"{url}/x.bin": b"?"})
    done = shuffle(f"{url}/*.txt --by line")
    assert lines_of(done.files) == [f"{n:04}" for n in range(1010)]


class Unavailable(http.server.BaseHTTPRequestHandler):
    def refuse(self):
        self.server.refusals += 1
        self.send_error(503)

    do_GET = do_HEAD = do_PUT = do_POST = refuse  # noqa: N815

    def log_message(self, *_):
        pass


def test_a_server_that_fails_for_a_while_only_delays_the_run(server, proxy, url, stack):
    lines = [np.random.default_rng(n).bytes(20_000).hex() for n in range(1000)]  # three parts
    server.pipe(f"{url}/in/a.txt", "\n".join(lines).encode())
    broken = stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Unavailable))
    broken.refusals, broken.timeout, proxy.target = 0, 30, f"127.0.0.1:{broken.server_port}"

    def recover():
        for _ in range(7):
            broken.handle_request()
        proxy.target = SERVER
        proxy.cut_all()

    for direction in ("down", "up"):
        proxy.spoil(direction, 10_000_000, "cut")
    (thread := threading.Thread(target=recover)).start()
    cli("shuffle", f"{url}/in", "--out", f"{url}/out", "--partitions", 1)
    thread.join()
    assert (broken.refusals, proxy.faults) == (7, [])
    assert sorted(server.cat(f"{url}/out/part-00000.txt").decode().split()) == sorted(lines)


def test_a_server_that_stays_away_is_named(refusal, proxy, url, set_limits):
    set_limits(OUTAGE_S=0.1)
    proxy.target = None
    assert f"{url}: the server has failed for" in refusal(url)


def test_a_failed_run_removes_what_it_wrote(refusal, server, url, monkeypatch):
    def write(self, path, *arguments):
        if path.name.startswith("part-00002"):
            written.extend(server.find(url))
            raise OSError("the third file fails")
        real(self, path, *arguments)

    put("a.txt", "a\nb\n")
    real, written = Lines.write, []
    monkeypatch.setattr(Lines, "write", write)
    assert refusal("in --partitions 4 --workers 1", url) == "the third file fails"
    assert [Path(name).name for name in written] == ["part-00000.txt", "part-00001.txt"]
    assert server.find(url) == []


def test_existing_objects_are_never_replaced(refusal, server, url):
    server.pipe(f"{url}/part-00000.txt", b"precious\n")
    assert "already exists" in refusal(url, url)
    assert list(server.cat(url, recursive=True).values())[-1] == b"precious\n"


def test_what_is_missing_or_wrong_is_named(refusal, url, monkeypatch):
    put("a.txt", "a\n")
    assert f"{url} is no file or folder" in refusal(url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    s3fs.S3FileSystem.clear_instance_cache()
    assert f"{url}: Forbidden; the credentials are wrong" in refusal(url)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    s3fs.S3FileSystem.clear_instance_cache()
    for message in (refusal(url), refusal("in", url)):
        assert f"{url} needs credentials" in message
        assert "AWS_ACCESS_KEY_ID" in message
