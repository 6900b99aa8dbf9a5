"""A command that succeeded in a release writes the same rows in the same order for ever."""

import json
from pathlib import Path

import pytest

from tests.file_job import releases

WRITTEN = json.loads((Path(__file__).parents[1] / "fixtures/file-orders-0.1.0.json").read_text())


@pytest.mark.parametrize("memory", ["1GiB", "0"])
@pytest.mark.parametrize("command", releases.COMMANDS)
def test_the_files_are_those_of_0_1_0(command, memory, shuffle, set_limits):
    releases.write_inputs()
    set_limits(**releases.SMALL_PLAN, LEAST_WORKER_BYTES=8000)
    shuffle(f"{command} --memory {memory}")
    assert releases.digest("out") == WRITTEN[command]
