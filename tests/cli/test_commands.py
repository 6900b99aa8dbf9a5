import json
import os
import pty
import signal
import subprocess
import termios

import pytest

from shuffled.base.units import MIB
from tests.support import COMMAND, cli, cli_error, fill, free_port, noise


@pytest.fixture
def env(cluster, client, namespace):
    return {
        "SHUFFLED_REGISTRY": cluster.address,
        "SHUFFLED_TOKEN": cluster.token,
        "SHUFFLED_NAMESPACE": namespace,
    }


def test_the_demo_verifies_a_shuffle_before_and_after_a_crash():
    assert cli("demo").stdout.count("verified: each of 3,000,000 rows came once") == 2


def test_a_file_is_put_listed_fetched_and_removed(env, tmp_path):
    (tmp_path / "in").write_bytes(data := noise(3 * MIB))
    put = cli("put", "model\x1b[2J", tmp_path / "in", env=env)
    assert put.stderr == "put: 3.0 MiB of 3.0 MiB\n"
    listed = cli("ls", "mod", env=env).stdout.splitlines()[1]
    assert listed.split() == [r"model\x1b[2J", "block", "3.0", "MiB", "version", "1"]
    cli("get", "model\x1b[2J", tmp_path / "out", env=env)
    assert (tmp_path / "out").read_bytes() == data
    cli("rm", "model\x1b[2J", env=env)
    assert cli("ls", env=env).stdout == ""


def test_a_terminal_gets_a_progress_bar(env, tmp_path):
    (tmp_path / "in").write_bytes(bytes(MIB))
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [*COMMAND, "put", "f", tmp_path / "in"]
    subprocess.run(command, stderr=terminal, env={**os.environ, **env}, check=True)
    shown = os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert b"put: 100%|" in shown


def test_status_shows_nodes_and_data(env, client, namespace):
    shuffle = client.shuffle("half", maps=2, partitions=3, seed=0)
    shuffle.write(0, [])
    fill(client, "whole")
    client.put("b", b"12345")
    text = cli("status", env=env).stdout
    assert "1 of 2 maps written" in text
    assert all(node.incarnation in text for node in client.nodes())
    document = json.loads(cli("status", "--json", env=env).stdout)
    assert [node["name"] for node in document["nodes"]] == ["node-0", "node-1"]
    ours = [each for each in document["shuffles"] if each["namespace"] == namespace]
    assert [(each["name"], each["maps_written"]) for each in ours] == [("half", 1), ("whole", 4)]
    assert document["blocks"][0]["bytes"] == 5


def test_failures_are_one_line(env, tmp_path):
    assert "different tokens" in cli_error("ls", env={**env, "SHUFFLED_TOKEN": "wrong"})
    nobody = f"127.0.0.1:{free_port()}"
    assert nobody in cli_error("status", "--registry", nobody, "--timeout", 0)
    assert "No such file" in cli_error("put", "f", tmp_path / "absent", env=env)
    assert "has not been put" in cli_error("get", "f", tmp_path / "f", "--timeout", 0, env=env)
    assert "nothing is named 'f'" in cli_error("rm", "f", env=env)
    assert "--help" in cli_error("serve", "--bogus")
    assert "--memory must be a size" in cli_error("serve", env={"SHUFFLED_MEMORY": "lots"})
    assert list(tmp_path.iterdir()) == []


def test_a_token_file_may_come_from_any_editor(env, cluster, tmp_path):
    (tmp_path / "token").write_text(f"\ufeff{cluster.token}\r\n")
    done = cli("status", "--token-file", tmp_path / "token", env={**env, "SHUFFLED_TOKEN": "x"})
    assert "node-0" in done.stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_daemon_stops_cleanly(daemons, tmp_path, number):
    daemon = daemons.start("--memory", 0)
    fill(daemons.connect(daemon)).release()
    daemon.process.send_signal(number)
    assert daemon.process.wait(20) == 0
    assert [path.name for path in (tmp_path / "dir").iterdir()] == [
        f"registry-{daemon.port}.sqlite"
    ]
