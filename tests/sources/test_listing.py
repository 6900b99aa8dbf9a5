"""Which files are data, on a disk and on a server."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from shuffled.sources import listing


class Folder:
    """Each file that it is given holds its own name, unless a content is given."""

    def __init__(self, root):
        self.root = root

    def put(self, names, content=None):
        for name in names.split():
            data = (name if content is None else content).encode()
            if "://" in self.root:
                MemoryFileSystem().pipe(f"{self.root}/{name}", data)
            else:
                (path := Path(self.root, name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)

    def list(self, *paths):
        return listing.list_files([f"{self.root}/{path}" for path in paths or [""]])

    def names(self, *paths):
        return self.names_in(self.list(*paths))

    def names_in(self, found):
        return [each.file.name.removeprefix(f"{self.root}/") for each in found.files]


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Folder("in")


@pytest.fixture(params=["disk", "server"])
def folder(request, disk, namespace):
    return disk if request.param == "disk" else Folder(f"memory://{namespace}")


def test_files_come_by_the_parts_of_their_paths(folder):
    folder.put("a.b a/c a-d/e a/b/z B")
    assert folder.names() == ["B", "a/b/z", "a/c", "a-d/e", "a.b"]
    assert [each.file.below for each in folder.list("a/*", "a.b").files] == ["b/z", "c", "a.b"]


def test_names_that_only_resemble_bookkeeping_are_data(folder):
    data = "_silence_/a.wav _unknown_/b _x _y=1/_0.pq a.txt faq.md hashes.md5 intro.rst"
    folder.put(data)
    assert (folder.names(), folder.list().note) == (data.split(), "")


@pytest.mark.parametrize(
    "name",
    [
        *["README.md", "README.zh.md", "LICENSE", "metadata.json", "a.txt.sha256", "a.md5"],
        *["_metadata", ".hidden.txt", ".git/config", "__MACOSX/a.txt", "_temporary/a.txt"],
    ],
)
def test_what_is_left_out_is_named_and_is_read_if_it_is_an_input(folder, name):
    folder.put(f"a.txt {name}")
    assert folder.names() == ["a.txt"]
    assert folder.list().note.endswith(f": {folder.root}/{name.split('/')[0]}")
    assert folder.names("", name) == ["a.txt", name]


def test_routine_markers_need_no_note_and_many_names_make_one_line(folder):
    folder.put("a.txt _SUCCESS ._SUCCESS.crc .a.txt.crc")
    assert folder.list().note == ""
    folder.put(" ".join(f"{number}/README" for number in range(20)))
    assert folder.list().note.endswith(" and 12 more")


def test_a_file_counts_as_often_as_it_is_named_and_otherwise_once(folder):
    folder.put("a b/c")
    assert folder.names("a", "b/c", "a") == ["a", "b/c", "a"]
    assert folder.names("b", "", "*", "**/c") == ["b/c", "a"]
    assert folder.names("", "a") == folder.names("a", "") == ["a", "b/c"]
    assert folder.names("a", "", "a") == folder.names("", "a", "a") == ["a", "b/c", "a"]


def test_links_to_one_target_are_separate_files(disk):
    disk.put("pool/blob")
    Path("in/data").mkdir()
    for name, target in {"1": "pool/blob", "2": "pool/blob", "a": "pool", "b": "pool"}.items():
        Path("in/data", name).symlink_to(f"../{target}")
    expected = ["data/1", "data/2", "data/a/blob", "data/b/blob"]
    assert disk.names("data") == disk.names("data/*", "data", "data/a") == expected
    assert disk.names("data/1", "data/2") == expected[:2]


def test_a_link_that_is_broken_or_goes_in_a_circle_is_named(disk):
    disk.put("a/b")
    (link := Path("in/a/link")).symlink_to("..")
    with pytest.raises(ValueError, match="in/a/link links to a folder above itself"):
        disk.list()
    assert disk.names("*/b") == ["a/b"]
    link.unlink()
    link.symlink_to("nothing")
    with pytest.raises(FileNotFoundError, match="in/a/link"):
        disk.list()


SHARDS = "data/train-00000-of-00002-ab.pq data/train-00001-of-00002-cd.pq"
LAYOUTS = [
    ("", {"train": "train/a train/x/b", "validation": "validation/a", "test": "test/a"}, "README"),
    ("", {"train": SHARDS, "test": "data/test-00000-of-00001-ef.pq"}, "README.md"),
    ("data/*.pq", {"train": SHARDS, "test": "data/test-00000-of-00001-ef.pq"}, ""),
    ("", {"train": "Train.csv", "validation": "dev.csv"}, "sample.csv"),
    ("", {"train": "de/train/a en/train/a", "test": "de/test/a en/test/a"}, ""),
    ("", {"train": "c4-train.0.gz c4-train.1.gz", "validation": "c4-validation.0.gz"}, ""),
    ("", {"train": "train_0.x train_1.x", "test": "test_0.x"}, "train_ids.x"),
    ("", {"train": "a[1]/train2017/a", "validation": "a[1]/val2017/a"}, ""),
    ("*/*.x", {"train": "train/a.x train/b.x", "test": "test/a.x"}, "train/c.y"),
    ("", {"train": "train_big.x", "validation": "val.x", "test": "test.x"}, ""),
    ("", {"validation": "val/a", "test": "test/a"}, ""),
    ("", {"validation": "wiki.validation.raw", "test": "wiki.test.raw"}, ""),
]


@pytest.mark.parametrize(("argument", "splits", "others"), LAYOUTS)
def test_several_splits_are_refused_with_inputs_that_give_each(folder, argument, splits, others):
    folder.put(" ".join([*splits.values(), others]))
    with pytest.raises(ValueError, match="holds the splits") as caught:
        folder.list(argument)
    advice = re.findall(r"for (\w+), pass (.*?)(?:;| \(to)", str(caught.value))
    inputs = {name: shlex.split(words) for name, words in advice}
    found = {name: folder.names_in(listing.list_files(each)) for name, each in inputs.items()}
    assert found == {name: paths.split() for name, paths in splits.items()}
    everything = listing.list_files([each for some in inputs.values() for each in some])
    assert folder.names_in(everything) == " ".join(splits.values()).split()


@pytest.mark.parametrize(
    "names",
    [
        "latest.txt contest.txt restraint.txt train.txt",
        "train_station.txt test_tube.txt night_train.txt blood_test.txt",
        "dev/a.log test/a.log prod/a.log",
        "split=train/a split=test/a",
        "train/a train/test/b",
        "bus/a train/a",
        "train.txt test.txt " + " ".join(f"word{number}.txt" for number in range(30)),
    ],
)
def test_ordinary_names_are_no_splits(folder, names):
    folder.put(names)
    assert sorted(folder.names()) == sorted(names.split())


def test_a_glob_or_a_folder_picks_one_split(folder):
    folder.put("test/de/train.x test/de/test.x test/en/train.x test/en/test.x")
    assert folder.names("test/*/train*") == ["test/de/train.x", "test/en/train.x"]


@pytest.mark.parametrize("paths", [[""], ["day=1"], ["*/part-*"], ["day=1/part-0", "day=2/part-0"]])
@pytest.mark.parametrize("sign", ["_UNFINISHED", "_temporary/0/_temporary/attempt_1/part-1"])
def test_an_unfinished_output_is_refused_wherever_the_input_enters_it(folder, sign, paths):
    folder.put(f"day=1/part-0 day=2/part-0 {sign}")
    with pytest.raises(ValueError, match=f"{folder.root} is the output of .* has not finished"):
        folder.list(*paths)
    folder.put("_SUCCESS")
    assert folder.names(*paths)[0] == "day=1/part-0"


@pytest.mark.parametrize("sign", ["_started_7", ".spark-staging-1", "__magic", "part-1._COPYING_"])
def test_the_signs_of_other_writers_count_until_they_are_removed(disk, sign):
    disk.put(f"part-0 _started_6 _committed_6 {sign}")
    with pytest.raises(ValueError, match=f"If the files are complete, remove {sign}"):
        disk.list("*-0")
    Path("in", sign).unlink()
    assert disk.names() == ["part-0"]


def test_a_job_that_appends_is_not_excused_by_an_earlier_success(disk):
    disk.put("part-0 _temporary/0/part-1 _SUCCESS")
    os.utime("in/_SUCCESS", (1, 1))
    with pytest.raises(ValueError, match="has not finished"):
        disk.list()


def test_a_job_beside_the_input_does_not_matter(folder):
    folder.put("done/part-0 _temporary/0/part-1")
    assert folder.names("done") == ["done/part-0"]


@pytest.mark.parametrize("argument", ["", "k=1", "*/*.pq"])
def test_only_the_files_in_the_log_of_a_spark_stream_are_read(folder, argument):
    def log(name, *files):
        records = ({"path": f"s3a://moved/k=1/{file}.pq", "action": "add"} for file in files)
        folder.put(f"_spark_metadata/{name}", "\n".join(["v1", *map(json.dumps, records)]))

    folder.put("k=1/a.pq k=1/b.pq k=1/c.pq k=1/failed.pq")
    log("8", "failed")
    log("9.compact", "a", "b")
    log("10", "c")
    log(".11.tmp", "failed")
    assert folder.names(argument) == ["k=1/a.pq", "k=1/b.pq", "k=1/c.pq"]
    assert "k=1/failed.pq" in folder.list(argument).note
    folder.put("_spark_metadata/11", "v2\n")
    with pytest.raises(ValueError, match="11 cannot be read as the log of a Spark stream"):
        folder.list(argument)
