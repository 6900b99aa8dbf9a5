"""Which changes make a function another, and which do not."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shuffled.sources.preparing import files_read
from shuffled.sources.preparing.reach import Reach

PROGRAM = """
import collections, contextlib, dataclasses, enum, functools, logging, math, os, re, threading
import numpy as np

class Kind(enum.Enum):
    TEXT = 1

Pair = collections.namedtuple("Pair", "a b")

class Base:
    scale = 2
    @staticmethod
    def static(): return 3
    @property
    def doubled(self): return 4
    @functools.cached_property
    def cached(self): return 5

@dataclasses.dataclass
class Settings(Base):
    length: int = 6

STOP = {"a", "an", "the", Pair("x", 7)}
TABLE = {"f": lambda: 8, "weights": np.arange(9), "pattern": re.compile("10")}
TABLE["itself"] = TABLE
LOCK, log = threading.Lock(), logging.getLogger("mine")
UNUSED = 100

@functools.cache
def recursive(n): return 11 if n in {"p", "q", "r"} else recursive(n)

@contextlib.contextmanager
def wrapped(): yield 12

def outer(closed):
    def inner(table, default=13, *, keyword=14):
        with LOCK, wrapped():
            log.info(os.environ.get("USERS_VARIABLE"))
            return [math.sin(closed) for _ in STOP], TABLE, recursive, Kind, Settings(15).static
    return inner

prepare = functools.partial(outer(16), keyword=17)
"""


def digests(text):
    space = {"__name__": "__main__"}
    exec(compile(text, "<cell>", "exec"), space)
    reach = Reach(space["prepare"])
    assert not reach.opaque
    return reach.source, reach.values


@pytest.mark.parametrize("number", range(1, 18))
def test_each_value_that_is_reached_counts(number):
    edited, count = re.subn(rf"\b{number}\b", "99", PROGRAM)
    assert (count, digests(edited) != digests(PROGRAM)) == (1, True)


def test_a_library_function_and_a_variable_of_the_environment_count(monkeypatch):
    before = digests(PROGRAM)
    assert digests(PROGRAM.replace("math.sin", "math.cos")) != before
    monkeypatch.setenv("USERS_VARIABLE", "set")
    assert digests(PROGRAM) != before


def test_comments_places_and_unused_values_do_not_count():
    moved = "# A comment.\n\n" + PROGRAM.replace("UNUSED = 100", "UNUSED = 200\n\n")
    assert digests(moved) == digests(PROGRAM)


def test_processes_agree_whatever_the_order_of_their_sets():
    program = "from tests.sources.test_reach import *; print(digests(PROGRAM))"
    root, found = Path(__file__).parents[2], set()
    for seed in "12":
        env = os.environ | {"PYTHONHASHSEED": seed}
        found.add(subprocess.check_output([sys.executable, "-c", program], cwd=root, env=env))
    assert len(found) == 1


def test_tokenizers_are_found_by_the_texts_that_name_them(tmp_path):
    for name in ("tokenizer.json", "other.json"):
        (tmp_path / name).write_text('{"version": "1.0", "added_tokens": []}')
    (tmp_path / "metrics.json").write_text("{}")
    texts = {str(tmp_path), "other.json", "metrics.json", "x" * 5000 + ".json", ""}
    found = files_read.named_tokenizers(texts)
    assert {Path(path).name for path in found} == {"tokenizer.json", "other.json"}
