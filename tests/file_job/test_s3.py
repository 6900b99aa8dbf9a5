"""Inputs and outputs on a real S3 server, SeaweedFS."""

from tests.engines.support import need

need("s3", "s3fs")

import http.server
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import s3fs
from botocore.exceptions import EndpointConnectionError
from fsspec.asyn import sync_wrapper

from shuffled.base.units import MIB
from shuffled.sources import listing
from shuffled.sources.formats.lines import Lines
from shuffled.sources.stores import s3
from tests.file_job.support import SUFFIXES, ids_of, lines_of, put, put_rows
from tests.s3 import proxy, server, url
from tests.stores import FLAT_KEYS, level_of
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
    flags = "--seed 7 --partitions 3" + " --no-hive" * (suffix in ("npy", "tar"))
    local = shuffle(f"in {flags}").files
    assert "README.md" in shuffle(f"{url}/in {flags}", f"{url}/out").notes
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
    def write(self, path, *arguments, **options):
        if path.name.startswith("part-00002"):
            written.extend(server.find(url))
            raise OSError("the third file fails")
        real(self, path, *arguments, **options)

    put("a.txt", "a\nb\n")
    real, written = Lines.write, []
    monkeypatch.setattr(Lines, "write", write)
    assert refusal("in --partitions 4 --workers 1", url) == "the third file fails"
    assert [Path(name).name for name in written] == [
        "_UNFINISHED",
        "part-00000.txt",
        "part-00001.txt",
    ]
    assert server.find(url) == []


def test_existing_objects_are_never_replaced(refusal, server, url):
    server.pipe(f"{url}/part-00000.txt", b"precious\n")
    put("a.txt", "a\n")
    assert "already exists" in refusal("in", url)
    assert list(server.cat(url, recursive=True).values())[-1] == b"precious\n"


def test_what_is_missing_or_wrong_is_named(refusal, url, monkeypatch):
    put("a.txt", "a\n")
    assert f"{url} is no file or folder" in refusal(url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert f"{url}: Forbidden; the credentials are wrong" in refusal(url)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    for message in (refusal(url), refusal("in", url)):
        assert f"{url} needs credentials" in message
        assert "AWS_ACCESS_KEY_ID" in message


def replace_calls(monkeypatch, call):
    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", call)
    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", sync_wrapper(call))


def put_objects(server, url, objects):
    bucket, prefix = url.removeprefix("s3://").split("/")
    for key, data in objects.items():
        server.call_s3("put_object", Bucket=bucket, Key=f"{prefix}/{key}", Body=data)


def test_objects_that_mark_folders_are_no_files(shuffle, server, url):
    put_objects(server, url, {"a/": b"", "a/1.txt": b"1\n", "b_$folder$": b"", "b/2.txt": b"2\n"})
    done = shuffle(f"{url} --sort line")
    assert (lines_of(done.files), done.notes) == (["1", "2"], "")


@pytest.fixture
def flat_keys(proxy, monkeypatch):
    """Objects that the real client lists as S3 would. SeaweedFS cannot hold keys with `//`."""

    async def call(self, method, *_, Bucket, Key="", Prefix="", **options):  # noqa: N803
        if method == "list_objects_v2":
            keys, prefixes = level_of(objects, Prefix)
            contents = [{"Key": key, "Size": len(objects[key])} for key in keys]
            return {"Contents": contents, "CommonPrefixes": [{"Prefix": p} for p in prefixes]}
        if method == "head_object" and Key not in objects:
            raise FileNotFoundError(Key)
        return {"ContentLength": len(objects.get(Key, b""))}

    objects = {}
    replace_calls(monkeypatch, call)
    return objects


@pytest.mark.parametrize(("keys", "argument", "expected"), FLAT_KEYS)
def test_no_key_hides_another(flat_keys, keys, argument, expected):
    flat_keys.update(keys)
    files = [each.file for each in listing.list_files([f"s3://b/{argument}"]).files]
    assert [file.name for file in files] == [f"s3://b/{key}" for key in expected]


@pytest.mark.parametrize("new", [b"new\n" * 50_000, b"new\n"], ids=["same size", "shorter"])
def test_an_object_that_is_replaced_during_a_run_is_named(
    refusal, server, url, set_limits, monkeypatch, new
):
    def read(self, file, start, stop):
        if start > 100_000:
            server.pipe(f"{url}/a.txt", new)
        return real(self, file, start, stop)

    set_limits(SPLIT_BYTES=50_000)
    server.pipe(f"{url}/a.txt", b"old\n" * 50_000)
    real = s3.S3Store.read
    monkeypatch.setattr(s3.S3Store, "read", read)
    assert f"{url}/a.txt has changed since it was listed" in refusal(f"{url} --workers 1")


def test_each_request_of_an_upload_is_repeated_by_itself(shuffle, server, url, monkeypatch):
    async def call(self, method, *arguments, **options):
        if "upload" in method:
            calls.append(key := (method, options.get("PartNumber")))
            if calls.count(key) == 1:
                raise EndpointConnectionError(endpoint_url=url)
        return await real(self, method, *arguments, **options)

    lines = [f"{n:0999}" for n in range(11_000)]
    put("a.txt", "\n".join(lines))
    real, calls = s3fs.S3FileSystem._call_s3, []
    monkeypatch.setattr(s3, "UPLOAD_PART_BYTES", 5 * MIB)
    replace_calls(monkeypatch, call)
    shuffle("in --partitions 1", url)
    assert (len(set(calls)), len(calls)) == (5, 10)
    assert sorted(server.cat(f"{url}/part-00000.txt").decode().split()) == lines


def test_the_output_of_a_killed_run_is_refused_until_it_is_written_again(
    shuffle, refusal, server, url
):
    program = """if True:
        import os
        from shuffled.cli import main
        from shuffled.sources.stores.s3 import S3Store
        real = S3Store.upload
        S3Store.upload = lambda *a: os._exit(9) if a[2].endswith("1.txt") else real(*a)
        main()
    """
    put("a.txt", "a\nb\nc\nd\n")
    words = f"shuffle in --out {url} --partitions 2 --workers 1".split()
    assert subprocess.run([sys.executable, "-c", program, *words]).returncode == 9
    for message in (refusal(url), refusal(f"{url}/part-*"), refusal("in", url)):
        assert "output of a run that has not finished" in message
    server.rm(url, recursive=True)
    shuffle("in", url)
    assert lines_of(shuffle(f"{url} --sort line").files) == list("abcd")


def test_an_output_inside_an_input_is_refused(shuffle, refusal, server, url):
    server.pipe(f"{url}/in/a.txt", b"a\n")
    assert "is inside the input" in refusal(f"{url}/in", f"{url}/in/out".replace("s3:", "s3a:"))
    shuffle(f"{url}/in/*.txt", f"{url}/in/out")
