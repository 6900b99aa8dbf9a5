"""Runs each case beside its baseline, in turns, and prints medians and their ratio."""

import argparse
import dataclasses
import signal
import statistics

import numpy as np
import psutil

from bench import contenders
from bench.workloads import WORKLOADS

WARM_BYTES = 4 << 30


def _beside_socket(name):
    return lambda: (contenders.shuffle(WORKLOADS[name]), contenders.raw_socket())


def _tenfold(**node_options):
    small = dataclasses.replace(WORKLOADS["keyed"], rows=1 << 22)
    large = dataclasses.replace(small, rows=10 * small.rows)
    return lambda: tuple(contenders.shuffle(each, **node_options) for each in (large, small))


def _failover(number):
    return lambda: (contenders.replicated_read(number), contenders.replicated_read(None))


def _cold():
    return tuple(map(contenders.cold_start, (contenders.COLD_SHUFFLED, contenders.COLD_DASK)))


CASES = {
    **{name: (_beside_socket(name), "raw socket, 1 GiB") for name in WORKLOADS},
    "bulk": (lambda: (contenders.bulk(), contenders.raw_socket()), "raw socket, 1 GiB"),
    "relayed": (lambda: (contenders.relayed(), contenders.bulk()), "bulk, direct"),
    "node-killed": (_failover(signal.SIGKILL), "the same read, undisturbed"),
    "node-frozen": (_failover(signal.SIGSTOP), "the same read, undisturbed"),
    "tenfold-memory": (_tenfold(), "a tenth of the data"),
    "tenfold-disk": (_tenfold(memory=0), "a tenth of the data"),
    "cold": (_cold, "Dask"),
}


def _warmed(run):
    """A virtual machine gives idle memory back to its host, and is slow to get it again."""
    np.ones(min(WARM_BYTES, psutil.virtual_memory().available // 2), np.uint8)
    return run()


def compare(case, baseline, repeats):
    with case as run_case, baseline as run_baseline:
        rounds = [(_warmed(run_case), _warmed(run_baseline)) for _ in range(1 + repeats)]
    return [statistics.median(seconds) for seconds in zip(*rounds[1:], strict=True)]


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--repeats", type=int, default=5, help="after one warm-up")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}")
    print(f"{'case':<16}{'seconds':>8}{'baseline':>10}{'ratio':>8}  the baseline is")
    for name in arguments.cases or CASES:
        if name == "cold" and not contenders.can_isolate():
            print(f"{name:<16}skipped: it needs `unshare` and `ip`, to keep Dask on loopback")
            continue
        make, baseline_name = CASES[name]
        ours, theirs = compare(*make(), arguments.repeats)
        print(f"{name:<16}{ours:>8.2f}{theirs:>10.2f}{ours / theirs:>8.2f}  {baseline_name}")


if __name__ == "__main__":
    main()
