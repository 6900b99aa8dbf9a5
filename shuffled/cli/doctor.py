"""`shuffled doctor`."""

from typing import Any

import click

from shuffled.base.errors import (
    AuthError,
    ProtocolError,
    StandbyError,
    UnreachableError,
    VersionError,
)
from shuffled.cli import console
from shuffled.cli.options import connect_with, connection_options
from shuffled.client.admin import Admin
from shuffled.client.diagnostics import Finding
from shuffled.net.connection import CONNECT_TIMEOUT_S

_MOST_OF_A_KIND = 20


@click.command()
@connection_options
def doctor(**options: Any) -> int:
    """Test the registry, the token, versions, disks and routes, and say how to repair a fault."""
    findings = _examine(options)
    shown: dict[tuple[str, bool], int] = {}
    for subject, text, remedy in findings:
        kind = subject, remedy is None
        shown[kind] = shown.get(kind, 0) + 1
        if shown[kind] <= _MOST_OF_A_KIND:
            click.echo(console.printable(f"{'FAULT' if remedy else 'ok':<6}{subject:<10}{text}"))
            if remedy:
                click.echo(f"{'':<16}{console.printable(remedy)}")
    if hidden := sum(max(0, count - _MOST_OF_A_KIND) for count in shown.values()):
        click.echo(f"and {hidden} more like these")
    faults = sum(finding.remedy is not None for finding in findings)
    click.echo(f"{faults} fault{'s' * (faults != 1)}" if faults else "no faults")
    return int(faults > 0)


def _examine(options: dict[str, Any]) -> list[Finding]:
    try:
        client = connect_with(**{**options, "timeout": min(options["timeout"], CONNECT_TIMEOUT_S)})
    except UnreachableError as error:
        remedy = "pass its address as --registry; for other machines it needs --listen 0.0.0.0:PORT"
        if isinstance(error.__cause__, StandbyError):
            remedy = "pass all registries as --registry; their logs show a fault of the database"
        return [Finding("registry", str(error.__cause__), remedy)]
    except AuthError as error:
        return [Finding("access", str(error), "run this with the registry's token and its CA")]
    except VersionError as error:
        return [Finding("version", str(error), "run this with the release that the registry runs")]
    except ProtocolError as error:
        return [Finding("registry", str(error), "pass the registry's address as --registry")]
    with client:
        return Admin(client).diagnose()
