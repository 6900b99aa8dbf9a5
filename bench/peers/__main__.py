"""Runs `shuffled` in turns with one peer after another, and holds the medians to the targets."""

import argparse
import contextlib
import json
import math
import time
from pathlib import Path

from bench import isolation, turns
from bench.peers import report
from bench.peers.cases import OURS, cases

# Unless --repeats is given, a duel ends early once its timed runs have taken this long, or if
# the peer is so far behind another that it cannot decide the target.
DUEL_S = 30
FAR_BEHIND = 1.5
# A first run that takes this long counts: warming up is lost in it.
NO_WARM_UP_S = 45


def _duel(case, runs, arguments, best_s=math.inf):
    """The figures of each of `runs`, by its name. The last is the peer's."""
    unit, rounds, warms_up = case.targets[0].unit, [], case.warms_up
    for results in turns.rounds(*runs.values(), warm_bytes=turns.WARM_BYTES // arguments.scale):
        figures = [each if isinstance(each, dict) else {unit: each} for each in results]
        is_warm_up, warms_up = warms_up and figures[-1].get("s", 0) < NO_WARM_UP_S, False
        if is_warm_up:
            firsts = zip(runs, figures, strict=True)
            print(
                "first round:",
                ", ".join(f"{n} {f[unit]:.4g} {unit}" for n, f in firsts),
                flush=True,
            )
            continue
        rounds.append(figures)
        seconds = [each[-1].get("s", 0) for each in rounds]
        is_enough = sum(seconds) > DUEL_S or min(seconds) > FAR_BEHIND * best_s
        if len(rounds) == (arguments.repeats or case.repeats):
            break
        if is_enough and not arguments.repeats:
            break
    return dict(zip(runs, zip(*rounds, strict=True), strict=True))


def _measure(case, names, arguments):
    """One peer is there at a time: together they would not fit into memory."""
    best_s = math.inf
    with contextlib.ExitStack() as stack:
        ours = {OURS: stack.enter_context(case.contenders[OURS]())} if OURS in names else {}
        if names == [OURS]:
            yield _duel(case, ours, arguments)
        for name in (name for name in names if name != OURS):
            with case.contenders[name]() as run:
                duel = _duel(case, {**ours, name: run}, arguments, best_s)
            if case.targets[0].rivals is None and case.targets[0].unit == "s":
                best_s = min(best_s, report.median(duel[name], "s"))
            yield duel


def _show(case_name, duel):
    for name, runs in duel.items():
        medians = ", ".join(report.written(report.median(runs, unit), unit) for unit in runs[0])
        each = " ".join(f"{next(iter(run.values())):.4g}" for run in runs)
        print(f"{case_name:<17}{name:<10}{medians}  ({each})", flush=True)


def _arguments():
    parser = argparse.ArgumentParser(prog="make bench-peers ARGS=", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=", ".join(cases()))
    add("--repeats", type=int, help="by default up to 5, and fewer with a slow peer")
    add("--only", metavar="NAME,...", type=lambda text: text.lower().split(","), help="contenders")
    add("--scale", type=int, default=1, choices=(1, 4, 16, 64), help="so many times less data")
    add("--json", type=Path, metavar="FILE", help="gains each case as it ends, and keeps the rest")
    add("--report", action="store_true", help="run nothing, and report what --json has")
    add("--chart", type=Path, metavar="FILE.svg")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(cases()):
        parser.error(f"there is no case {min(unknown)!r}")
    known = {name.lower() for case in cases().values() for name in case.contenders}
    if unknown := set(arguments.only or ()) - known:
        parser.error(f"there is no contender {min(unknown)!r}, only {', '.join(sorted(known))}")
    if arguments.repeats is not None and arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if arguments.report and not (arguments.json and arguments.json.exists()):
        parser.error("--report needs --json with the file of an earlier run")
    return arguments


def _run(arguments, results):
    for case_name in arguments.cases or cases():
        case, duels, began = cases(arguments.scale)[case_name], [], time.monotonic()
        names = [n for n in case.contenders if not arguments.only or n.lower() in arguments.only]
        if not names:
            continue
        for duel in _measure(case, names, arguments):
            _show(case_name, duel)
            duels.append(duel)
        took_s = round(time.monotonic() - began)
        print(f"{case_name:<17}took {took_s} s", flush=True)
        results[case_name] = {"scale": arguments.scale, "took_s": took_s, "duels": duels}
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")


def main():
    arguments = _arguments()
    has_results = arguments.json and arguments.json.exists()
    results = json.loads(arguments.json.read_text()) if has_results else {}
    if not arguments.report:
        isolation.enter()
        _run(arguments, results)
    print(report.table(results))
    if arguments.chart:
        report.save_chart(arguments.chart, results)


if __name__ == "__main__":
    main()
