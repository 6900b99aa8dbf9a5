"""Puts rollouts of 16 KiB and then reads them, in turns with TransferQueue and Mooncake Store."""

import argparse
import contextlib
import functools
import itertools
import statistics

from bench import isolation, turns
from bench.peers.processes import frozen_between_turns
from bench.rollouts import mooncake, ours, transfer_queue
from bench.rollouts.workload import MOST_ROLLOUTS, VALUES, Case

# A case is named after the number of rollouts in one put, and in one step that is read.
CASES = {
    "1-1": Case(1, 1, 256),
    "1-8": Case(1, 8, 256),
    "8-8": Case(8, 8, 1024),
    "256-256": Case(256, 256, MOST_ROLLOUTS),
}
PRODUCERS = "producers"
PRODUCER_CASES = "1-8", "256-256"
OURS = {
    "local": functools.partial(ours.unjournaled, "node"),
    "tcp": functools.partial(ours.unjournaled, "elsewhere"),
    "local-journal": functools.partial(ours.journaled, "node"),
    "tcp-journal": functools.partial(ours.journaled, "elsewhere"),
}
PEERS = {
    # Ray is never idle, so it would take time from the others' turns.
    "transferqueue": lambda: frozen_between_turns(transfer_queue.contender()),
    "mooncake": mooncake.contender,
}
SHARES = {"transferqueue": 4}  # A slow peer moves so many times fewer rollouts in a turn.
DIRECTIONS = "put", "read"
WARM_BYTES = 256 << 20


def _target(case, direction):
    """Return the least ratio that is wanted and the peers that it is for, or None."""
    size = case.per_put if direction == "put" else case.per_step
    if size == 1:
        return 8, ["transferqueue"]
    if size == 256:
        return 2, list(PEERS)
    return (1, list(PEERS)) if direction == "read" else None


def _bound(name, run, case, value):
    share = case._replace(count=case.count // SHARES.get(name, 1))
    if isinstance(run, turns.Sleeper):
        return run._replace(run=functools.partial(run.run, share, value))
    return functools.partial(run, share, value)


def _measure(runs, repeats):
    """Return each contender's results, after one round to warm up."""
    rounds = turns.rounds(*runs.values(), warm_bytes=WARM_BYTES)
    return dict(zip(runs, zip(*itertools.islice(rounds, 1, 1 + repeats), strict=True), strict=True))


def _report(title, results, direction):
    """Print and return each contender's median. Of the ways to call a peer, the fastest counts."""
    medians = {}
    for name, rounds in results.items():
        ways = {way: [each[way][direction] for each in rounds] for way in rounds[0]}
        way = max(ways, key=lambda each: statistics.median(ways[each]))
        medians[name] = statistics.median(rates := ways[way])
        print(
            f"{title:<15}{direction:<5}{f'{name} {way}':<25}{medians[name]:9,.0f} a second "
            f"({min(rates):,.0f} to {max(rates):,.0f})",
            flush=True,
        )
    return medians


def _report_ratios(title, medians, case, direction):
    peers = [name for name in PEERS if name in medians]
    for name in (name for name in OURS if name in medians and peers):
        ratios = {peer: medians[name] / medians[peer] for peer in peers}
        line = ", ".join(f"{peer} {ratio:.2f}" for peer, ratio in ratios.items())
        if (target := _target(case, direction)) and set(target[1]) <= set(peers):
            least, rivals = target
            verdict = "met" if min(ratios[peer] for peer in rivals) >= least else "MISSED"
            line += f" (target {least} beside {' and '.join(rivals)}: {verdict})"
        print(f"{title:<15}{direction:<5}peer's time over {name}: {line}", flush=True)


def _compare(case_names, values, names, repeats):
    with contextlib.ExitStack() as stack:
        started = {name: stack.enter_context((OURS | PEERS)[name]()) for name in names}
        for case_name, value in itertools.product(case_names, values):
            case, title = CASES[case_name], f"{case_name} {value}"
            runs = {name: _bound(name, run, case, value) for name, run in started.items()}
            results = _measure(runs, repeats)
            for direction in DIRECTIONS:
                _report_ratios(title, _report(title, results, direction), case, direction)
            print()


def _producers(values, repeats):
    for case_name, value in itertools.product(PRODUCER_CASES, values):
        with ours.replicated(CASES[case_name], value) as run:
            results = _measure({f"{ours.PRODUCERS} producers, 2 replicas": run}, repeats)
        for direction in DIRECTIONS:
            _report(f"{case_name} {value}", results, direction)


def _arguments():
    parser = argparse.ArgumentParser(prog="make bench-rollouts ARGS=", description=__doc__)
    add, cases, names = parser.add_argument, [*CASES, PRODUCERS], [*OURS, *PEERS]
    add("cases", nargs="*", default=cases, metavar="CASE", help=", ".join(cases))
    add(
        "--only",
        default=names,
        type=lambda text: text.lower().split(","),
        metavar="NAME,...",
        help=", ".join(names),
    )
    add("--value", choices=VALUES, help="what a rollout is, by default each in turn")
    add("--repeats", type=int, default=3, help="after one warm-up")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"there is no case {min(unknown)!r}")
    if unknown := set(arguments.only) - set(names):
        parser.error(f"there is no contender {min(unknown)!r}, only {', '.join(names)}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def main():
    arguments = _arguments()
    isolation.enter()
    values = [arguments.value] if arguments.value else VALUES
    if case_names := [name for name in arguments.cases if name in CASES]:
        _compare(case_names, values, dict.fromkeys(arguments.only), arguments.repeats)
    if PRODUCERS in arguments.cases and set(arguments.only) & set(OURS):
        _producers(values, arguments.repeats)


if __name__ == "__main__":
    main()
