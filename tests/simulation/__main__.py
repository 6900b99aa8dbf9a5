"""Runs seeded simulations. With one seed, it prints all that happens."""

import argparse
import concurrent.futures
import functools
import sys

from tests import sabotage
from tests.simulation import scale
from tests.simulation.runs import FAULTS, attempt, scenario


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, help="replay this one")
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed of the runs")
    parser.add_argument("--without", choices=sabotage.SAFEGUARDS)
    parser.add_argument("--fault", choices=FAULTS, help="inject only this one")
    parser.add_argument("--scale", nargs=2, type=int, metavar=("NODES", "MAPS"))
    arguments = parser.parse_args()
    if arguments.scale:
        return scale.measure(*arguments.scale)
    if arguments.seed is not None:
        sabotage.turn_off(arguments.without)
        return print(scenario(arguments.seed, arguments.fault, print).run())
    seeds = range(arguments.first, arguments.first + arguments.runs)
    run = functools.partial(attempt, arguments.without, arguments.fault)
    if arguments.without:  # one failure shows that the safeguard is missed
        failure = next(filter(None, map(run, seeds)), None)
        print(failure or f"{len(seeds)} passed, 0 failed")
        return bool(failure)
    with concurrent.futures.ProcessPoolExecutor() as pool:
        failures = list(filter(None, pool.map(run, seeds, chunksize=10)))
    print(*failures[:40], f"{len(seeds) - len(failures)} passed, {len(failures)} failed", sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
