"""Runs each case beside its baseline, in turns, and prints medians and their ratio."""

import argparse
import dataclasses
import statistics

from bench import contenders
from bench.workloads import WORKLOADS


def _beside_socket(name):
    return lambda: (contenders.shuffle(WORKLOADS[name]), contenders.raw_socket())


def _tenfold(**node_options):
    small = dataclasses.replace(WORKLOADS["keyed"], rows=1 << 22, maps=4)
    large = dataclasses.replace(small, rows=10 * small.rows, maps=10 * small.maps)
    return lambda: tuple(contenders.shuffle(each, **node_options) for each in (large, small))


def _cold():
    return tuple(map(contenders.cold_start, (contenders.COLD_SHUFFLED, contenders.COLD_DASK)))


CASES = {
    **{name: (_beside_socket(name), "raw socket, 1 GiB") for name in WORKLOADS},
    "bulk": (lambda: (contenders.bulk(), contenders.raw_socket()), "raw socket, 1 GiB"),
    "tenfold-memory": (_tenfold(), "a tenth of the data"),
    "tenfold-disk": (_tenfold(memory=0), "a tenth of the data"),
    "cold": (_cold, "Dask"),
}


def compare(case, baseline, repeats):
    with case as run_case, baseline as run_baseline:
        rounds = [(run_case(), run_baseline()) for _ in range(1 + repeats)]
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
