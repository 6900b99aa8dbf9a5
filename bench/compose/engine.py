"""The Docker engine: running its commands, building the image, and removing what a run made."""

import contextlib
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
LABEL = "shuffled.bench"
LOCAL_BASE = "shuffled-base"  # what docker/make-base makes, with WHEELS
LOCAL_BUILDER = "shuffled-builder"
WHEELS = "docker/wheels"

COMMAND_S = 120
BUILD_S = 1200
SWEEP_S = 60
SETTLE_S = 1

_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class BenchError(Exception):
    """A failure that its message explains."""


def say(text):
    print(text, file=sys.stderr, flush=True)


def run(*command, timeout_s=COMMAND_S, env=None):
    """The command's output. It has a session of its own, so Ctrl-C ends it only by way of us."""
    command = list(map(str, command))
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=timeout_s)
        except subprocess.TimeoutExpired:
            raise BenchError(f"`{shlex.join(command)}` took over {timeout_s} s") from None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
    if process.returncode:
        last_lines = [*output.splitlines()[-15:], *errors.splitlines()[-15:]]
        raise BenchError("\n".join([f"`{shlex.join(command)}` failed:", *last_lines]))
    return output.strip()


def succeeds(*command, **options):
    try:
        run(*command, **options)
    except (BenchError, FileNotFoundError):
        return False
    return True


def compose_command():
    """Compose is a plugin of `docker` or a program of its own. None if it is neither."""
    if succeeds("docker", "compose", "version"):
        return ["docker", "compose"]
    return ["docker-compose"] if shutil.which("docker-compose") else None


def why_unusable():
    if not shutil.which("docker"):
        return "it needs Docker, and `docker` is not on PATH"
    if not succeeds("docker", "version"):
        return "it needs a Docker engine, and none answers `docker version`"
    return None if compose_command() else "it needs Docker Compose"


def has_local_base():
    return (ROOT / WHEELS).is_dir() and succeeds(
        "docker", "image", "inspect", LOCAL_BASE, LOCAL_BUILDER
    )


def choose_base():
    """The base image, and the build's arguments for it. A local one is made if none can be had."""
    if not has_local_base():
        official = (ROOT / "docker/Dockerfile").read_text().partition("ARG BASE=")[2].split()[0]
        if succeeds("docker", "pull", official, timeout_s=BUILD_S):
            return official, {}
        say(f"{official} cannot be pulled: running docker/make-base")
        run(ROOT / "docker/make-base", timeout_s=BUILD_S, env={"PYTHON": sys.executable})
    return LOCAL_BASE, {"WHEELS": WHEELS, "BUILDER": LOCAL_BUILDER}


def _build(dockerfile, tag, **arguments):
    flags = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    command = ["docker", "build", "--force-rm", "--file", dockerfile, "--tag", tag, *flags, "."]
    run(*command, timeout_s=BUILD_S)
    return tag


class Run:
    """Owns all that bears its label, and removes it however the `with` ends."""

    def __init__(self, name=None):
        self.name = name or f"shuffled-bench-{secrets.token_hex(4)}"

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        with _uninterrupted():
            self._sweep()
            if kind:  # the engine finishes what a command had asked for before it was ended
                time.sleep(SETTLE_S)
                self._sweep()

    def extend(self, image):
        """That image with the benchmark's code and label."""
        return _build("bench/compose/Dockerfile", f"{self.name}:base", BASE=image, RUN=self.name)

    def build(self):
        """docker/Dockerfile, on a base with the benchmark's code and label."""
        base, arguments = choose_base()
        return _build("docker/Dockerfile", self.name, BASE=self.extend(base), **arguments)

    def leftovers(self):
        """Ids by kind, in an order in which they can be removed."""
        listings = {"container": ["--all"], "network": [], "volume": [], "image": ["--all"]}
        mine = ["--quiet", f"--filter=label={LABEL}={self.name}"]
        found = {k: run("docker", k, "ls", *flags, *mine).split() for k, flags in listings.items()}
        return {kind: ids for kind, ids in found.items() if ids}

    def _sweep(self):
        flags = {"container": ["--force", "--volumes"], "image": ["--force"]}
        give_up_at = time.monotonic() + SWEEP_S
        while leftovers := self.leftovers():
            if time.monotonic() > give_up_at:
                raise BenchError(f"could not remove all of {self.name}: {leftovers}")
            for kind, ids in leftovers.items():  # an image may go with its child, or only after it
                succeeds("docker", kind, "rm", *flags.get(kind, []), *ids)


@contextlib.contextmanager
def _uninterrupted():
    handlers = {number: signal.signal(number, lambda *_: None) for number in _INTERRUPTS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def interrupt_on_signals():
    """Let a SIGTERM or a closed terminal end the run as Ctrl-C does, with its clean-up."""
    for number in _INTERRUPTS:
        if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # under nohup
            signal.signal(number, signal.default_int_handler)
