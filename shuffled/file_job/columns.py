"""Sort keys, hash words and single rows of a column, in whichever form a format gives it."""

from collections.abc import Sequence

import numpy as np

from shuffled.file_job import keys
from shuffled.file_job.keys import SortKeys
from shuffled.rows import ranges
from shuffled.rows.hashing import keys as hashing
from shuffled.rows.hashing.keys import Words
from shuffled.rows.kernels import codes
from shuffled.rows.ranges import Bytes, Ints
from shuffled.sources.cells.cells import Cells
from shuffled.sources.formats.format import Texts, Values

_LONGEST_TIME = 40


def sort_keys(columns: Sequence[Values], descending: Sequence[bool] = ()) -> SortKeys:
    parts = [_keys(values) for values in columns]
    for number in np.flatnonzero(descending).tolist():
        parts[number] = keys.inverted(parts[number])
    return keys.side_by_side(parts)


def _keys(values: Values) -> SortKeys:
    if isinstance(values, np.ndarray):
        return keys.of_array(values)
    if isinstance(values, Texts):
        return keys.of_texts(ranges.gather(*values), ranges.offsets_of(values.lengths))
    if isinstance(values, list):
        return keys.of_objects(values)
    from shuffled.file_job import arrow_keys

    return arrow_keys.of_column(values)


def words(values: Values, *, is_text: bool = True) -> Words:
    """Return the words by which a key is hashed.

    Unless it `is_text`, a string that spells a time in ISO 8601 has the word of that instant. JSON
    has no other times, and those of CSV are strings in much Parquet.
    """
    found = _plain_words(values)
    if is_text or (strings := _strings(values)) is None:
        return found
    data, offsets = strings
    rows = np.flatnonzero(((lengths := np.diff(offsets)) >= 10) & (lengths <= _LONGEST_TIME))
    rows = rows[(data[offsets[rows] + 4] == ord("-")) & (data[offsets[rows] + 7] == ord("-"))]
    ticks, is_time = Cells(data, offsets[rows], offsets[rows + 1], codes.PLAIN).ticks(10**9, 0)
    found[rows[is_time]] = ticks[is_time].view(np.uint64)
    return found


def _strings(values: Values) -> tuple[Bytes, Ints] | None:
    if isinstance(values, list):
        texts = [v.encode(errors="replace") if isinstance(v, str) else b"" for v in values]
        return keys.of_bytes(texts)
    if isinstance(values, Texts | np.ndarray):
        return None
    from shuffled.file_job import arrow_keys

    return arrow_keys.strings(values)


def _plain_words(values: Values) -> Words:
    """Return the key hash's words as a shuffle would, or hash the sort keys if it has none."""
    if isinstance(values, Texts):
        return hashing.of_ranges(ranges.gather(*values), ranges.offsets_of(values.lengths))
    if isinstance(values, list):
        return hashing.of_objects([keys.plain(value) for value in values])
    if not isinstance(values, np.ndarray):
        from shuffled.file_job import arrow_keys

        return arrow_keys.words(values)
    if values.ndim == 1 and values.dtype.kind in "buifMmSU":
        return hashing.of_array(values)
    return hashing.of_ranges(*keys.of_array(values))


def take(values: Values, rows: Ints) -> Values:
    if isinstance(values, Texts):
        return Texts(values.data, values.starts[rows], values.lengths[rows])
    if isinstance(values, list):
        return [values[row] for row in rows.tolist()]
    if isinstance(values, np.ndarray):
        return values[rows]
    from shuffled.file_job import arrow_keys

    return arrow_keys.take(values, rows)
