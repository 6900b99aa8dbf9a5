"""The options that every command for a running cluster shares."""

import functools
from collections.abc import Callable
from typing import Any

import click

from shuffled import config
from shuffled.client.blocking import connect

_TIMEOUT_S = 10.0

token_file = click.option(
    "--token-file",
    metavar="FILE",
    help="A file with the cluster's token. Else SHUFFLED_TOKEN or SHUFFLED_TOKEN_FILE is used.",
)


def option(flag: str, **settings: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A flag that has a SHUFFLED_* variable."""
    variable = "SHUFFLED_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, envvar=variable, show_envvar=True, show_default=True, **settings)


def with_client(command: Callable[..., int | None]) -> Callable[..., int | None]:
    """Adds the options for connecting, and passes a client as the first argument."""

    @option(
        "--registry",
        metavar="HOST:PORT",
        default=f"127.0.0.1:{config.DEFAULT_PORT}",
        help="The registry's address.",
    )
    @option("--namespace", default=config.DEFAULT_NAMESPACE, help="Where names live.")
    @option(
        "--timeout",
        metavar="SECONDS",
        default=_TIMEOUT_S,
        help="How long to wait without progress.",
    )
    @token_file
    @functools.wraps(command)
    def connected(
        registry: str, namespace: str, timeout: float, token_file: str | None, **arguments: Any
    ) -> int | None:
        token = config.find_token(token_file)
        with connect(registry, token=token, namespace=namespace, timeout=timeout) as client:
            return command(client, **arguments)

    return connected
