"""Which changes make a function another, and which do not."""

import functools
import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shuffled.sources.preparing import files_read, modules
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


@pytest.mark.parametrize(
    ("body", "counts"),
    [
        ("args.length + args.model.depth", False),
        ("[args.length for _ in table]", False),
        ("vars(args)", True),
        ("args.length + len(str(args))", True),
        ("args.__repr__()", True),
        ("args.rate", True),
    ],
)
def test_of_an_object_only_the_attributes_count_that_are_used(body, counts):
    program = (
        "from argparse import Namespace\n"
        "args = Namespace(length=1, rate=2, model=Namespace(depth=3, rate=2))\n"
        f"def prepare(table): return {body}"
    )
    assert (digests(program.replace("rate=2", "rate=4")) != digests(program)) == counts
    assert body == "args.rate" or digests(program.replace("length=1", "length=4")) != digests(
        program
    )


def test_annotations_count_and_a_text_is_no_variable_of_the_environment(monkeypatch):
    program = "def tool(city: str): ...\ndef prepare(table): return tool, 'USERS_VARIABLE'"
    before = digests(program)
    monkeypatch.setenv("USERS_VARIABLE", "set")
    assert digests(program) == before != digests(program.replace("str", "int"))


def test_a_library_is_found_where_its_distribution_has_another_name():
    assert modules.version_of("dateutil").startswith(importlib.metadata.version("python-dateutil"))


def test_files_are_found_by_the_texts_that_name_them(tmp_path):
    found = {"tokenizer.json", "block.parquet", "bpe.json", "vocab.txt"}
    for name in (*found, "calls.log", "unnamed.json"):
        (tmp_path / name).touch()
    texts = {str(tmp_path), "block.parquet", "/bpe.json", "calls.log", "x" * 999 + ".json", ""}
    texts |= Reach(functools.partial(print, tmp_path / "vocab.txt")).texts
    assert {Path(path).name for path in files_read.named_files(texts)} == found
