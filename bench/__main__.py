"""Runs each case beside its baseline, in turns, and prints medians and their ratio."""

import dataclasses
import signal

from bench import contenders, restarts
from bench.arguments import cases_and_repeats
from bench.turns import compare
from bench.workloads import WORKLOADS


def _tenfold(**node_options):
    small = dataclasses.replace(WORKLOADS["keyed"], rows=1 << 22)
    large = dataclasses.replace(small, rows=10 * small.rows)
    return lambda: tuple(contenders.shuffle(each, **node_options) for each in (large, small))


def _failover(number):
    return lambda: (contenders.replicated_read(number), contenders.replicated_read(None))


def _persisting(**pace):
    return lambda: (restarts.writes("--persist", **pace), restarts.writes(**pace))


def _journals(writers):
    return lambda: tuple(restarts.commits(writers, in_postgres=each) for each in (True, False))


CASES = {
    "relayed": (lambda: (contenders.relayed(), contenders.bulk()), "bulk, direct"),
    "node-killed": (_failover(signal.SIGKILL), "the same read, undisturbed"),
    "node-frozen": (_failover(signal.SIGSTOP), "the same read, undisturbed"),
    "tenfold-memory": (_tenfold(), "a tenth of the data"),
    "tenfold-disk": (_tenfold(memory=0), "a tenth of the data"),
    "persist-paced": (_persisting(pause_s=0.05), "without --persist"),
    "persist-burst": (_persisting(), "without --persist"),
    "persist-start": (lambda: (restarts.start(restarts.COPIES), restarts.start(1)), "one copy"),
    "postgres-1": (_journals(1), "SQLite"),
    "postgres-16": (_journals(16), "SQLite"),
}


def main():
    names, repeats = cases_and_repeats("bench", __doc__, CASES)
    print(f"{'case':<16}{'seconds':>8}{'baseline':>10}{'ratio':>8}  the baseline is")
    for name in names:
        make, baseline_name = CASES[name]
        ours, theirs = compare(*make(), repeats)
        print(f"{name:<16}{ours:>8.2f}{theirs:>10.2f}{ours / theirs:>8.2f}  {baseline_name}")


if __name__ == "__main__":
    main()
