"""Where an output may lie, who may read it, and what a killed run leaves behind."""

import contextlib
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from shuffled.file_job import output
from shuffled.file_job.overlap import check_outside
from shuffled.sources import listing
from tests.file_job.support import lines_of, put

WRITER = """if True:
    import sys
    from shuffled.file_job import output
    with output.publishing(sys.argv[1], [], None) as target:
        with target.file("part-00000.txt") as new:
            new.path.write_text("theirs\\n")
        print(target.partial, flush=True)
        input()
"""


@pytest.fixture
def writer(stack):
    """A run that has written a file, and ends when it gets a line."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = stack.enter_context(subprocess.Popen([sys.executable, "-c", WRITER, "old"], **pipes))
    stack.callback(process.kill)
    process.partial = Path(process.stdout.readline().strip())
    put("a.txt", "a\n")
    return process


def here():
    return sorted(path.name for path in Path().iterdir())


def test_the_folder_of_a_live_run_stays(shuffle, writer):
    shuffle()
    writer.communicate("\n")
    assert Path("old/part-00000.txt").read_text() == "theirs\n"
    assert here() == ["in", "old", "out"]


def test_the_folder_of_a_killed_run_is_never_read_and_goes_with_the_next_run(
    shuffle, refusal, writer
):
    writer.kill()
    writer.wait()
    assert "output of a run that has not finished" in refusal(str(writer.partial))
    shuffle()
    assert here() == ["in", "out"]


def test_the_folder_of_another_host_goes_only_when_it_is_old(shuffle):
    put("a.txt", "a\n")
    (partial := Path(".old.partial-0123abcd")).mkdir()
    Path(".old.lock-0123abcd").write_text("another-host")
    shuffle()
    assert partial.exists()
    os.utime(partial, (1, 1))
    shuffle("in", "later")
    assert here() == ["in", "later", "out"]


@pytest.mark.parametrize("mode", [0o700, 0o2750, 0o777])
def test_an_empty_folder_keeps_its_rights_from_the_first_file_on(mode):
    (out := Path("out")).mkdir()
    with contextlib.suppress(OSError):  # Only root may pick any group.
        os.chown(out, -1, 4321)
    group = out.stat().st_gid
    out.chmod(mode)
    with output.publishing("out", [], None) as target:
        during = target.shared_paths[0].stat()
    for status in (during, out.stat()):
        assert (stat.S_IMODE(status.st_mode), status.st_gid) == (mode, group)


@pytest.fixture
def linked():
    put("a.txt", "a\n")
    Path("elsewhere").mkdir()
    Path("in/link").symlink_to("../elsewhere")
    Path("alias").symlink_to("in")


@pytest.mark.parametrize(
    ("argument", "out"),
    [
        *[("in", out) for out in ("in", "in/out", "./in/x/../out/", "alias/out", "elsewhere/out")],
        *[(glob, "in/out") for glob in ("alias", ".", "in/*", "**/*.txt", "i?/*/part-*", "in/o*")],
        ("in/*/*.t?t", "elsewhere"),
        ("in/*.txt", "in/out.txt"),
        ("in/*/train/*.gz", "in/out"),
        ("memory://a/in/", "memory://a/in/out"),
        ("memory://a/*/*.txt", "memory://a/out/"),
    ],
)
def test_an_output_that_the_input_would_take_is_refused(linked, argument, out):
    with pytest.raises(ValueError, match="is inside the input"):
        check_outside(out, ["other", argument], ["train"])


@pytest.mark.parametrize(
    ("argument", "out"),
    [
        *[("in", out) for out in ("in2", "in/../out", "memory://in/out", "-")],
        *[(glob, "in/out") for glob in ("in/a.txt", "in/*.txt", "**/a.txt", "in/*/*_clean.txt")],
        ("memory://a/in", "memory://a/in2"),
        ("memory://a/*.txt", "memory://a/out"),
        ("https://host/a.txt", "memory://a/out"),
    ],
)
def test_an_output_beside_the_input_is_accepted(linked, argument, out):
    check_outside(out, [argument], ["train"])


def test_a_narrower_input_gives_the_same_rows_each_time(shuffle, refusal):
    put("a.txt", "a\n")
    assert "or a narrower input" in refusal("in", "in/out")
    for out in ("in/first", "in/second"):
        assert lines_of(shuffle("in/*.txt", out).files) == ["a"]


def test_an_output_on_a_server_is_refused_until_it_is_complete(namespace):
    with output.publishing(url := f"memory://{namespace}", ["a/part-0"], None) as target:
        with target.file("a/part-0") as new:
            new.path.write_text("a\n")
        with pytest.raises(ValueError, match="has not finished"):
            listing.list_files([f"{url}/a"])
        with pytest.raises(FileExistsError, match="has not finished"):
            output.publishing(url, [], None).__enter__()
    assert MemoryFileSystem().find(url) == [f"/{namespace}/_SUCCESS", f"/{namespace}/a/part-0"]
    assert listing.list_files([url]).note == ""
