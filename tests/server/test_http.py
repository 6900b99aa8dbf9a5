"""`/v1`, and who may call it."""

import contextlib
import http.client
import json
import socket
import ssl
import urllib.parse

import psutil
import pytest

from shuffled.base.units import MIB
from tests.limits import command_with
from tests.net.test_tls import flags, issue
from tests.support import cli, eventually, fill, fill_dataset, free_port, noise, python, status
from tests.web import Site

GUARDED = ["/", "/page.json", "/metrics", "/v1/nodes", "/v1/blocks", "/v1/blocks/b"]


@pytest.fixture
def site(cluster):
    return Site(cluster.address, cluster.token)


@pytest.fixture
def path_of(namespace):
    def path(name):
        quoted = urllib.parse.quote(name, safe="", errors="surrogatepass")
        return f"/v1/blocks/{quoted}?namespace={namespace}"

    return path


def test_the_lists_are_those_of_the_status_command(cluster, client, namespace, site):
    fill(client, 'a"b', replicas=2)
    client.dataset("train", shards=3).write(0, {})
    client.put("b", b"12345")
    eventually(lambda: sum(node.usage.copies for node in status(client)) == 10)
    env = {"SHUFFLED_REGISTRY": cluster.address, "SHUFFLED_TOKEN": cluster.token}
    document = json.loads(cli("status", "--json", env=env).stdout)
    assert list(document) == ["nodes", "namespaces", "shuffles", "datasets", "blocks", "queues"]
    for key, items in document.items():
        assert site.json(f"/v1/{key}") == {key: items}
    [dataset] = document["datasets"]
    assert dataset.pop("bytes") > 0
    assert dataset == {
        "namespace": namespace,
        "name": "train",
        "shards": 3,
        "shards_written": 1,
        "shards_lost": 0,
        "shards_unavailable": 0,
        "replicas": 1,
        "shards_short_of_replicas": 0,
        "aborted": None,
    }


def test_only_the_probes_answer_without_the_token(cluster, client):
    node = f"127.0.0.1:{client.nodes()[0].port}"
    for token in (None, "wrong", cluster.token[:-1], "é"):
        assert {Site(cluster.address, token).get(path).status for path in GUARDED} == {401}
        assert Site(node, token).get("/metrics").status == 401
        assert Site(node, token).get("/readyz").status == 200
    assert b"node-0" not in Site(cluster.address, None).get("/").body
    assert Site(node, cluster.token).get("/v1/nodes").status == 404


def test_nothing_but_get_and_head_is_answered(client, site, path_of):
    client.put("b", b"data")
    methods = ("PUT", "POST", "DELETE", "OPTIONS")
    assert {site.get(path_of("b"), method=method).status for method in methods} == {405}
    head = site.get(path_of("b"), method="HEAD")
    assert (head.status, head.headers["Content-Length"], head.body) == (200, "4", b"")
    assert site.get(path_of("b"), {"Range": "bytes=1-2"}, "HEAD").status == 200


