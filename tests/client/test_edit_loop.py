"""Whatever a user edits, the next call gives the rows of a plain loop, and prepares only those that
differ. Each job here is a program of its own, on daemons or with a new cluster and a cache.
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shuffled
from tests.support import eventually

FILES, ROWS = 4, 20

JOB = """
import functools, gzip, json, os, sys
from pathlib import Path
import shuffled
import words

OFFSET = 0

@functools.cache
def vocabulary():
    return json.loads(Path("vocabulary.json").read_text())

def encode(text):
    import late
    return [vocabulary().get(word, 0) + OFFSET + late.SHIFT for word in words.split(text)]

def prepare(table):
    if len(table) > 8 and table["id"][0].as_py() == 40:
        pass  # fault
    with open("prepared.log", "a") as log:
        print(*table["id"].to_pylist() * (len(table) > 8), file=log)
    return {"id": table["id"].to_pylist(), "tokens": [encode(t) for t in table["text"].to_pylist()]}

folder, kind = sys.argv[1:]
rows = [json.loads(line) for path in sorted(Path(folder).iterdir()) for line in gzip.open(path)]
if "SHUFFLED_REGISTRY" in os.environ:
    client = shuffled.connect()
else:
    client = (cluster := shuffled.LocalCluster(1)).connect()
source = getattr(client, f"{kind}_from_files")("data", folder, prepare=prepare, prepare_workers=1)
found = [row for batch in source.loader(7, seed=None) for row in batch.to_pylist()]
assert found == [{"id": row["id"], "tokens": encode(row["text"])} for row in rows]
"""

WORDS = """
def split(text):
    return [word for word in text.split() if word != "never"]
"""


class Project:
    """The files of a user's job. Only the last row of each data file has the word `rare`."""

    def __init__(self, folder, env):
        self.folder, self.env = folder, env
        (folder / "data").mkdir()
        for number in range(FILES):
            self.write_data(number)
        (folder / "job.py").write_text(JOB)
        (folder / "words.py").write_text(WORDS)
        (folder / "late.py").write_text("SHIFT = 0\n")
        (folder / "vocabulary.json").write_text('{"a": 1, "b": 2, "rare": 3}')

    def write_data(self, number, last="rare"):
        """A compressed file is a shard of its own. Without deflation, its size is its text's."""
        texts = ["a b"] * (ROWS - 1) + [f"a {last}"]
        rows = [{"id": number * ROWS + n, "text": text} for n, text in enumerate(texts)]
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (self.folder / f"data/{number}.jsonl.gz").write_bytes(
            gzip.compress(lines.encode(), 0, mtime=0)
        )

    def edit(self, name, old, new):
        text = (path := self.folder / name).read_text()
        assert old in text
        path.write_text(text.replace(old, new))

    def start(self, data="data", kind="dataset"):
        command = [sys.executable, "job.py", data, kind]
        return subprocess.Popen(
            command, cwd=self.folder, env=self.env, stderr=subprocess.PIPE, text=True
        )

    def prepared_files(self):
        ids = (log := self.folder / "prepared.log").read_text().split()
        log.unlink()
        return sorted(int(id) // ROWS for id in ids if int(id) % ROWS == 0)

    def run(self, *arguments, status=0):
        """Run the job, which compares its rows with a plain loop. Return the files it prepared."""
        with self.start(*arguments) as process:
            self.log = process.communicate(timeout=100)[1]
        assert process.returncode == status, self.log
        return self.prepared_files()


@pytest.fixture
def new_project(tmp_path, cluster, client, namespace):
    def new(where):
        env = os.environ | {"PYTHONPATH": str(Path(shuffled.__file__).parents[1])}
        if where == "daemons":
            env |= {"SHUFFLED_REGISTRY": cluster.address, "SHUFFLED_TOKEN": cluster.token}
            return Project(tmp_path, env | {"SHUFFLED_NAMESPACE": namespace})
        return Project(tmp_path, env | {"SHUFFLED_CACHE": str(tmp_path / "cache")})

    return new


@pytest.fixture(params=["daemons", "cache"])
def project(request, new_project):
    return new_project(request.param)


EVERYTHING = list(range(FILES))


def test_an_edit_of_prepare_or_of_what_it_uses_prepares_everything_again(project):
    """But for the first, no edit changes the few rows that prepare is tried on."""
    assert project.run() == EVERYTHING
    project.edit(
        "job.py", "import words\n", "import words\n\nRATE = 0.1  # This is no part of it.\n"
    )
    assert project.run() == []
    for edit in (
        ("job.py", "OFFSET = 0", "OFFSET = 1"),
        (
            "job.py",
            "for word in words.split(text)]",
            "for word in words.split(text) if word != 'c']",
        ),
        ("vocabulary.json", '"rare": 3', '"rare": 4'),
        ("late.py", "SHIFT = 0", "SHIFT = 0 * 1"),
        ("words.py", '"never"', '"rare"'),
    ):
        project.edit(*edit)
        assert project.run() == EVERYTHING, edit
        assert ("is loaded anew, as" in project.log) == ("SHUFFLED_REGISTRY" in project.env)


def test_only_the_files_that_are_new_or_edited_are_prepared(project):
    assert project.run() == EVERYTHING
    before = (path := project.folder / "data/0.jsonl.gz").stat()
    project.write_data(0, last="b  b")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert project.run() == [0]
    project.write_data(-1)
    (project.folder / "data/2.jsonl.gz").unlink()
    assert project.run() == [-1]
    shutil.copytree(project.folder / "data", project.folder / "copy", copy_function=shutil.copy)
    (project.folder / "copy/3.jsonl.gz").rename(project.folder / "copy/9.jsonl.gz")
    assert project.run("copy") == []


@pytest.mark.parametrize(
    ("fault", "message"),
    [("1 / 0", "ZeroDivisionError"), ("os._exit(3)", "exited with status 3")],
    ids=["error", "death"],
)
def test_no_row_of_a_prepare_that_crashed_joins_those_of_its_fix(project, fault, message):
    project.edit("job.py", "pass  # fault", fault)
    project.run(status=1)
    assert message in project.log
    assert "2.jsonl.gz" in project.log
    project.edit("job.py", fault, "pass")
    project.edit("job.py", "OFFSET = 0", "OFFSET = 1")
    assert project.run() == EVERYTHING


def test_a_stream_is_never_stale_and_shares_the_cache_with_a_dataset(project):
    has_cache = "SHUFFLED_CACHE" in project.env
    assert project.run("data", "stream") == EVERYTHING
    project.write_data(2, last="b  b")
    assert project.run("data", "stream") == ([2] if has_cache else EVERYTHING)
    project.edit("words.py", '"never"', '"rare"')
    assert project.run("data", "stream") == EVERYTHING
    assert not has_cache or project.run("data", "dataset") == []


def test_two_jobs_share_a_cache_and_one_that_is_killed_leaves_it_sound(new_project):
    project = new_project("cache")
    project.edit("job.py", "pass  # fault", "while os.path.exists('hold'): pass")
    (project.folder / "hold").touch()
    log = project.folder / "prepared.log"
    with project.start() as killed:
        try:  # The label, and the table and the notes of at least one shard, are in the cache.
            groups = project.folder / "cache/shuffled-cache-1"
            eventually(lambda: len(list(groups.glob("????????????/*"))) >= 5, 60)
        finally:
            killed.kill()
    (project.folder / "hold").unlink()
    log.write_text("")
    with project.start() as first, project.start() as second:
        logs = [each.communicate(timeout=100)[1] for each in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), logs
    assert {2} <= set(project.prepared_files()) < set(EVERYTHING)
    assert project.run() == []
