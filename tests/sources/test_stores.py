"""Files on a web server that fails, refuses or lacks features, and files that change."""

import io
import os
import pickle
import tempfile
import time
import traceback
import zipfile

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from shuffled.base.units import MIB
from shuffled.sources import downloads, listing, storage
from shuffled.sources.loading import opening
from shuffled.sources.loading.shards import FileRange
from shuffled.sources.storage import File
from tests.loader.test_checkpoints import former_state
from tests.stores import Web
from tests.support import cli, cli_error

LARGE = b"".join(b"%099d\n" % number for number in range(40_000))


@pytest.fixture
def web(stack):
    return stack.enter_context(Web())


def listed(url):
    [(file, _)] = listing.list_files([str(url)]).files
    return file


def whole(file):
    [piece] = opening.open_all([FileRange(file, 0, file.size_bytes)], reads_all=True)
    return downloads.read(piece.file, 0, file.size_bytes)


def lines(client, url):
    dataset = client.dataset_from_files("d", url)
    return dataset.take(range(len(dataset)))["line"].to_pylist()


def test_an_outage_only_delays_a_listing_or_a_read(web):
    web.files["a.txt"] = b"a\n"
    web.fail(503, 502, 429)
    file = listed(f"{web.url}/a.txt")
    web.fail(500, 503)
    assert whole(file) == b"a\n"


def test_the_time_for_retries_begins_at_the_first_failure(set_limits):
    def slow_upload():
        if failures:
            time.sleep(0.1)
            raise failures.pop()
        return "done"

    set_limits(OUTAGE_S=0.05)
    failures = [ConnectionResetError]
    assert storage.request("s3://b/k", slow_upload) == "done"


@pytest.mark.parametrize("chain", ["", "zip://a.txt::"])
@pytest.mark.parametrize(
    ("status", "complaint"),
    [
        (401, "401 Unauthorized; check the credentials"),
        (403, "403 Forbidden; check the credentials"),
        (404, "is no file|404"),
        (400, "400 Bad Request"),
        (503, "the server has failed for"),
    ],
)
def test_each_error_is_called_by_its_name_and_shows_no_secret(
    web, set_limits, chain, status, complaint
):
    set_limits(OUTAGE_S=0.01)
    web.fault = lambda request: status
    url = chain + web.url.replace("//", "//me:HUSH@") + "/a.txt?Expires=1&Signature=HUSH%2F/HUSH"
    with pytest.raises(OSError, match=complaint) as caught:
        listed(url)
    assert f"{web.url}/a.txt" in str(caught.value)
    assert "HUSH" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:pw@host:8080/a.csv?sig=x/y#z", "https://host:8080/a.csv"),
        ("https://token@host/a@b.csv", "https://host/a@b.csv"),
        ("http://host:80/a@b.csv?download=true", None),
        ("http://host/a.csv?download=true&unheard-of=x", "http://host/a.csv"),
        ("s3://key:se/cr+et@bucket/a.csv", "s3://bucket/a.csv"),
        ("sftp://me:p@ss@host/a.csv", "sftp://host/a.csv"),
        ("abfs://box@account.net/a.csv?sv=1&sig=x", "abfs://box@account.net/a.csv"),
        ("zip://*.csv::https://me:pw@host/a.zip?t=x", "zip://*.csv::https://host/a.zip"),
        ("s3://bucket/day=?/a:b@c", None),
        ("hf://datasets/me/set@main/a.csv", None),
        ("a:b@c?sig=1", None),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert storage.shown(url) == str(File(url, 0)) == (shown or url)
    assert url not in repr(File(url, 0))
    assert str(File(url, 0, label="standard input")) == "standard input"


def test_the_command_shows_no_secret_of_a_bad_file_or_of_an_output(web, tmp_path):
    web.files["a.jsonl"] = b"not json\n"
    url = web.url.replace("//", "//me:HUSH@") + "/a.jsonl?sig=HUSH"
    assert "HUSH" not in cli_error("shuffle", url, "--out", tmp_path / "out")
    assert "HUSH" not in cli_error("shuffle", url, "--out", "nothing://me:HUSH@host/out")


