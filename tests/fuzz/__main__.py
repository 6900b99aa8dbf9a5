"""Fuzzes one target under a memory cap. A finding is saved where the tests replay it."""

import argparse
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["shuffled", "tests.fuzz.kernels"]):
    import shuffled.rows.schemas.arrow  # noqa: F401 (else it would be imported later, uninstrumented)
    from tests.fuzz.targets import TARGETS, attempt

FINDINGS = Path(__file__).parent / "findings"


def fuzz(name, corpus, seconds):
    for number, seed in enumerate(TARGETS[name][1]):
        (corpus / str(number)).write_bytes(seed)
    limits = ["-rss_limit_mb=1024", "-malloc_limit_mb=512", "-timeout=10", "-max_len=4096"]
    options = [f"-max_total_time={seconds}", f"-artifact_prefix={FINDINGS}/{name}-", "-verbosity=0"]
    options.append("-print_final_stats=1")
    atheris.Setup([sys.argv[0], str(corpus), *limits, *options], functools.partial(attempt, name))
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--corpus", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.corpus:
        return fuzz(arguments.targets[0], arguments.corpus, arguments.seconds)
    FINDINGS.mkdir(exist_ok=True)
    failures = 0
    for name in arguments.targets or TARGETS:  # libFuzzer ends its process
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory() as corpus:
            options = [name, f"--seconds={arguments.seconds}", f"--corpus={corpus}"]
            failures += (
                subprocess.run([sys.executable, "-m", __package__, *options]).returncode != 0
            )
    return failures


if __name__ == "__main__":
    sys.exit(main())
