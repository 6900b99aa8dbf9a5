"""Sort keys, hash words and single rows of a column, in whichever form a format gives it."""

from collections.abc import Sequence

import numpy as np

from shuffled.file_job import keys
from shuffled.file_job.keys import SortKeys
from shuffled.rows import ranges
from shuffled.rows.hashing import keys as hashing
from shuffled.rows.hashing.keys import Words
from shuffled.rows.ranges import Ints
from shuffled.sources.formats.format import Texts, Values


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


def words(values: Values) -> Words:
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