def test_a_checkpoint_outlasts_the_signature_of_its_url(client, web):
    web.files["a.txt"] = b"a\nb\nc\nd\n"
    web.fault = lambda request: 403 if request.command == "HEAD" else None  # as S3 does
    first, second = (
        client.stream_from_files(name, f"{web.url}/a.txt?Signature={name}/=").loader(1, seed=1)
        for name in ("old", "new")
    )
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    assert list(second) == list(batches)
    second.load_state_dict(
        former_state([("=", 8)], window=9, window_rows=4, position=3) | {"seed": 1}
    )
    assert len(list(second)) == 1


@pytest.mark.parametrize("data", [b"", b"a\n"])
@pytest.mark.parametrize("lacks", ["has_ranges", "has_sizes", "HEAD"])
def test_a_server_needs_neither_ranges_nor_sizes_nor_head(web, lacks, data):
    web.files["a.txt"] = data
    setattr(web, lacks, False)
    web.fault = lambda request: 405 if request.command == lacks else None
    assert whole(listed(f"{web.url}/a.txt")) == data


@pytest.mark.parametrize("has_sizes", [True, False])
def test_without_ranges_a_file_is_downloaded_once_and_removed_later(
    web, tmp_path, monkeypatch, has_sizes
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    web.files["a.txt"], web.has_ranges, web.has_sizes = LARGE, False, has_sizes
    file = listed(f"{web.url}/a.txt")
    web.requests.clear()
    for start in (3 * MIB, 0, 2 * MIB, 5):
        assert downloads.read(file, start, start + 1000) == LARGE[start : start + 1000]
        file.check_unchanged()
    assert len(web.requests) == has_sizes
    assert pickle.loads(pickle.dumps(file)) == file
    del file
    assert list(tmp_path.iterdir()) == []


def test_the_command_and_a_loader_read_from_a_server_without_ranges(client, web, tmp_path):
    web.files["a.txt"], web.has_ranges = LARGE, False
    cli("shuffle", f"{web.url}/a.txt", "--out", tmp_path / "out", "--sort", "line")
    assert b"".join(path.read_bytes() for path in sorted((tmp_path / "out").iterdir())) == LARGE
    assert lines(client, f"{web.url}/a.txt") == LARGE.decode().split()


def test_an_archive_on_a_web_server_is_read(client, web):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("in/a.txt", "a\n")
    web.files["in.zip"] = data.getvalue()
    assert lines(client, f"zip://in::{web.url}/in.zip?sig=1") == ["a"]


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize(
    ("header", "new"),
    [("ETag", b"new\n"), ("Last-Modified", b"new\n"), ("X-None", b"longer\n"), ("X-None", b"")],
)
def test_a_file_on_the_web_that_has_changed_is_named(web, has_ranges, header, new):
    web.files["a.txt"], web.version_header, web.has_ranges = b"old\n", header, has_ranges
    file = listed(f"{web.url}/a.txt")
    web.files["a.txt"] = new
    for read in (whole, lambda file: downloads.read(file, 1, 2)):
        with pytest.raises(OSError, match=r"a\.txt has changed since it was listed"):
            read(file)


def test_a_file_of_any_other_store_is_checked_after_it_was_read(namespace):
    MemoryFileSystem().pipe(f"/{namespace}/a.txt", b"old\n")
    file = listed(f"memory://{namespace}")
    assert whole(file) == b"old\n"
    MemoryFileSystem().pipe(f"/{namespace}/a.txt", b"new\n")
    for read in (whole, File.check_unchanged):
        with pytest.raises(OSError, match=r"a\.txt has changed since it was listed"):
            read(file)


def test_a_local_file_is_checked_by_its_size_and_its_time(tmp_path):
    (path := tmp_path / "a.txt").write_text("old\n")
    os.utime(path, (1, 1))
    File.check_unchanged(file := listed(path))
    path.write_text("new\n")
    File.check_unchanged(File(str(path), 4))
    for stale in (file, File(str(path), 3)):
        with pytest.raises(OSError, match=r"a\.txt has changed since it was listed"):
            stale.check_unchanged()
