import concurrent.futures
import os
import pty
import signal
import subprocess
import sys
import termios

import numpy as np

from shuffled.cli import console
from tests.support import COMMAND, TOKEN, cli_error


def test_a_terminal_follows_the_cluster_through_a_restart_of_its_registry(daemons, stack):
    registry = daemons.start()
    client = daemons.connect(registry)
    shuffle = client.shuffle("s\x1b[2J", maps=2, partitions=4)
    shuffle.write(0, {"x": np.arange(10)}, partition_ids=[0, 2, 2, 2, 2, 2, 2, 2, 2, 3])
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (30, 160))
    stack.callback(os.close, screen)
    env = {**os.environ, "SHUFFLED_TOKEN": TOKEN, "PYTHONIOENCODING": "utf-8", "COLUMNS": "160"}
    hasty = "import shuffled.cli.status, shuffled.cli as c; c.status._REFRESH_S = 0.1; c.main()"
    command = [sys.executable, "-c", hasty, "status", "--watch", "--timeout", "5"]
    command += ["--registry", registry.address]
    watch = stack.enter_context(subprocess.Popen(command, stdout=terminal, env=env))
    stack.callback(watch.kill)
    os.close(terminal)

    def frame_with(text):
        shown = b""
        while not (
            found := [each for each in shown.split(b"\x1b[J")[:-1] if text.encode() in each]
        ):
            shown += os.read(screen, 65536)
        return found[0].decode()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        got = pool.submit(client.get, "model")
        frame = frame_with("'model' in namespace 'default'")
        client.put("model", b"")
        assert got.result() == b""
    for text in (r"s\x1b[2J", "map 1 not written", "[▁ █▁]", "partition 2 has 64 B, 3.2 times"):
        assert text in frame
    assert f"pid {os.getpid()} of " in frame
    assert client.nodes()[0].incarnation in frame
    registry.kill()
    frame_with("cannot reach the registry")
    registry.restart()
    frame_with("the registry restarted")
    watch.send_signal(signal.SIGINT)
    assert watch.wait() == 130


def test_a_job_does_not_stay_for_a_watcher(daemons, stack):
    registry = daemons.start("--registry-only")
    command = [*COMMAND, "status", "--watch", "--registry", registry.address]
    env = {**os.environ, "SHUFFLED_TOKEN": TOKEN}
    watch = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, env=env))
    stack.callback(watch.kill)
    assert watch.stdout.readline() == b"problem: no node takes writes\n"
    with daemons.connect(registry, serve=True, timeout=3600) as job:
        job.put("the last copy", b"")


def test_a_small_screen_has_some_of_each_section():
    sections = [[f"node {number}" for number in range(100)], ["a long line of data"], ["event"]]
    assert console.fit(sections, 17, 9) == [
        *("node 0", "node 1", "(98 more lines)", ""),
        *("a long line of", "      data", ""),
        "event",
    ]


def test_watching_is_not_json(cluster):
    env = {"SHUFFLED_REGISTRY": cluster.address, "SHUFFLED_TOKEN": cluster.token}
    assert "choose one" in cli_error("status", "--watch", "--json", env=env)
