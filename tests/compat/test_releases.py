"""The other tests of this folder mean something only if each process runs the code it should."""

import subprocess

from tests.compat.releases import CHECKOUT, Version


def test_a_process_that_would_fall_back_to_another_copy_does_not_start(tmp_path):
    command = [*Version(tmp_path).command(), "--version"]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"and not from {tmp_path}" in done.stderr
