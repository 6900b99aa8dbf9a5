"""The real clients of Google Cloud Storage and of the Hugging Face Hub, against mocks."""

import os

from tests.engines.support import need

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
need("s3", "gcsfs", "huggingface_hub")

import io
import traceback

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shuffled.sources import listing
from tests.stores import FLAT_KEYS, Gcs, Hub


@pytest.fixture
def gcs(stack):
    return stack.enter_context(Gcs())


@pytest.fixture
def hub(stack):
    return stack.enter_context(Hub())


@pytest.fixture(params=["gcs", "hub"])
def store(request):
    return request.getfixturevalue(request.param)


def files_of(store, path=""):
    return [each.file for each in listing.list_files([f"{store.root}/{path}"], store.options).files]


def content(file):
    with file.open() as stream:
        return stream.read()


def lines(client, store, name, path=""):
    dataset = client.dataset_from_files(name, f"{store.root}/{path}", storage_options=store.options)
    return dataset.take(range(len(dataset)))["line"].to_pylist()


@pytest.mark.parametrize("path", ["", "data", "data/*.txt"])
def test_each_listing_sees_the_files_as_they_are_now(client, store, path):
    store.files |= {"data/a.txt": b"a\n", "data/b.txt": b"b\n"}
    assert lines(client, store, "first", path) == ["a", "b"]
    store.files = {"data/a.txt": b"longer\n", "data/c.txt": b"c\n"}
    assert lines(client, store, "second", path) == ["longer", "c"]


@pytest.mark.parametrize(("keys", "argument", "expected"), FLAT_KEYS)
def test_no_key_on_gcs_hides_another(gcs, keys, argument, expected):
    gcs.files |= keys
    found = [(file.name, content(file)) for file in files_of(gcs, argument)]
    assert found == [(f"gs://b/{key}", keys[key]) for key in expected]


def test_an_object_on_gcs_that_was_replaced_or_removed_is_named(gcs):
    gcs.files["a.txt"] = b"old\n"
    [file] = files_of(gcs)
    gcs.files["a.txt"] = b"new\n"
    with pytest.raises(OSError, match="gs://b/a.txt has changed since it was listed"):
        content(file)
    gcs.files.clear()
    with pytest.raises(FileNotFoundError, match="gs://b/a.txt"):
        content(file)


def test_the_hub_is_read_at_the_listed_commit_or_else_by_the_files_hashes(hub):
    hub.files |= {"a.txt": b"old\n", "b.txt": b"same\n"}
    edited, same = files_of(hub)
    hub.files["a.txt"] = b"new\n"
    assert content(edited) == b"old\n"
    hub.commits.clear()  # as when the history is squashed
    assert content(same) == b"same\n"
    with pytest.raises(OSError, match="set/a.txt has changed since it was listed"):
        content(edited)


def test_a_read_of_the_listed_version_needs_no_second_request(store):
    store.files["a.txt"] = b"a\n"
    [file] = files_of(store)
    store.requests.clear()
    file.check_unchanged()
    assert store.requests == []


def test_only_the_wanted_columns_are_downloaded(client, store):
    blobs = [np.random.default_rng(n).bytes(4000) for n in range(2000)]
    table = pa.table({"label": range(2000), "blob": blobs})
    pq.write_table(table, sink := io.BytesIO(), row_group_size=100)
    store.files["a.parquet"] = sink.getvalue()
    options = {"columns": ["label"], "storage_options": store.options}
    assert len(client.dataset_from_files("d", store.root, **options)) == 2000
    assert store.sent_bytes < sink.tell() / 10


def test_an_outage_only_delays_a_listing_or_a_read(store):
    store.files["a.txt"] = b"a\n"
    store.fail(503)
    [file] = files_of(store)
    store.fail(500)
    assert content(file) == b"a\n"


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_no_outage_and_shows_no_signature(store, status):
    store.files["a.txt"] = b"a\n"
    [file] = files_of(store)
    store.fault = lambda request: status if "?" in request.path else None
    with pytest.raises(OSError, match=r"a\.txt: .*check the credentials") as caught:
        content(file)
    assert "secret-of" not in "".join(traceback.format_exception(caught.value))


def test_the_inputs_that_are_advised_for_the_splits_of_a_data_set_work(client, hub):
    names = ["train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"]
    hub.files |= {f"data/{name}.txt": name.encode() for name in names} | {"README.md": b"About"}
    with pytest.raises(ValueError, match=rf"for train, pass '{hub.root}/data/train-\*\.txt'"):
        files_of(hub)
    assert lines(client, hub, "train", "data/train-*.txt") == names[:2]
