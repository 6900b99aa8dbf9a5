"""`examples/pretrain.py` under torchrun, with one corpus and the cache on a real S3 server."""

from tests.engines.support import need

need("torch", "torch", "tokenizers", "s3fs")

import gzip
import itertools
import json
import re
import subprocess
from collections import defaultdict

import psutil
import pytest
import torch

from tests.examples.support import texts, torchrun
from tests.loader.corpora import write_jsonl
from tests.s3 import proxy, server, url

pytestmark = pytest.mark.timeout(600)

BATCH = 6
WEB_FILES, CODE_FILE = [9, 10, 11, 12, 13, 14], 80  # A file is known by its number of documents.
PROBE_ROWS = 8  # Each call runs `prepare` on so few rows, to see whether its result has changed.
KILLED_AFTER, MORE_CODE_AFTER = 20, 23


def steps_in(lines):
    """For each step, the loss and the rows of each rank."""
    steps = defaultdict(dict)
    for step, rank, loss, rows in re.findall(r"step (\d+) rank (\d+) loss (\S+) rows (.*)", lines):
        steps[int(step)][int(rank)] = float(loss), rows.split()
    return steps


def joined(step, ranks):
    """Return the loss and the rows of a step, whichever of these ranks they were dealt to."""
    losses, rows = zip(*(step[rank] for rank in ranks), strict=True)
    return pytest.approx(sum(losses) / len(losses), abs=1e-3), sorted(itertools.chain(*rows))


def tokenized(lines):
    counts = map(int, re.findall(r"tokenizing (\d+) documents", lines))
    return {count for count in counts if count > PROBE_ROWS}


def web_rows(steps, numbers):
    return sum(row.startswith("web") for number in numbers for row in steps[number][1])


def test_a_killed_job_goes_on_from_its_cache_on_other_ranks_as_an_unbroken_one_does(
    server, url, tmp_path
):
    def job(ranks, checkpoint, *flags):
        flags += "--window", 800, "--batch", BATCH, "--save-every", 2
        flags += "--more-code-after", MORE_CODE_AFTER, "--checkpoint", tmp_path / checkpoint
        return torchrun(ranks, "examples/pretrain.py", f"{url}/web", tmp_path / "code", *flags)

    def finish(*arguments):
        done = subprocess.run(**job(*arguments), capture_output=True)
        assert done.returncode == 0, done.stderr[-5000:]
        return done.stdout

    def entries():
        return {path: each["ETag"] for path, each in server.find(cache, detail=True).items()}

    for count in WEB_FILES:  # An epoch has several windows, and ends before the kill.
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts(count, count))
        server.pipe(f"{url}/web/{count}.jsonl.gz", gzip.compress(lines.encode()))
    write_jsonl(tmp_path / "code/a.jsonl", [{"text": f"x = {n} + y"} for n in range(CODE_FILE)])
    cache = f"{url}/cache"

    with subprocess.Popen(**job(3, "job.pt", "--cache", cache), stdout=subprocess.PIPE) as launcher:
        try:
            killed = ""
            while len(steps_in(killed)[KILLED_AFTER]) < 3:
                killed += (line := launcher.stdout.readline())
                assert line, "the job has ended"
            psutil.Process(int(re.findall(r"process (\d+)", killed)[-1])).kill()
            assert launcher.wait(100) != 0
        finally:
            launcher.terminate()
    saved, kept = torch.load(tmp_path / "job.pt")["data"]["position"] // BATCH, entries()
    last = saved + 10
    resumed = finish(4, "job.pt", "--steps", last, "--cache", cache, "--tensor-parallel", 2)
    alone = steps_in(finish(1, "one.pt", "--steps", last))  # It has no cache to be misled by.
    unbroken = {number: (step[0][0], sorted(step[0][1])) for number, step in alone.items()}

    assert tokenized(killed) == {*WEB_FILES, CODE_FILE}
    assert not tokenized(resumed)
    assert entries() == kept != {}

    before, after = steps_in(killed), steps_in(resumed)
    for number in range(1, KILLED_AFTER + 1):
        assert joined(before[number], range(3)) == unbroken[number]
    assert sorted(after) == list(range(saved + 1, last + 1))
    for number, step in after.items():
        assert joined(step, [0, 2]) == unbroken[number]
        assert (step[0][1], step[2][1]) == (step[1][1], step[3][1])
        assert joined(step, [1, 3]) == unbroken[number]

    early, late = range(1, MORE_CODE_AFTER + 1), range(MORE_CODE_AFTER + 1, KILLED_AFTER + 11)
    assert abs(web_rows(unbroken, early) - 0.7 * BATCH * len(early)) <= 2
    assert abs(web_rows(unbroken, late) - 0.3 * BATCH * len(late)) <= 2
    assert unbroken[last][0] < unbroken[1][0]
