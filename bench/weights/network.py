"""Hosts as network namespaces on one bridge, whose links can be limited."""

import ctypes
import functools
import os
import socket
import socketserver
import subprocess
import threading
from pathlib import Path

HUB = "10.7.0.1"
LINK = "eth0"
_FILE_SERVER = HUB, 2049
_CLONE_NEWNET = 0x4000_0000


def _run(line):
    subprocess.run(line.split(), check=True)


@functools.cache
def start_hub():
    _run("ip link add hub up type bridge")
    _run(f"ip address add {HUB}/24 dev hub")
    server = socketserver.ThreadingTCPServer(_FILE_SERVER, _serve_file)
    threading.Thread(target=server.serve_forever, daemon=True).start()


def become_host(pipe, number):
    """For a worker, before it starts any thread that uses the network. The hub calls `plug`."""
    assert ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0, "no network namespace could be made"
    pipe.send(os.getpid())
    pipe.recv()
    _run("ip link set lo up")
    _run(f"ip address add 10.7.0.{10 + number}/24 dev {LINK}")
    _run(f"ip link set {LINK} up")
    os.environ["GLOO_SOCKET_IFNAME"] = LINK


def plug(pipe, number):
    _run(f"ip link add port{number} up master hub type veth peer name {LINK} netns {pipe.recv()}")
    pipe.send(None)


def limit(device, bits_per_s):
    """What leaves through a device."""
    _run(f"tc qdisc replace dev {device} root tbf rate {bits_per_s}bit burst 512kb latency 20ms")


def sent_bytes():
    """By all hosts and by the hub, with the headers of their packets. For the hub to call."""
    rows = map(str.split, Path("/proc/net/dev").read_text().replace(":", " ").splitlines()[2:])
    return sum(int(row[1 if row[0].startswith("port") else 9]) for row in rows)


def use_file_server(size_bytes, is_upload):
    """Moves as many bytes over this host's link as a file on a server at the hub would."""
    with socket.create_connection(_FILE_SERVER) as connection:
        connection.sendall(bytes([is_upload]) + size_bytes.to_bytes(8))
        _move(connection, size_bytes, is_upload)
        connection.recv(1)  # until the server has it all, and closes


def _serve_file(connection, *_):
    request = connection.recv(9, socket.MSG_WAITALL)
    _move(connection, int.from_bytes(request[1:]), not request[0])


def _move(connection, size_bytes, is_sender):
    buffer = memoryview(bytearray(1 << 20))
    while size_bytes:
        moved = (connection.send if is_sender else connection.recv_into)(buffer[:size_bytes])
        assert moved, "the file server's connection has ended"
        size_bytes -= moved
