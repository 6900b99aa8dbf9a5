"""The files that the examples in the docs read, made by the program that the docs give for it."""

import contextlib
import re
from pathlib import Path

INTRODUCTION = Path(__file__).parent.parent / "docs" / "index.md"


def write_samples(folder):
    [program] = re.findall(r"```python\n(.*?)```", INTRODUCTION.read_text(), re.S)
    with contextlib.chdir(folder):
        exec(program, {})
