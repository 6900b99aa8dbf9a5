"""Runs each case beside its baseline, in turns, and prints medians and their ratio."""

import argparse
import dataclasses
import signal

from bench import contenders
from bench.turns import compare
from bench.workloads import WORKLOADS


def _tenfold(**node_options):
    small = dataclasses.replace(WORKLOADS["keyed"], rows=1 << 22)
    large = dataclasses.replace(small, rows=10 * small.rows)
    return lambda: tuple(contenders.shuffle(each, **node_options) for each in (large, small))


def _failover(number):
    return lambda: (contenders.replicated_read(number), contenders.replicated_read(None))


CASES = {
    "relayed": (lambda: (contenders.relayed(), contenders.bulk()), "bulk, direct"),
    "node-killed": (_failover(signal.SIGKILL), "the same read, undisturbed"),
    "node-frozen": (_failover(signal.SIGSTOP), "the same read, undisturbed"),
    "tenfold-memory": (_tenfold(), "a tenth of the data"),
    "tenfold-disk": (_tenfold(memory=0), "a tenth of the data"),
}


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--repeats", type=int, default=5, help="after one warm-up")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}")
    print(f"{'case':<16}{'seconds':>8}{'baseline':>10}{'ratio':>8}  the baseline is")
    for name in arguments.cases or CASES:
        make, baseline_name = CASES[name]
        ours, theirs = compare(*make(), arguments.repeats)
        print(f"{name:<16}{ours:>8.2f}{theirs:>10.2f}{ours / theirs:>8.2f}  {baseline_name}")


if __name__ == "__main__":
    main()
