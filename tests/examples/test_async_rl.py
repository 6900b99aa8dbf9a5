"""`examples/async_rl.py`, in one run that loses a generator, and later both trainers."""

from tests.engines.support import need

need("torch")

from importlib.util import find_spec

import pytest

if not all(map(find_spec, ["torch", "transformers"])):
    pytest.skip("needs PyTorch and Transformers", allow_module_level=True)

import json
import signal
import subprocess

import numpy as np

from tests.engines.torch.launch import on_daemons
from tests.examples.support import python, torchrun
from tests.support import eventually

pytestmark = pytest.mark.timeout(400)

ROLES = "tests/examples/async_rl_roles.py"
STEPS, PROMPTS = 40, 160
CHECKPOINT, LAST_STEP = 10, 17  # of the trainers that are killed
PUTS_BEFORE_DEATH = 3


def events(folder, names, event):
    """Return the notes of the processes with such names, one process after the other."""
    lines = [
        line
        for path in sorted(folder.glob(f"{names}-*.jsonl"))
        for line in path.read_text().split("\n")[:-1]
    ]
    return [each for each in map(json.loads, lines) if each["event"] == event]


def steps(folder, name):
    """Return the items of each step, with those of all ranks joined."""
    found = {}
    for each in events(folder, name, "train"):
        found.setdefault(each["step"], []).extend(map(tuple, each["items"]))
    return found


def weights(folder, names, event):
    return [(each["version"], each["weights"]) for each in events(folder, names, event)]


def test_the_reward_rises_and_each_prompt_counts_once_whoever_is_killed(
    cluster, client, namespace, stack, tmp_path, monkeypatch
):
    for name, value in on_daemons(cluster, namespace).items():
        monkeypatch.setenv(name, value)

    def start(job):
        stack.callback((process := stack.enter_context(subprocess.Popen(**job))).kill)
        return process

    def generator(name, index, death=0):
        return start(
            python("-m", "tests.examples.async_rl_roles", tmp_path, name, death, "generate", index)
        )

    def loaded(name):
        return weights(tmp_path, name, "load")

    def versions_since(name, count):
        return [version for version, _ in loaded(name)[count:]]

    doomed = generator("generator-killed", 1, PUTS_BEFORE_DEATH)
    generators = {"generator-steady": generator("generator-steady", 0)}
    trainers = start(torchrun(2, ROLES, tmp_path, "first", LAST_STEP, "train"))
    assert doomed.wait(200) % 256 == -signal.SIGKILL % 256
    generators["generator-restarted"] = generator("generator-restarted", 1)
    assert trainers.wait(200) != 0
    first = steps(tmp_path, "first")
    assert list(first) == list(range(1, LAST_STEP + 1))
    assert max(loaded("generator-*"))[0] > CHECKPOINT

    loads_before = {name: len(loaded(name)) for name in generators}
    trainer = start(torchrun(1, ROLES, tmp_path, "resumed", 0, "train"))
    eventually(
        lambda: all(CHECKPOINT in versions_since(*each) for each in loads_before.items()), 100
    )
    (tmp_path / "went-back").touch()
    assert [each.wait(200) for each in (trainer, *generators.values())] == [0, 0, 0]

    # The generators had the trainers' weights, rounded to bfloat16, and went back with them.
    published = [weights(tmp_path, name, "publish") for name in ("first", "resumed")]
    assert published[1][0] == published[0][CHECKPOINT]
    assert set(loaded("generator-*")) <= {*published[0], *published[1]}
    for name in generators:
        assert loaded(name)[-1] == published[1][-1]

    # The steps since the checkpoint came again as they were, and each prompt counted once.
    resumed = steps(tmp_path, "resumed")
    assert list(resumed) == list(range(CHECKPOINT + 1, STEPS + 1))
    assert all(resumed[step] == first[step] for step in range(CHECKPOINT + 1, LAST_STEP + 1))
    trained = [item for items in (first | resumed).values() for item in items]
    assert sorted(key for key, _, _ in trained) == list(range(PROMPTS))

    # No rollout was lost or sampled in vain, other than those that the trainers discarded.
    puts, discards = events(tmp_path, "generator-*", "put"), events(tmp_path, "*", "discard")
    assert all(each["is_new"] for each in puts)
    assert set(trained) <= {tuple(each["item"]) for each in puts}
    assert len(puts) == len(trained) + sum(each["count"] for each in discards)
    assert any(each["count"] for each in discards if each.get("after") == CHECKPOINT)

    rewards = [
        [each["reward"] for each in events(tmp_path, name, "train")]
        for name in ("first", "resumed")
    ]
    assert np.mean(rewards[0][:5]) < 0.35 < 0.65 < np.mean(rewards[1][-5:])
