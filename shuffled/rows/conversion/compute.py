"""Stands for `pyarrow.compute`, which takes longer to import than a small file takes to shuffle."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return globals().setdefault(name, getattr(importlib.import_module("pyarrow.compute"), name))
