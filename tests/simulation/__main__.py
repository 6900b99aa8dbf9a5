"""Runs seeded simulations. With one seed, it prints all that happens."""

import argparse
import concurrent.futures
import functools
import sys

from tests import sabotage
from tests.simulation import scale
from tests.simulation.scenario import Scenario, attempt


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, help="replay this one")
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed of the runs")
    parser.add_argument("--without", choices=sabotage.SAFEGUARDS)
    parser.add_argument("--scale", nargs=2, type=int, metavar=("NODES", "MAPS"))
    arguments = parser.parse_args()
    if arguments.scale:
        return scale.measure(*arguments.scale)
    if arguments.seed is not None:
        sabotage.turn_off(arguments.without)
        return print(Scenario(arguments.seed, print).run())
    seeds = range(arguments.first, arguments.first + arguments.runs)
    with concurrent.futures.ProcessPoolExecutor() as pool:
        outcomes = pool.map(functools.partial(attempt, arguments.without), seeds, chunksize=10)
        failures = [outcome for outcome in outcomes if outcome]
    print(*failures[:40], f"{len(seeds) - len(failures)} passed, {len(failures)} failed", sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
