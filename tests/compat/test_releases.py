"""The other tests of this folder mean something only if each process runs the code it should."""

import subprocess
from pathlib import Path

import pytest

from tests.compat.releases import CHECKOUT, Version
from tests.compat.support import AGES


@pytest.mark.parametrize("age", AGES)
def test_a_client_loads_every_module_from_its_own_version(versions, programs, age):
    package = versions[age].folder.resolve() / "shuffled"
    files = programs[age].call(None, "loaded_files")
    assert len(files) > 1
    assert [file for file in files if not Path(file).is_relative_to(package)] == []
    assert (package == CHECKOUT / "shuffled") == (age == "new")


def test_a_process_that_would_fall_back_to_another_copy_does_not_start(tmp_path):
    command = [*Version(tmp_path).command(), "--version"]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"and not from {tmp_path}" in done.stderr
