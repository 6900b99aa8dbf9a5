"""Standard input and standard output, whose rows wait in temporary files."""

import contextlib
import dataclasses
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from shuffled.base.units import MIB
from shuffled.file_job.output import NewFile, OutputTarget
from shuffled.file_job.writing import PIPE
from shuffled.sources import inputs, storage
from shuffled.sources.formats import streams
from shuffled.sources.inputs import Inputs
from shuffled.sources.options import FormatOptions
from shuffled.sources.storage import File

_INPUT = "standard input"
_ADVICE = "the rows of a pipe wait there, so name a larger --dir"


class ClosedPipeError(Exception):
    """The program that reads standard output has closed it."""


@contextlib.contextmanager
def _folder(scratch: str | None) -> Iterator[Path]:
    if scratch:
        Path(scratch).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="shuffled-", dir=scratch) as folder:
        yield Path(folder).absolute()


@contextlib.contextmanager
def finding(
    arguments: Sequence[str], format_name: str | None, options: FormatOptions, scratch: str | None
) -> Iterator[Inputs]:
    """Find the input. Standard input is saved first, as a job may read its input several times."""
    if PIPE not in arguments:
        yield inputs.find(arguments, format_name, options)
        return
    if len(arguments) > 1:
        raise ValueError("standard input must be the only input: join the others to it with cat")
    with _folder(scratch) as folder:
        with storage.needing_room(folder.parent, _ADVICE), (folder / "input").open("wb") as copy:
            shutil.copyfileobj(sys.stdin.buffer, copy, MIB)
        format_name = format_name or _format_of(Path(copy.name))
        yield inputs.find([copy.name], format_name, options, label=_INPUT)


def _format_of(path: Path) -> str | None:
    """Recognize JSON Lines. Refuse what may be CSV, whose header would be shuffled as a line."""
    head, _ = streams.read_head(File(str(path), 0, label=_INPUT))
    lines = head.splitlines()[:20]
    with contextlib.suppress(ValueError, RecursionError, IndexError):
        if isinstance(json.loads(lines[0]), dict):
            return "jsonl"
    counts = ({line.count(sign) for line in lines} for sign in b",;\t|")
    if (
        len(lines) > 2
        and b"\0" not in head
        and any(len(each) == 1 and 0 not in each for each in counts)
    ):
        raise ValueError(f"{_INPUT} may be CSV: say what it is with --format csv, tsv or text")
    return None


@dataclasses.dataclass(frozen=True)
class PipeTarget(OutputTarget):
    """This target keeps each file until all those before it have gone to standard output."""

    folder: Path

    @property
    def shared_paths(self) -> list[Path]:
        return [self.folder]

    @contextlib.contextmanager
    def file(self, name: str) -> Iterator[NewFile]:
        with (
            storage.needing_room(self.folder.parent, _ADVICE),
            tempfile.TemporaryDirectory(dir=self.folder) as attempt,
        ):
            yield NewFile(Path(attempt, name), None)
            Path(attempt, name).rename(self.folder / name)

    def has_header(self, name: str) -> bool:
        return not name.partition(".")[0].removeprefix("part-").strip("0")

    def send(self, names: list[str]) -> None:
        for name in names:
            with (self.folder / name).open("rb") as file:
                while block := file.read(MIB):
                    _write_out(memoryview(block))
            (self.folder / name).unlink()


def _write_out(data: memoryview) -> None:
    """Write past Python's buffer, which would fail on a closed pipe once more at the exit."""
    try:
        while data:
            data = data[os.write(sys.stdout.fileno(), data) :]
    except BrokenPipeError:
        raise ClosedPipeError from None


@contextlib.contextmanager
def publishing(scratch: str | None) -> Iterator[PipeTarget]:
    with _folder(scratch) as folder:
        yield PipeTarget(folder)
