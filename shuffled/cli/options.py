"""The options that every command for a running cluster shares."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import click

from shuffled.base.address import DEFAULT_PORT
from shuffled.client.blocking import Client, connect
from shuffled.protocol.registry import DEFAULT_NAMESPACE

_TIMEOUT_S = 10.0

token_file = click.option(
    "--token-file",
    metavar="FILE",
    help="A file with the cluster's token. Else SHUFFLED_TOKEN or SHUFFLED_TOKEN_FILE is used.",
)


def option(flag: str, **settings: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declare a flag that also has a SHUFFLED_* variable."""
    variable = "SHUFFLED_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, envvar=variable, show_envvar=True, show_default=True, **settings)


def connection_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the arguments of `connect_with` to a command."""
    for add in (
        option("--tls-ca", metavar="FILE", help="The cluster's CA, if it uses TLS."),
        token_file,
        option(
            "--timeout",
            metavar="SECONDS",
            default=_TIMEOUT_S,
            help="How long to wait without progress.",
        ),
        option("--namespace", default=DEFAULT_NAMESPACE, help="Where names live."),
        option(
            "--registry",
            metavar="HOST:PORT,...",
            default=f"127.0.0.1:{DEFAULT_PORT}",
            help="The registry's address, and those of its standbys.",
        ),
    ):
        command = add(command)
    return command


def connect_with(
    registry: str, namespace: str, timeout: float, token_file: str | None, tls_ca: str | None
) -> Client:
    return connect(
        registry, token_file=token_file, namespace=namespace, timeout=timeout, tls_ca=tls_ca
    )


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options for connecting to a command, and pass it a client as its first argument."""

    @functools.wraps(command)
    def connected(**arguments: Any) -> None:
        options = {name: arguments.pop(name) for name in inspect.signature(connect_with).parameters}
        with connect_with(**options) as client:
            command(client, **arguments)

    return connection_options(connected)
