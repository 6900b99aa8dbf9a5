"""`shuffled doctor`."""

from typing import Any

import click

from shuffled import config
from shuffled.cli import console
from shuffled.cli.options import connect_with, connection_options
from shuffled.client import checkup, portal
from shuffled.client.blocking import Client
from shuffled.client.checkup import Finding
from shuffled.errors import AuthError, ProtocolError, UnreachableError
from shuffled.registry import messages as m

_MOST_OF_A_KIND = 20


@click.command()
@connection_options
def doctor(**options: Any) -> int:
    """Test the registry, the token, versions, disks and routes, and say how to mend a fault."""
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
        client = connect_with(**{**options, "timeout": min(options["timeout"], config.DIAL_S)})
    except UnreachableError as error:
        remedy = "pass its address as --registry; for other machines it needs --listen 0.0.0.0:PORT"
        return [Finding("registry", str(error.__cause__), remedy)]
    except (AuthError, ProtocolError) as error:
        text, _, remedy = str(error).rpartition(": ")
        return [Finding("access" if isinstance(error, AuthError) else "registry", text, remedy)]
    with client:
        return portal.run(_examine_cluster(client))


async def _examine_cluster(client: Client) -> list[Finding]:
    session = client._inner._session()
    address, credentials = session.options.address, session.options.credentials
    access = "the token is right" if credentials.token else "the cluster has no token"
    access += ", and the certificate is trusted" if credentials.ca_pem else ""
    findings = [Finding("registry", f"it answers at {address}"), Finding("access", access)]
    version = await session.registry.call(m.AskVersion(), session.deadline("asking its version"))
    text = f"the registry runs {version}, and this machine {config.VERSION}"
    remedy = None if version == config.VERSION else "install the same release everywhere"
    return [*findings, Finding("version", text, remedy), *await checkup.examine(session)]
