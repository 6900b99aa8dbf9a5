"""`shuffled status`."""

import asyncio
import json
import math
import shutil
import sys
import time
from collections.abc import Iterator
from typing import NoReturn

import click

from shuffled.base.deadline import POLL_S, Deadline
from shuffled.base.errors import UnreachableError
from shuffled.base.units import format_age, format_size
from shuffled.cli import console
from shuffled.cli.options import with_client
from shuffled.cli.quota import namespace_lines
from shuffled.client.admin import Admin
from shuffled.client.blocking import Client
from shuffled.client.core.session import Options
from shuffled.net.connection import Counters
from shuffled.protocol import registry as m
from shuffled.protocol.common import NodeStatus
from shuffled.protocol.monitoring import Overview, Progress, Survey
from shuffled.server import views
from shuffled.transfer.registry_client import RegistryClient

_REFRESH_S = 1.0
_REST_PER_WORK = 10  # A registry that is slow to answer is asked less often.
_LEVELS, _PLAIN_LEVELS = " ▁▂▃▄▅▆▇█", " .:-=+*%#"
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"

ENTRY_HEADER = ["NAME", "KIND", "SIZE", "STATE"]


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of tables.")
@click.option("--watch", is_flag=True, help="Show what the status page does, until Ctrl-C.")
@with_client
def status(client: Client, as_json: bool, watch: bool) -> None:
    """Show the nodes, and what the cluster holds in all namespaces."""
    if watch and as_json:
        raise click.UsageError("--watch is for people and --json for programs: choose one.")
    admin = Admin(client)
    if watch:
        client.close()  # The node of a job that has ended would otherwise stay for it.
        asyncio.run(_watch(admin.options))
    overview, entries, totals = admin.overview(), admin.names(), admin.namespaces()
    if as_json:
        click.echo(json.dumps(views.status_json(overview, entries, totals), indent=2))
        return
    sections = list(_of_cluster(overview))
    if totals:
        sections.append(namespace_lines(totals))
    if entries:
        sections.append(_entry_lines(entries))
    if overview.waits:
        sections.append(_wait_lines(overview))
    click.echo("\n\n".join(map("\n".join, sections)))


def entry_row(entry: m.Entry) -> list[str]:
    return [
        entry.name.name,
        entry.kind,
        format_size(entry.size_bytes),
        views.state_of(entry),
    ]


def _entry_lines(entries: list[m.Entry]) -> list[str]:
    rows = [[entry.name.namespace, *entry_row(entry)] for entry in entries]
    return console.table_lines(["NAMESPACE", *ENTRY_HEADER], rows)


def _wait_lines(overview: Overview) -> list[str]:
    waits = [[format_age(each.age_s), each.who, each.what] for each in overview.waits]
    return console.table_lines(["WAITED", "WHO", "FOR"], waits) + _more(overview.more_waits)


def _of_cluster(overview: Overview) -> Iterator[list[str]]:
    if overview.leader:
        yield [f"leader: {console.printable(overview.leader)}"]
    if overview.problems:
        yield [console.printable(f"problem: {each.text}") for each in overview.problems]
    header = ["NODE", "ADDRESS", "STATE", "INCARNATION", "MEMORY", "DISK"]
    rows = list(map(_node_row, overview.nodes))
    for info in (each.info for each in overview.dead_nodes):
        rows.append([info.name, info.address, "dead", info.incarnation, "", ""])
    yield console.table_lines(header, rows) if rows else ["no nodes"]


def _node_row(node: NodeStatus) -> list[object]:
    info, usage = node.info, node.usage
    memory = views.format_use(usage.memory_bytes, usage.memory_limit_bytes)
    disk = views.format_use(usage.disk_bytes, usage.disk_limit_bytes)
    return [info.name, info.address, node.state, info.incarnation, memory, disk]


async def _watch(options: Options) -> NoReturn:
    """Show the status again and again, also across a restart of the registry."""
    registry = RegistryClient(options.addresses, options.credentials, None, Counters())
    registry.start()
    try:
        while True:
            began, deadline = time.monotonic(), Deadline(options.timeout_s, "watching the cluster")
            try:
                sections = list(_sections(await registry.call(Survey(), deadline)))
                rest_s = min(_REST_PER_WORK * (time.monotonic() - began), POLL_S)
            except UnreachableError as error:
                cause = console.describe(error.__cause__ or error)
                sections, rest_s = [[f"still trying: {cause}"]], 0.0
            _draw(sections)
            await asyncio.sleep(max(_REFRESH_S, rest_s))
    finally:
        await registry.close()


def _sections(overview: Overview) -> Iterator[list[str]]:
    yield from _of_cluster(overview)
    if overview.namespaces:
        yield namespace_lines(overview.namespaces) + _more(overview.more_namespaces)
    if overview.names:
        header, *rows = _entry_lines([progress.entry for progress in overview.names])
        lines = [header]
        for row, progress in zip(rows, overview.names, strict=True):
            lines += [row, *(f"    {detail}" for detail in _details(progress))]
        yield lines + _more(overview.more_names)
    if overview.waits:
        yield _wait_lines(overview)
    events = [[format_age(each.age_s), each.text] for each in overview.history]
    yield console.table_lines(["AGO", "WHAT"], events)


def _details(progress: Progress) -> Iterator[str]:
    if progress.missing:
        yield console.printable(progress.missing)
    if skew := progress.skew:
        levels = _LEVELS if "utf" in sys.stdout.encoding.lower() else _PLAIN_LEVELS
        top = len(levels) - 1
        picture = "".join(levels[min(max(math.ceil(bar * top), 0), top)] for bar in skew.bars)
        yield f"[{picture}]"
        yield console.printable(skew.summary)


def _more(count: int) -> list[str]:
    return [f"and {count} more"] if count else []


def _draw(sections: list[list[str]]) -> None:
    """Draw a screen in place on a terminal, and otherwise below the last one."""
    if not sys.stdout.isatty():
        click.echo("".join("\n".join(section) + "\n\n" for section in sections))
        return
    screen = console.fit(sections, *shutil.get_terminal_size())
    click.echo(
        _HOME + "".join(f"{line}{_CLEAR_LINE}\n" for line in screen) + _CLEAR_BELOW, nl=False
    )
