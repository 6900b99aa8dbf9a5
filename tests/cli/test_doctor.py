import shutil
import signal

from tests.limits import command_with
from tests.support import TOKEN, cli, free_port


def doctor(address, token=TOKEN):
    done = cli(
        "doctor", "--registry", address, "--timeout", 1, check=False, env={"SHUFFLED_TOKEN": token}
    )
    assert done.returncode == ("FAULT" in done.stdout)
    return done.stdout


def test_a_healthy_cluster_has_no_faults(cluster):
    report = doctor(cluster.address, cluster.token)
    subjects = [line.split()[1] for line in report.splitlines()]
    assert (
        " ".join(subjects) == "registry access version nodes disk disk route memory memory faults"
    )


def test_an_absent_registry_a_wrong_token_and_a_lack_of_nodes_are_named(daemons):
    assert "--registry" in doctor(f"127.0.0.1:{free_port()}")
    registry = daemons.start("--registry-only")
    assert "SHUFFLED_TOKEN" in doctor(registry.address, "wrong")
    assert f"shuffled serve --join {registry.address}" in doctor(registry.address)


def test_a_bad_disk_a_bad_route_and_another_release_are_named(daemons, tmp_path):
    registry = daemons.start("--name", "sound")
    join = ["--join", registry.address, "--name"]
    daemons.start(*join, "diskless", "--dir", tmp_path / "gone")
    shutil.rmtree(tmp_path / "gone")
    daemons.start(*join, "hidden", "--advertise", f"127.0.0.1:{free_port()}")
    daemons.start(*join, "older", command=command_with(VERSION="0.0.1"))
    lost = daemons.start(*join, "lost")
    daemons.connect(registry, node="lost").put("model", 1)
    lost.process.send_signal(signal.SIGINT)
    lost.process.wait()
    faults = [line for line in doctor(registry.address).splitlines() if line.startswith("FAULT")]
    assert [line.split()[1] for line in faults] == ["disk", "version", "route", "data"]
    assert "'diskless'" in faults[0]
    assert "runs 0.0.1" in faults[1]
    assert "from node 'diskless', node 'older', node 'sound', this machine" in faults[2]
    assert "block 'model'" in faults[3]
