"""Everything that a build of the kernels offers to Python."""

from cython.cimports.shuffled.rows.kernels import machine

from shuffled.rows.kernels.cells import classify_cells, copy_numbers, copy_texts, read_ticks
from shuffled.rows.kernels.checksums import PAGE_BYTES, sum_pages
from shuffled.rows.kernels.copying import add_up, copy_ranges, scatter, take, take_fields
from shuffled.rows.kernels.grouping import deal, rank
from shuffled.rows.kernels.hashing import GAMMA, hash_strings, hash_words, mix
from shuffled.rows.kernels.json_syntax import check_json, find_members
from shuffled.rows.kernels.lines import tidy_lines
from shuffled.rows.kernels.nodes import NodeReader, NodeWriter
from shuffled.rows.kernels.patches import apply_patch, make_patch
from shuffled.rows.kernels.permutations import draw, feistel, permute
from shuffled.rows.kernels.records import find_cells, tidy_records
from shuffled.rows.kernels.segments import read_stored
from shuffled.rows.kernels.shards import copy_records, measure_records
from shuffled.rows.kernels.strings import bisect_strings, mark_repeats, sort_strings
from shuffled.rows.kernels.targets import sum_ranges
from shuffled.rows.kernels.tokens import best_fit, join_lists, spread

__all__ = [
    "GAMMA",
    "PAGE_BYTES",
    "NodeReader",
    "NodeWriter",
    "add_up",
    "apply_patch",
    "best_fit",
    "bisect_strings",
    "check_json",
    "classify_cells",
    "copy_numbers",
    "copy_ranges",
    "copy_records",
    "copy_texts",
    "deal",
    "draw",
    "feistel",
    "find_cells",
    "find_members",
    "has_avx2",
    "hash_strings",
    "hash_words",
    "join_lists",
    "make_patch",
    "mark_repeats",
    "measure_records",
    "mix",
    "permute",
    "rank",
    "read_stored",
    "read_ticks",
    "scatter",
    "sort_strings",
    "spread",
    "sum_pages",
    "sum_ranges",
    "take",
    "take_fields",
    "tidy_lines",
    "tidy_records",
]

# These are constants in C, which Python would not see otherwise.
globals().update(GAMMA=GAMMA, PAGE_BYTES=PAGE_BYTES)


def has_avx2() -> bool:
    """Tell whether this processor can run the build `_avx2`."""
    return bool(machine.has_avx2())
