"""Datasets from files, streams and weights, beside a release that has none of them."""

import pytest

from tests.compat.support import fails_with
from tests.loader.corpora import write_jsonl, write_parquet


@pytest.fixture
def folder(tmp_path):
    return str(write_parquet(tmp_path / "data", [20, 30]))


def test_an_old_client_and_node_serve_datasets_from_files_and_leave_streams_alone(
    start, connect, folder, tmp_path
):
    registry = start("new", "--registry-only")
    start("old", "--join", registry.address)
    old, new = connect("old", registry), connect("new", registry)
    lines = write_jsonl(tmp_path / "lines" / "a.jsonl", [{"id": n} for n in range(50)])
    for name, path in {"parquet": folder, "lines": str(lines)}.items():
        order = new.from_files("dataset", name, path)
        assert sorted(order) == list(range(50))
        assert old.epoch_of(name) == order

    assert sorted(new.from_files("stream", "web", folder)) == list(range(50))
    for call in (old.epoch_of, old.create_dataset, lambda name: old.on_client("put", name, 1)):
        with fails_with("ConflictError", "stream"):
            call("web")
    assert sorted(old.on_client("list")) == ["lines", "parquet", "web"]
    old.on_client("delete", "web")
    old.create_dataset("web")


def test_an_old_registry_refuses_both_calls_and_is_named(start, connect, folder):
    user = connect("new", registry := start("old"))
    for kind in ("dataset", "stream"):
        with fails_with(r"\w+Error", rf"registry.*{registry.port}.*0\.2\.0"):
            user.from_files(kind, "files", folder)
    assert user.on_client("list") == []


def test_an_old_client_sees_weights_as_a_taken_name_and_an_old_registry_refuses_them(
    start, connect
):
    registry = start("new")
    old, new = connect("old", registry), connect("new", registry)
    new.open_weights("policy")
    for call in (old.create_dataset, lambda name: old.on_client("put", name, 1)):
        with fails_with("ConflictError", "weights"):
            call("policy")
    assert old.on_client("list") == ["policy"]
    with fails_with(r"\w+Error", r"registry.*0\.2\.0"):
        connect("new", start("old")).open_weights("policy")
