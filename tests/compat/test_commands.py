"""The commands of one version, against daemons of the other."""

import json
import os
import subprocess

import pytest

from tests.compat.support import AGES, OTHER, describe, write_in_turns
from tests.support import TOKEN, noise


@pytest.mark.parametrize("age", AGES, ids="{}-commands".format)
def test_the_commands_of_one_version_operate_the_daemons_of_the_other(
    versions, start, connect, namespace, tmp_path, age
):
    registry = start(OTHER[age], "--name", "staying")
    leaving = start(OTHER[age], "--join", registry.address, "--name", "leaving")
    user = connect(OTHER[age], registry, node="leaving")
    shuffle = write_in_turns([user], describe("arrow", "keyed"))
    dataset = write_in_turns([user], describe("numpy", "dataset", replicas=2))
    names = sorted([shuffle["name"], dataset["name"], "file"])

    def run(*arguments, check=True):
        options = ["--registry", registry.address, "--namespace", namespace, "--timeout", "30"]
        command = [*versions[age].command(), *map(str, arguments), *options]
        env = {**os.environ, "SHUFFLED_TOKEN": TOKEN}
        done = subprocess.run(command, capture_output=True, text=True, env=env)
        assert "Traceback" not in done.stderr, done.stderr
        assert not check or done.returncode == 0, done.stderr
        return done

    source, copy = tmp_path / "source", tmp_path / "copy"
    source.write_bytes(noise(1_000_000))
    run("put", "file", source, "--replicas", 2)
    user.on_client("get_file", "file", str(copy))
    assert copy.read_bytes() == source.read_bytes()
    _heading, *lines = run("ls").stdout.splitlines()
    assert [line.split()[0] for line in lines] == names

    text = run("status").stdout
    assert [name for name in [*names, "staying", "leaving"] if name not in text] == []
    report = json.loads(run("status", "--json").stdout)
    assert sorted(node["name"] for node in report["nodes"]) == ["leaving", "staying"]
    assert [item["maps_written"] for item in report["shuffles"]] == [shuffle["outputs"]]
    assert [item["shards_written"] for item in report["datasets"]] == [dataset["outputs"]]
    assert [item["version"] for item in report["blocks"]] == [1]

    doctor = run("doctor", check=False)
    findings = [tuple(line.split()[:2]) for line in doctor.stdout.splitlines()]
    faults = {subject for verdict, subject in findings if verdict == "FAULT"}
    assert faults <= {"version"}, doctor.stdout
    assert doctor.returncode == bool(faults), doctor.stderr
    assert {("ok", "registry"), ("ok", "disk"), ("ok", "route")} <= set(findings), doctor.stdout

    run("rm", dataset["name"])
    run("rm", "file")
    assert user.on_client("list") == [shuffle["name"]]

    source.write_bytes(noise(1_000_000, seed=1))
    user.on_client("put_file", "theirs", str(source))
    before = user.verify(shuffle)
    run("drain", "leaving")
    leaving.kill()
    assert user.verify(shuffle) == before
    run("get", "theirs", copy)
    assert copy.read_bytes() == source.read_bytes()
