"""The loops over rows and bytes that decide a shuffle's speed.

They are written in Cython's pure Python mode, and run only once they are compiled. `interface.py`
lists them. `setup.py` joins it and the files that it imports into one extension module, which it
builds for every processor as `_baseline`, and on x86-64 also as `_avx2`. `kernels` is the fastest
build that this processor can run.

Each kernel is a function that Python calls and a loop that needs no GIL. The loop checks every
position and length as it uses it, because those can come from a peer. `arrays.py` has the tools
for both. As the files are joined, no two of them may define the same name.
"""

import contextlib
import importlib
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np


def load_builds() -> list[ModuleType]:
    """Return the builds of the kernels that this processor can run, with the fastest last."""
    try:
        baseline = importlib.import_module(f"{__name__}._baseline")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"the kernels in {__path__[0]} are not compiled. Install shuffled with pip, which "
            "compiles them. In a checkout, run `pip install --editable .`"
        ) from error
    builds = [baseline]
    if baseline.has_avx2():
        with contextlib.suppress(ModuleNotFoundError):  # A universal build for macOS lacks it.
            builds.append(importlib.import_module(f"{__name__}._avx2"))
    return builds


if TYPE_CHECKING:
    from shuffled.rows.kernels import interface

    kernels = interface
else:
    kernels = load_builds()[-1]

GAMMA: np.uint64 = np.uint64(kernels.GAMMA)
PAGE_BYTES: int = kernels.PAGE_BYTES
mix = kernels.mix