def test_without_a_token_other_names_and_other_origins_are_refused(daemons):
    daemon = daemons.start("--insecure", env={"SHUFFLED_TOKEN": ""})
    daemons.connect(daemon, token="").put("b", b"data")
    site = Site(daemon.address, None)
    for host in ("127.0.0.1", "localhost:1", "[::1]:7733"):
        assert {site.get(path, {"Host": host}).status for path in GUARDED} == {200}
    for headers in (
        {"Host": "other.test"},
        {"Host": "localhost.other.test:7733"},
        {"Host": "127.0.0.1.other.test"},
        {"Origin": "http://localhost:1"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        assert {site.get(path, headers).status for path in GUARDED} == {403}
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert [site.get(path, link).status for path in ("/", "/v1/blocks/b")] == [200, 403]


@pytest.mark.parametrize("name", ["a/../b//", "..", "<script>", 'a"b?#%2F+ ', "\n模型\ud800"])
def test_a_block_of_any_name_is_fetched_as_an_attachment(client, site, path_of, name):
    client.put(name, b"<html>")
    reply = site.get(path_of(name))
    assert (reply.status, reply.body) == (200, b"<html>")
    assert reply.headers["Content-Type"] == "application/octet-stream"
    assert reply.headers["Content-Disposition"] == "attachment"
    assert name in [block["name"] for block in site.json("/v1/blocks")["blocks"]]


def test_ranges_give_exactly_their_bytes(client, site, path_of):
    client.put("b", data := noise(size := 3 * MIB + 5))
    for asked, first, last in [
        ("0-0", 0, 0),
        (f"{MIB - 1}-{2 * MIB}", MIB - 1, 2 * MIB),
        ("7-", 7, size - 1),
        ("-5", size - 5, size - 1),
        (f"-{2 * size}", 0, size - 1),
        (f"{size - 1}-{10**19}", size - 1, size - 1),
    ]:
        reply = site.get(path_of("b"), {"Range": f"bytes={asked}"})
        assert reply.headers["Content-Range"] == f"bytes {first}-{last}/{size}"
        assert (reply.status, reply.body) == (206, data[first : last + 1])
    for outside in (f"bytes={size}-", "bytes=-0"):
        reply = site.get(path_of("b"), {"Range": outside})
        assert (reply.status, reply.headers["Content-Range"]) == (416, f"bytes */{size}")
    for ignored in ("bytes=0-1,5-6", "bytes=5-1", "bytes=-", "rows=0-1"):
        reply = site.get(path_of("b"), {"Range": ignored})
        assert (reply.status, reply.body) == (200, data)
    client.put("empty", b"")
    assert site.get(path_of("empty"))[::2] == (200, b"")


def test_the_etag_keeps_a_resumed_download_from_mixing_versions(client, site, path_of):
    client.put("b", b"first")
    etag = site.get(path := path_of("b")).headers["ETag"]
    resume = {"Range": "bytes=2-", "If-Range": etag}
    assert site.get(path, resume).body == b"rst"
    assert site.get(path, {"If-None-Match": etag}).status == 304
    assert site.get(path, {"If-Match": etag}).status == 200
    assert site.get(path, {"If-Match": f"W/{etag}"}).status == 412
    client.put("b", b"second", overwrite=True)
    assert site.get(path, resume)[::2] == (200, b"second")
    assert site.get(path, {"If-None-Match": etag}).status == 200
    assert site.get(path, {"If-Match": etag}).status == 412


def test_what_is_no_file_is_refused_with_the_reason(client, site, path_of):
    client.put("value", {"a": 1})
    fill_dataset(client, "rows", sizes=[1])
    for path, code, reason in [
        (path_of("absent"), 404, b"has no block 'absent'"),
        (path_of("rows"), 404, b"has no block 'rows'"),
        (path_of("value"), 409, b"is a Python value"),
        (path_of("x" * 1025), 400, b"1024 characters"),
        ("/v1/blocks/%ff", 400, b"can't decode"),
    ]:
        reply = site.get(path)
        assert (reply.status, reason in reply.body) == (code, True), reply.body


def test_a_download_that_has_begun_outlasts_an_overwrite(client, site, path_of):
    client.put("b", data := noise(MIB + 1) * 40)
    with site.open(path_of("b")) as response:
        client.put("b", b"newer", overwrite=True)
        assert site.get(path_of("b")).body == b"newer"
        assert response.read() == data
    eventually(lambda: sum(node.usage.copies for node in status(client)) == 1)


def test_a_relayed_download_under_tls_takes_bounded_memory(daemons, tmp_path):
    files = issue(tmp_path / "tls")
    registry = daemons.start("--registry-only", *flags(files))
    nowhere = f"127.0.0.1:{free_port()}"
    daemons.start("--join", registry.address, "--advertise", nowhere, *flags(files))
    daemons.connect(registry, tls_ca=files["tls_ca"]).put("b", (piece := noise(MIB + 1)) * 64)
    context = ssl.create_default_context(cafile=files["tls_ca"])
    context.check_hostname = False
    site, memory = Site(registry.address, context=context), psutil.Process(registry.pid).memory_info
    assert b"use https" in Site(registry.address).get("/v1/blocks/b").body
    before, relayed = memory().rss, site.metrics()["relayed_bytes_total"]
    with site.open("/v1/blocks/b") as response:
        for _ in range(64):
            assert response.read(len(piece)) == piece
            assert memory().rss - before < 32 * MIB
        assert response.read() == b""
    assert site.metrics()["relayed_bytes_total"] - relayed > 64 * MIB


def test_a_download_goes_on_from_a_replica_and_else_breaks_off_visibly(new_cluster):
    cluster, client = new_cluster(2)
    client.put("safe", data := noise(40 * MIB), replicas=2)
    site = Site(cluster.address, cluster.token)
    first = Site(f"127.0.0.1:{client.nodes()[0].port}", cluster.token)
    before = first.metrics()["node_data_bytes_total:sent"]
    with site.open("/v1/blocks/safe") as safe:
        safe_start = safe.read(2 * MIB)
        source = cluster.nodes[0 if first.metrics()["node_data_bytes_total:sent"] > before else 1]
        with cluster.connect(node=source.name) as near:
            near.put("single", data)
        with site.open("/v1/blocks/single") as single:
            source.kill()
            assert safe_start + safe.read() == data
            with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
                single.read()
    reply = site.get("/v1/blocks/single")
    assert (reply.status, f"is lost, as node '{source.name}'" in reply.body.decode()) == (410, True)


def test_a_download_is_no_stranger_but_is_counted(daemons):
    daemon = daemons.start(command=command_with(MAX_DOWNLOADS=1, MAX_UNAUTHENTICATED=8))
    site = Site(daemon.address)
    daemons.connect(daemon).put("b", data := noise(40 * MIB))
    with site.open("/v1/blocks/b") as response, contextlib.ExitStack() as strangers:
        for _ in range(9):
            strangers.enter_context(socket.create_connection(("127.0.0.1", daemon.port)))
        refused = site.get("/v1/blocks/b")
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        assert response.read() == data
    eventually(lambda: site.get("/v1/blocks/b", method="HEAD").status == 200)


def test_a_download_that_stalls_is_cut(daemons):
    daemon = daemons.start(command=command_with(MAX_DOWNLOADS=1, MAX_PEER_TIMEOUT_S=3))
    site = Site(daemon.address)
    daemons.connect(daemon).put("b", noise(40 * MIB))
    with site.open("/v1/blocks/b") as stalled:
        eventually(lambda: site.get("/v1/blocks/b", method="HEAD").status == 200, 30)
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            stalled.read()


def test_a_stranger_cannot_fill_the_memory_with_headers(daemons):
    daemon = daemons.start()
    head = b"GET /healthz HTTP/1.1\r\n" + b"".join(b"H%d: %8000d\r\n" % (n, n) for n in range(9))
    answer = b""
    with socket.create_connection(("127.0.0.1", daemon.port)) as sock:
        with contextlib.suppress(ConnectionError):
            sock.sendall(head + b"Host: localhost\r\n\r\n")
            answer = sock.recv(100)
        assert answer == b""
    assert Site(daemon.address).get("/healthz").status == 200


def test_a_node_loads_the_http_libraries_only_when_it_is_asked():
    program = "import sys, shuffled.cli; print({'aiohttp', 'prometheus_client'} & {*sys.modules})"
    assert python(program) == "set()"
