"""Builds the image, composes a cluster, runs the scenarios on it, and removes all of that."""

import argparse
import sys
from pathlib import Path

from bench.compose import engine, report
from bench.compose.cluster import composed
from bench.compose.engine import BenchError, say
from bench.compose.scenarios import Scenarios


def _parse():
    parser = argparse.ArgumentParser(prog="make bench-compose ARGS=", description=__doc__)
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(Scenarios.NAMES))
    add("--nodes", type=int, default=4, help="from 2 to 16")
    add("--repeats", type=int, default=3, help="after one warm-up; with 0, that is what counts")
    add("--shrink", type=int, default=1, choices=[1 << n for n in range(8)], help="divide the data")
    add("--image", help="an image of docker/Dockerfile, in place of building one")
    add("--out", type=Path, default=Path("build/bench-compose"), help="for the JSON and the plot")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - set(Scenarios.NAMES):
        parser.error(f"there is no scenario {min(unknown)!r}")
    if not 2 <= arguments.nodes <= 16:
        parser.error(f"--nodes must be from 2 to 16, not {arguments.nodes}")
    if arguments.repeats < 0:
        parser.error(f"--repeats must be 0 or more, not {arguments.repeats}")
    return arguments


def _measure(arguments):
    results = {}
    with engine.Run() as run:
        say(f"{run.name}: building the image")
        image = run.extend(arguments.image) if arguments.image else run.build()
        say(f"{run.name}: starting a registry and {arguments.nodes} nodes")
        with composed(run, image, arguments.nodes) as cluster:
            scenarios = Scenarios(cluster, arguments.shrink, arguments.repeats)
            print(report.HEADER, flush=True)
            for name in dict.fromkeys(arguments.scenarios or Scenarios.NAMES):
                for result in getattr(scenarios, name)():
                    results.setdefault(name, []).append(result)
                    print(report.row(name, result), flush=True)
    return results


def _bench(arguments):
    if obstacle := engine.why_unusable():
        raise BenchError(obstacle)
    arguments.out.mkdir(parents=True, exist_ok=True)
    facts = engine.run("docker", "info", "--format", "{{.NCPU}} {{.ServerVersion}}").split()
    setup = {name: getattr(arguments, name) for name in ("nodes", "repeats", "shrink")}
    setup |= {"cores": int(facts[0]), "docker": facts[1]}
    results = _measure(arguments)
    for name, ratio in report.ratios(results).items():
        print(f"{ratio:>5.2f}  {name}")
    report.save_json(arguments.out / "results.json", setup, results)
    report.save_plot(arguments.out / "results.png", setup, results)
    say(f"saved results.json and results.png in {arguments.out}")


def main():
    arguments = _parse()
    engine.interrupt_on_signals()
    try:
        _bench(arguments)
    except BenchError as error:
        sys.exit(f"bench-compose: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
