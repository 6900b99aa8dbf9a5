"""The `shuffled` command."""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from typing import NoReturn

import click

from shuffled.base.version import VERSION
from shuffled.cli.console import EXPECTED, describe

_BLOCK_COMMANDS = ("put", "get", "ls", "rm")
_NAMES = ["serve", "status", "doctor", "drain", "quota", "move-journal", "url", *_BLOCK_COMMANDS]
_NAMES += ["shuffle", "cache", "demo"]


class _Commands(Mapping[str, click.Command]):
    """Each command is imported when it is asked for, so that none waits for the others' modules."""

    def __getitem__(self, name: str) -> click.Command:
        if name not in _NAMES:
            raise KeyError(name)
        function = name.replace("-", "_")
        module = "blocks" if name in _BLOCK_COMMANDS else function
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{module}"), function)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_NAMES)

    def __len__(self) -> int:
        return len(_NAMES)


@click.group(
    commands=_Commands(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(VERSION, message="shuffled %(version)s")
def commands() -> None:
    """A peer-to-peer shuffle and block transfer service."""


def _terminated(number: int, _: object) -> NoReturn:
    raise SystemExit(128 + number)  # Unwinding removes partial output and children.


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, _terminated)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it is ignored.
        signal.signal(signal.SIGHUP, _terminated)
    try:
        # What a command imports stays, so neither a collection nor the exit need look at it.
        gc.disable()
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Else NumPy starts one for each core.
        commands.commands.get(name := "".join(sys.argv[1:2]))
        gc.freeze()
        gc.enable()
        status = commands.main(prog_name="shuffled", standalone_mode=False) or 0
        # This command has closed and flushed all it wrote, and Python is slow to free the rest.
        (os._exit if name == "shuffle" else sys.exit)(status)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "shuffled"
        _fail(f"{error.format_message()} See `{path} --help`.", error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        _fail("interrupted", 128 + signal.SIGINT)
    except EXPECTED as error:
        if os.environ.get("SHUFFLED_TRACEBACK"):
            raise
        _fail(describe(error), 1)


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"shuffled: {message}", err=True)
    sys.exit(status)
