"""The checkout and the earlier releases, as copies of the package that a process can run."""

import dataclasses
import fcntl
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

RELEASES = {
    "0.1.0": "99d4becaf9d02161939a29fb0442ff59809015bc",
    "0.2.0": "0e157826415515fe796f8d2164abc9006bf440ae",
}

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]


@dataclasses.dataclass(frozen=True)
class Version:
    folder: Path

    def command(self, module="shuffled"):
        # These are variables and not flags, so that they also hold for a client's child node.
        path = os.pathsep.join(map(str, (self.folder, HERE, HERE.parent / "stored")))
        variables = [f"PYTHONPATH={path}", "PYTHONSAFEPATH=1"]
        return ["env", *variables, sys.executable, str(HERE / "start.py"), str(self.folder), module]


def install(release, parent):
    """Installs a release below `parent`, once for all processes that ask for it there."""
    commit, target = RELEASES[release], parent / f"shuffled-{release}"
    if not _is_in_history(commit):
        pytest.skip(f"this checkout has no git history with {commit[:7]}, the commit of {release}")
    with (parent / f"shuffled-{release}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=parent) as scratch:
                _build(commit, Path(scratch)).rename(target)
    return Version(target)


def _is_in_history(commit):
    if not (CHECKOUT / ".git").exists():
        return False
    # Only a missing commit gives 1. Any other failure of git must not pass as a skip.
    done = _run("git", "rev-parse", "--quiet", "--verify", f"{commit}^{{commit}}", allowed=(0, 1))
    return done.returncode == 0


def _build(commit, scratch):
    archive, built = scratch / "source.tar", scratch / "built"
    _run("git", "archive", "--prefix=source/", f"--output={archive}", commit)
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    _run(*pip, "install", "--no-deps", "--target", built, archive)
    return built


def _run(*command, allowed=(0,)):
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode in allowed, done.stdout + done.stderr
    return done
