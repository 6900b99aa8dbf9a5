"""Connections whose socket is lent to a thread, plain and under TLS."""

import asyncio
import os
import random
import signal
import socket
import ssl
import threading

import pytest
import trustme

from shuffled.base import threads
from shuffled.base.errors import CorruptionError, LinkError
from shuffled.base.tasks import run_now
from shuffled.base.units import MIB
from shuffled.net.blocking_socket import FileRange
from shuffled.net.byte_stream import ByteStream
from shuffled.net.connection import Connection
from shuffled.net.limiter import TransferLimiter
from shuffled.net.tls_stream import TlsStream
from shuffled.protocol import frames
from tests.support import noise

plain_only = pytest.mark.parametrize("ends", [ByteStream], indirect=True)


@pytest.fixture(params=[ByteStream, TlsStream])
async def ends(request):
    connect = asyncio.get_running_loop().connect_accepted_socket
    near, far = [(await connect(request.param, sock))[1] for sock in socket.socketpair()]
    if request.param is TlsStream:
        client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        (authority := trustme.CA()).configure_trust(client)
        authority.issue_cert("far").configure_cert(server)
        await asyncio.gather(near.shake_hands(client, "far", 10), far.shake_hands(server, None, 10))
    yield Connection(near), Connection(far)
    near.close()
    far.close()


async def receive(connection, size_bytes):
    await connection.receive_chunk([into := memoryview(bytearray(size_bytes))])
    return into


async def test_bytes_keep_their_order_whichever_end_is_on_a_thread(ends):
    (near, far), rng, data = ends, random.Random(0), memoryview(noise(MIB))
    sizes = [rng.randrange(1, 2 ** rng.randrange(1, 21)) for _ in range(150)]
    threads_used = set()

    async def send(connection, size):
        await connection.send(size)
        await connection.send_chunk([data[:1], data[1:size]][:size], "none")

    async def check(connection, size):
        threads_used.add(threading.current_thread().name)
        assert await connection.receive(int, 100) == size
        assert await receive(connection, size) == data[:size]

    async def each(connection, job):
        for size in sizes:
            await connection.off_loop(lambda c, size=size: job(c, size), rng.choice([0, MIB]))

    await asyncio.gather(each(near, send), each(far, check))
    assert threads_used == {"MainThread", "shuffled-transfer"}


@pytest.mark.parametrize(
    "job",
    [lambda c: receive(c, MIB), lambda c: c.send_chunk([bytes(16 * MIB)], "none")],
    ids=["receiving", "sending"],
)
async def test_a_thread_notices_a_frozen_peer(ends, job):
    near, _ = ends
    near.peer_timeout_s = 0.25
    with pytest.raises(LinkError, match=r"no answer for 0\.25 s"):
        await near.off_loop(job)
    assert near.stream.fell_silent


async def test_a_cancellation_wakes_a_waiting_thread(ends):
    near, far = ends
    waiting = asyncio.create_task(near.off_loop(lambda c: c.receive(int, 100, idle=True)))
    await asyncio.sleep(0.01)
    waiting.cancel()
    await asyncio.wait([waiting])
    with pytest.raises(LinkError, match="closed"):
        await far.receive(int, 100)


@plain_only
async def test_neither_the_caller_nor_the_peer_goes_on_while_a_cancelled_job_may_write(ends):
    (near, far), may_end = ends, threading.Event()

    async def job(_):
        may_end.wait(60)

    running = asyncio.create_task(near.off_loop(job))
    for _ in range(3):
        await asyncio.sleep(0.02)
        running.cancel()
    assert (running.done(), near.stream.is_open, far.stream.is_open) == (False, False, True)
    may_end.set()
    with pytest.raises(LinkError, match="closed"):
        await far.receive(int, 100)
    await asyncio.wait([running])
    assert running.cancelled()


@plain_only
async def test_without_a_free_thread_a_job_runs_on_the_loop(ends, monkeypatch):
    near, far = ends
    monkeypatch.setattr(threads, "MAX_THREADS", 0)
    monkeypatch.setattr(threads, "_pools", [threads._Pool()])
    sending = far.off_loop(lambda c: c.send_chunk([data], "none"))
    data = noise(4 * MIB)
    assert (await asyncio.gather(near.off_loop(lambda c: receive(c, 4 * MIB)), sending))[0] == data


@plain_only
async def test_a_file_that_is_short_or_gone_gives_a_mismatch_and_no_hang(ends, tmp_path):
    (near, far), data = ends, noise(MIB)
    (tmp_path / "whole").write_bytes(b"abc" + data)
    (tmp_path / "short").write_bytes(b"abc" + data[:1000])

    async def move(name):
        parts, checksum = [FileRange(tmp_path / name, 3, MIB)], lambda _: frames.xxh3([data])
        sending = far.off_loop(lambda c: c.send_chunk(parts, "none", checksum))
        return (await asyncio.gather(receive(near, MIB), sending, return_exceptions=True))[0]

    for name in ("short", "gone"):
        assert isinstance(await move(name), CorruptionError)
    assert await move("whole") == data


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
async def test_a_blocking_connection_works_on_any_thread_and_no_fork_can_end_it(ends):
    near, far = ends
    twin = near.blocking()
    if (child := os.fork()) == 0:
        try:
            twin.close()
        finally:
            os._exit(0)
    await asyncio.to_thread(os.waitpid, child, 0)
    await asyncio.to_thread(run_now, twin.send("there"))
    await far.send(await far.receive(str, 100) + " and back")
    assert run_now(twin.receive(str, 100)) == "there and back"
    twin.close()
    with pytest.raises(LinkError, match="closed"):
        await far.receive(int, 100)


@plain_only
async def test_signals_keep_no_blocking_connection_from_noticing_a_frozen_peer(ends):
    (twin := ends[0].blocking()).peer_timeout_s = 0.25
    main, has_ended = threading.get_ident(), threading.Event()
    handler = signal.signal(signal.SIGUSR1, lambda *_: None)

    def keep_signalling():
        for _ in range(500):
            if has_ended.wait(0.02):
                return True
            signal.pthread_kill(main, signal.SIGUSR1)
        return False

    signalling = asyncio.get_running_loop().run_in_executor(None, keep_signalling)
    with pytest.raises(LinkError, match="no answer"):
        run_now(twin.receive(int, 100))
    has_ended.set()
    was_first = await signalling
    signal.signal(signal.SIGUSR1, handler)
    assert was_first


async def test_small_transfers_do_not_overtake_a_large_one_that_waits_for_buffers():
    limiter, order = TransferLimiter(4), []

    async def transfer(name, size_bytes):
        async with limiter.take(ByteStream(), size_bytes):
            order.append(name)
            await asyncio.sleep(0)

    await asyncio.gather(*map(transfer, "abcd", (1, 4, 1, 0)))
    assert order == list("adbc")
