"""The releases of Dask that `internals` is known to work with."""

import logging
import re

import dask
import distributed

log = logging.getLogger("shuffled")

OLDEST_TESTED = (2025, 11)
NEWEST_TESTED = (2026, 11)


def warn_if_untested() -> None:
    for package in (dask, distributed):
        release = tuple(map(int, re.findall(r"\d+", package.__version__)[:2]))
        if not OLDEST_TESTED <= release <= NEWEST_TESTED:
            is_newer = release > NEWEST_TESTED
            log.warning(
                "%s %s is %s than the releases that shuffled.dask was tested with, %d.%d to %d.%d. "
                "The adapter uses Dask's internals, so it may fail, or miss a step that Dask has "
                "repeated after a loss: %s",
                package.__name__,
                package.__version__,
                "newer" if is_newer else "older",
                *OLDEST_TESTED,
                *NEWEST_TESTED,
                "upgrade shuffled, or install a tested Dask" if is_newer else "upgrade Dask",
            )
            return
