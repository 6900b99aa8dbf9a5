"""`examples/pretrain.py` under torchrun, with one corpus on a real S3 server."""

from tests.engines.support import need

need("torch", "torch", "tokenizers", "s3fs")

import gzip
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


def steps_in(lines):
    """For each step, the loss and the rows of each rank."""
    steps = defaultdict(dict)
    for step, rank, loss, rows in re.findall(r"step (\d+) rank (\d+) loss (\S+) rows (.*)", lines):
        steps[int(step)][int(rank)] = float(loss), rows.split()
    return steps


def joined(step, ranks):
    losses, rows = zip(*(step[rank] for rank in ranks), strict=True)
    return pytest.approx(sum(losses) / len(losses), abs=1e-3), [r for some in rows for r in some]


def test_a_killed_job_goes_on_with_tensor_parallel_pairs_as_an_unbroken_one_does(
    server, url, tmp_path
):
    def job(ranks, checkpoint, *flags):
        flags += "--window", 800, "--batch", BATCH, "--save-every", 2
        arguments = url, tmp_path / "code", "--checkpoint", tmp_path / checkpoint, *flags
        return torchrun(ranks, "examples/pretrain.py", *arguments)

    def finish(*arguments):
        done = subprocess.run(**job(*arguments), capture_output=True)
        assert done.returncode == 0, done.stderr[-5000:]
        return steps_in(done.stdout)

    for number in range(6):  # an epoch has several windows, and the run several epochs
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts(8, number))
        server.pipe(f"{url}/{number}.jsonl.gz", gzip.compress(lines.encode()))
    write_jsonl(tmp_path / "code" / "a.jsonl", [{"text": f"x = {n} + y"} for n in range(80)])

    with subprocess.Popen(**job(3, "job.pt"), stdout=subprocess.PIPE) as launcher:
        try:
            output = ""
            while len(steps_in(output)[5]) < 3:
                output += (line := launcher.stdout.readline())
                assert line, "the job has ended"
            psutil.Process(int(re.findall(r"process (\d+)", output)[-1])).kill()
            assert launcher.wait(100) != 0
        finally:
            launcher.terminate()
    saved = torch.load(tmp_path / "job.pt")["data"]["position"] // BATCH
    resumed = finish(4, "job.pt", "--steps", saved + 6, "--tensor-parallel", 2)
    unbroken = {n: step[0] for n, step in finish(1, "one.pt", "--steps", saved + 6).items()}

    assert [joined(steps_in(output)[n], range(3)) for n in range(1, 6)] == [
        unbroken[n] for n in range(1, 6)
    ]
    assert sorted(resumed) == list(range(saved + 1, saved + 7))
    for number, step in resumed.items():
        assert joined(step, [0, 2]) == unbroken[number]
        assert joined(step, [1, 3]) == unbroken[number]
    sources = [row.split(":")[0] for _, rows in unbroken.values() for row in rows]
    assert abs(sources.count("web") - 0.7 * len(sources)) <= 2
    assert unbroken[saved + 6][0] < unbroken[1][0]
