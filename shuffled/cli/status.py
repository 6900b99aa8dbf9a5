"""`shuffled status`."""

import json
from typing import Any

import click

from shuffled.cli import console
from shuffled.cli.options import with_client
from shuffled.client import portal
from shuffled.client.blocking import Client
from shuffled.config import format_size
from shuffled.registry import messages as m


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of tables.")
@with_client
def status(client: Client, as_json: bool) -> None:
    """Show the nodes, and what the cluster holds in all namespaces."""
    nodes = portal.run(client._inner._statuses())
    entries = portal.run(client._inner._entries("", None))
    if as_json:
        document = {
            "nodes": [_node_fields(node) for node in nodes],
            "shuffles": [_shuffle_fields(entry) for entry in entries if entry.kind == "shuffle"],
            "blocks": [_block_fields(entry) for entry in entries if entry.kind == "block"],
        }
        click.echo(json.dumps(document, indent=2))
        return
    if nodes:
        header = ["NODE", "ADDRESS", "STATE", "INCARNATION", "MEMORY", "DISK"]
        console.table(header, [_node_row(node) for node in nodes])
    else:
        click.echo("no nodes")
    if entries:
        click.echo()
        rows = [[entry.name.namespace, *entry_row(entry)] for entry in entries]
        console.table(["NAMESPACE", *ENTRY_HEADER], rows)


ENTRY_HEADER = ["NAME", "KIND", "SIZE", "STATE"]


def entry_row(entry: m.Entry) -> list[str]:
    if entry.aborted is not None:
        state = f"aborted: {entry.aborted[:80]}"
    elif entry.kind == "block":
        state = f"version {entry.version}" + (", lost" if entry.lost else "")
    else:
        state = f"{entry.written} of {entry.outputs} maps written"
        state += f", {entry.lost} lost" if entry.lost else ""
    state += f", {entry.short} short of {entry.replicas} replicas" if entry.short else ""
    return [entry.name.name, entry.kind, format_size(entry.size_bytes), state]


def _node_row(node: m.NodeStatus) -> list[object]:
    def share(used_bytes: int, limit_bytes: int | None) -> str:
        limit = "" if limit_bytes is None else f" of {format_size(limit_bytes)}"
        return format_size(used_bytes) + limit

    info, usage = node.info, node.usage
    memory = share(usage.memory_bytes, usage.memory_limit_bytes)
    disk = share(usage.disk_bytes, usage.disk_limit_bytes)
    return [info.name, info.address, node.state, info.incarnation, memory, disk]


# The JSON is public, so its fields are spelled out here and not taken from private classes.


def _node_fields(node: m.NodeStatus) -> dict[str, Any]:
    info, usage = node.info, node.usage
    return {
        "name": info.name,
        "ip": info.ip,
        "port": info.port,
        "incarnation": info.incarnation,
        "host_id": info.host_id,
        "state": node.state,
        "memory_bytes": usage.memory_bytes,
        "memory_limit_bytes": usage.memory_limit_bytes,
        "disk_bytes": usage.disk_bytes,
        "disk_limit_bytes": usage.disk_limit_bytes,
        "copies": usage.copies,
    }


def _shuffle_fields(entry: m.Entry) -> dict[str, Any]:
    return {
        "namespace": entry.name.namespace,
        "name": entry.name.name,
        "bytes": entry.size_bytes,
        "maps": entry.outputs,
        "partitions": entry.partitions,
        "maps_written": entry.written,
        "maps_lost": entry.lost,
        "replicas": entry.replicas,
        "maps_short_of_replicas": entry.short,
        "aborted": entry.aborted,
    }


def _block_fields(entry: m.Entry) -> dict[str, Any]:
    return {
        "namespace": entry.name.namespace,
        "name": entry.name.name,
        "bytes": entry.size_bytes,
        "version": entry.version,
        "lost": bool(entry.lost),
        "replicas": entry.replicas,
        "short_of_replicas": bool(entry.short),
    }
