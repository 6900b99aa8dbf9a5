"""The values of cells as keys, which compare and hash as those of typed formats do."""

import decimal
import importlib.util
import itertools
import math
from typing import Any

import numpy as np

from shuffled.rows.kernels import codes
from shuffled.sources.cells.cells import Cells
from shuffled.sources.cells.inference import Seen


def of_cells(cells: Cells, seen: Seen) -> Any:
    """Return an array of pyarrow or NumPy, or a list of Python's values.

    JSON Lines do not need pyarrow, though it makes them faster.
    """
    if cells.style == codes.JSON and (seen.as_key.is_time or seen.needs_decimals):
        cells, seen = cells.as_csv(), seen.as_key
    if seen.needs_decimals:
        data, offsets = cells.numbers(seen.reading)
        text, bounds = data.tobytes().decode(), itertools.pairwise(offsets.tolist())
        return [_number(text[start:stop]) for start, stop in bounds]
    if seen.is_time:
        unit = "ns" if seen.type.endswith("[ns]") else "us"
        ticks, valid = cells.ticks(10**9 if unit == "ns" else 10**6, seen.reading)
        return np.where(valid, ticks, np.iinfo(np.int64).min).view(f"M8[{unit}]")
    is_nested = seen.type in ("json", "list", "struct")
    if is_nested or not (seen.forced or importlib.util.find_spec("pyarrow")):
        return cells.loaded()
    from shuffled.sources.cells import arrays

    return arrays.of_cells(cells, seen, arrays.type_of(seen))


def _number(text: str) -> decimal.Decimal | float | None:
    if not text:
        return None
    return math.nan if "nan" in text.lower() else decimal.Decimal(text)
