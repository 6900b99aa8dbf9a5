"""Where macOS differs from Linux, as far as that can be imitated here."""

import contextlib
import resource
import socket

import psutil

from shuffled.cli import serve
from shuffled.registry.journals.sqlite import JournalFile

OPEN_MAX = 10_240


def test_the_descriptor_limit_rises_under_a_hard_limit_that_is_not_really_infinite(monkeypatch):
    limits = [(256, resource.RLIM_INFINITY)]

    def set_limit(_, wanted):
        if not 0 <= wanted[0] <= OPEN_MAX:
            raise ValueError("current limit exceeds maximum limit")
        limits.append(wanted)

    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", set_limit)
    serve._allow_descriptors(100_000)
    assert OPEN_MAX / 2 < limits[-1][0] <= OPEN_MAX


def test_the_keepalive_time_is_set_under_its_other_name(cluster, monkeypatch):
    option = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE
    monkeypatch.delattr(socket, "TCP_KEEPIDLE", raising=False)
    monkeypatch.setattr(socket, "TCP_KEEPALIVE", option, raising=False)
    port = int(cluster.address.rpartition(":")[2])
    before = {each.fd for each in psutil.Process().net_connections()}
    with cluster.connect() as client:
        client.list()
        opened = [each for each in psutil.Process().net_connections() if each.fd not in before]
        descriptor = next(each.fd for each in opened if each.raddr and each.raddr.port == port)
        with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy:
            assert copy.getsockopt(socket.IPPROTO_TCP, option) == 30


def test_the_journal_asks_for_a_sync_that_passes_the_drives_cache(tmp_path):
    with contextlib.closing(JournalFile(tmp_path / "journal")) as journal:
        assert journal._db.execute("PRAGMA fullfsync").fetchone() == (1,)
