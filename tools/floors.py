"""Prints the oldest releases that `pyproject.toml` allows, as requirements for pip.

The arguments are extras, whose dependencies are printed together with those of the core.
"""

import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path

PYPROJECT = Path(__file__).parent.parent / "pyproject.toml"


def floors(extras: Iterable[str]) -> list[str]:
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    requirements = list(project["dependencies"])
    for extra in extras:
        requirements += project["optional-dependencies"][extra]
    if unbounded := [each for each in requirements if ">=" not in each]:
        raise ValueError(f"{PYPROJECT.name} gives {unbounded[0]!r} no oldest release with >=")
    return sorted({each.replace(">=", "==", 1) for each in requirements})


if __name__ == "__main__":
    print(*floors(sys.argv[1:]), sep="\n")
