"""Wherever a command reads the rows that it read in a release, it writes them in that order."""

import json
from pathlib import Path

import pytest

from tests.file_job import releases

WRITTEN = json.loads((Path(__file__).parents[1] / "fixtures/file-orders-0.1.0.json").read_text())
# Release 0.1.0 took describing files for data, and dropped Hive keys. These get the same rows.
SAME_ROWS = {
    "text --seed 7": "text/README.txt text --seed 7",
    "text/*/*.txt text --seed 0 --partitions 1": (
        "text/*/*.txt text/README.txt text --seed 0 --partitions 1"
    ),
    "described --seed 7": "described/metadata.json described --seed 7",
    "hive --seed 7": "hive --seed 7 --no-hive",
}


@pytest.mark.parametrize("memory", ["1GiB", "0"])
@pytest.mark.parametrize("command", releases.COMMANDS)
def test_the_files_are_those_of_0_1_0(command, memory, shuffle, set_limits):
    releases.write_inputs()
    set_limits(**releases.SMALL_PLAN, LEAST_WORKER_BYTES=8000)
    shuffle(f"{SAME_ROWS.get(command, command)} --memory {memory}")
    assert releases.digest("out") == WRITTEN[command]
