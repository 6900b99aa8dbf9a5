"""Times every public call and flag beside a peer, and prints the cases from worst to best."""

import argparse
import contextlib
import importlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import isolation
from bench.breadth import measuring
from bench.breadth.cases import CASES

GROWTH = 10
# Time and memory may grow this much more than the job, for sorting, the caches and noise.
GROWTH_MARGIN = 1.5
MEDIAN_GOAL = 1.2
_FAILED = []

for module in sorted(Path(__file__).parent.glob("of_*.py")):
    importlib.import_module(f"bench.breadth.{module.stem}")


def _measured(name, arguments, scale):
    """Run a case in a new process, so that none meets the heap or the imports of another."""
    command = [sys.executable, "-m", "bench.breadth", "--case", name, "--scale", str(scale)]
    command += ["--inputs", arguments.inputs, "--rounds", str(arguments.rounds)]
    done = subprocess.run(command + ["--growth"] * arguments.growth, capture_output=True, text=True)
    if done.returncode:
        _FAILED.append(name)
        print(f"the case {name!r} has failed:\n{done.stderr}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def _compare(names, arguments):
    rows = []
    for name in names:
        if not (seconds := _measured(name, arguments, arguments.scale)):
            continue
        ours, peer = seconds.pop("shuffled"), min(seconds, key=seconds.get)
        rows.append((seconds[peer] / ours, name, ours, peer, seconds[peer]))
        print(f"{rows[-1][0]:6.2f}  {name}", file=sys.stderr)
    print("| Case | shuffled, s | Beside | Its s | Ratio |\n| --- | --- | --- | --- | --- |")
    misses = 0
    for ratio, name, ours, peer, theirs in sorted(rows):
        misses += (is_miss := ratio < CASES[name].floor)
        below = f", under {CASES[name].floor}" * is_miss
        print(f"| {name} | {ours:.3f} | {peer} | {theirs:.3f} | {ratio:.2f}{below} |")
    median = statistics.median([ratio for ratio, *_ in rows] or [0])
    print(f"\nOf {len(rows)} cases, {misses} are under their floor.", end=" ")
    print(f"The median ratio is {median:.2f}, and its goal is {MEDIAN_GOAL}.")


def _grow(names, arguments):
    rows = []
    for name in names:
        small, large = (_measured(name, arguments, arguments.scale * n) for n in (1, GROWTH))
        if not (small and large):
            continue
        rows.append((large["s"] / small["s"], large["MiB"] / small["MiB"], name, large))
        print(f"{rows[-1][0]:6.1f} {rows[-1][1]:6.1f}  {name}", file=sys.stderr)
    print(f"| Case, {GROWTH} times as large | s | MiB | Growth of time | Growth of memory |")
    print("| --- | --- | --- | --- | --- |")
    for time, memory, name, large in sorted(rows, key=lambda row: -max(row[:2])):
        print(f"| {name} | {large['s']:.2f} | {large['MiB']:.0f} | {time:.1f} | {memory:.1f} |")
    limit = GROWTH * GROWTH_MARGIN
    faster = sum(max(row[:2]) > limit for row in rows)
    print(f"\nOf {len(rows)} cases, {faster} grew more than {limit:g} times.")


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.breadth", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression for the cases")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of each input")
    parser.add_argument("--rounds", type=int, default=3, help="the least number of timed rounds")
    parser.add_argument(
        "--growth", action="store_true", help=f"compare with {GROWTH} times the size"
    )
    parser.add_argument("--inputs", metavar="FOLDER", help="keep the inputs there for later runs")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    isolation.enter()
    if arguments.case:
        job = CASES[arguments.case], arguments.scale, Path(arguments.inputs)
        is_alone = arguments.growth
        found = (
            measuring.alone(*job) if is_alone else measuring.beside_peers(*job, arguments.rounds)
        )
        print(json.dumps(found))
        return
    if not (names := [name for name in CASES if re.search(arguments.only, name)]):
        parser.error(f"no case matches {arguments.only!r}")
    with contextlib.ExitStack() as stack:
        arguments.inputs = arguments.inputs or stack.enter_context(tempfile.TemporaryDirectory())
        Path(arguments.inputs).mkdir(parents=True, exist_ok=True)
        (_grow if arguments.growth else _compare)(names, arguments)
    if _FAILED:
        sys.exit(f"these cases have failed: {'; '.join(_FAILED)}")


if __name__ == "__main__":
    main()
