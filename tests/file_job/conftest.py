import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import click
import pandas  # noqa: F401 (the command would keep it from being imported later)
import pytest

from shuffled.cli import commands, console


class Done(NamedTuple):
    files: list[Path]
    summary: str
    notes: str


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def shuffle(capsys, monkeypatch):
    """Runs the command in this process."""
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])  # the command adds to it
    monkeypatch.setenv("ARROW_DEFAULT_MEMORY_POOL", "system")  # and would leave this set

    def run(arguments="in", out="out"):
        commands.main(["shuffle", *shlex.split(arguments), "--out", out], standalone_mode=False)
        printed = capsys.readouterr()
        notes = [line for line in printed.err.splitlines() if not line.endswith(" tasks")]
        files = sorted(path for path in Path(out).rglob("*") if path.is_file())
        return Done(files, printed.out, "\n".join(notes))

    return run


@pytest.fixture
def refusal(shuffle):
    """The message of a command that must fail, and leave nothing behind."""

    def run(arguments="in", out="new/out"):
        before = set(Path().rglob("*"))
        with pytest.raises((*console.EXPECTED, click.UsageError)) as caught:
            shuffle(arguments, out)
        assert set(Path().rglob("*")) == before
        error = caught.value
        return (
            error.format_message()
            if isinstance(error, click.UsageError)
            else console.describe(error)
        )

    return run
