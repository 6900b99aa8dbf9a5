"""The mounts that a Linux process sees. Other systems have none to show."""

import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

THIS_PROCESS = Path("/proc/self")


class Mount(NamedTuple):
    """A mount shows a folder of a file system at some place in this process's tree."""

    root: PurePosixPath  # This folder of the file system is what is mounted.
    place: Path
    kind: str
    options: list[str]


def mounts(process: Path = THIS_PROCESS) -> list[Mount]:
    """List the mounts of a process, in the order in which they were mounted."""
    found = []
    for line in lines_of(process / "mountinfo"):
        mount, _, system = (half.split(" ") for half in line.partition(" - "))
        root, place = map(_unescape, mount[3:5])
        found.append(Mount(PurePosixPath(root), Path(place), system[0], system[-1].split(",")))
    return found


def file_system_of(path: Path) -> str | None:
    path = path.resolve()
    above = [mount for mount in reversed(mounts()) if path.is_relative_to(mount.place)]
    return max(above, key=lambda mount: len(mount.place.parts)).kind if above else None


def lines_of(path: Path) -> list[str]:
    try:
        return [line for line in path.read_text(errors="surrogateescape").split("\n") if line]
    except OSError:  # Only Linux has these files.
        return []


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)
