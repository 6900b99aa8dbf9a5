"""The command line of a benchmark that is a list of cases."""

import argparse


def cases_and_repeats(target, description, cases):
    parser = argparse.ArgumentParser(prog=f"make {target} ARGS=", description=description)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--repeats", type=int, default=5, help="after one warm-up")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"there is no case {min(unknown)!r}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments.cases or list(cases), arguments.repeats
