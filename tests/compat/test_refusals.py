"""A process of an earlier release is refused, and the refusal says what to do."""

import os
import re
import subprocess

import pytest

from shuffled import __version__
from tests.compat.releases import RELEASES
from tests.support import COMMAND, TOKEN, eventually

OLD = re.escape("shuffled 0.2.0 or earlier (protocol 1)")
NEW = re.escape(f"shuffled {__version__} (protocol 2)")
STEP = "install the same release on both.* turn on --persist .* stop everything, and start"
REFUSES_OLD = f"the daemon runs {NEW} and the caller {OLD}.*{STEP}"
REFUSES_NEW = f"the daemon runs {OLD} and the caller {NEW}.*{STEP}"


@pytest.fixture(params=RELEASES)
def old(request, install_release):
    return install_release(request.param).command()


def run(command, *arguments):
    env = {**os.environ, "SHUFFLED_TOKEN": TOKEN}
    return subprocess.run([*command, *arguments], env=env, capture_output=True, timeout=60)


def refusal_of(command, role, registry, folder):
    arguments = ["status", "--registry", registry.address]
    if role == "node":
        arguments = ["serve", "--join", registry.address, "--listen", "127.0.0.1:0"]
        arguments += ["--dir", folder]
    done = run(command, *arguments)
    assert done.returncode != 0
    assert b"Traceback" not in done.stderr
    return done.stderr.decode()


@pytest.mark.parametrize("role", ["client", "node"])
def test_an_old_client_or_node_and_the_new_registry_both_say_why(daemons, old, role, tmp_path):
    registry = daemons.start("--registry-only")
    assert re.search(REFUSES_OLD, refusal_of(old, role, registry, tmp_path))
    assert re.search(f"refused 127.0.0.1: {REFUSES_OLD}", registry.log.read_text())
    assert daemons.connect(registry).nodes() == []


@pytest.mark.parametrize("role", ["client", "node"])
def test_a_new_client_or_node_says_why_an_old_registry_is_of_no_use(daemons, old, role, tmp_path):
    registry = daemons.start("--registry-only", command=old)
    assert re.search(REFUSES_NEW, refusal_of(COMMAND, role, registry, tmp_path))


def test_the_doctor_blames_the_release_and_not_the_address(daemons, old):
    registry = daemons.start("--registry-only", command=old)
    report = run(COMMAND, "doctor", "--registry", registry.address).stdout.decode()
    assert re.search(f"FAULT version .*{REFUSES_NEW}", report)


def test_a_registry_that_was_upgraded_alone_can_go_back_with_no_loss(
    daemons, install_release, tmp_path
):
    old = install_release("0.2.0").command()
    registry = daemons.start("--registry-only", command=old)
    node = daemons.start("--join", registry.address, command=old)
    (sent := tmp_path / "sent").write_text("only in the node's memory")
    assert run(old, "put", "note", sent, "--registry", registry.address).returncode == 0

    same_place = "--registry-only", "--listen", registry.address
    registry.kill()
    upgraded = daemons.start(*same_place)
    for log in (upgraded.log, node.log):
        eventually(lambda log=log: re.search(REFUSES_OLD, log.read_text()), 30)
    upgraded.kill()
    daemons.start(*same_place, command=old)
    done = run(old, "get", "note", tmp_path / "back", "--registry", registry.address)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "back").read_text() == sent.read_text()
