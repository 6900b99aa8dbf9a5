"""How nodes and names are shown: one definition for the commands, `/v1` and the status page."""

from typing import Any

from shuffled.base.units import format_size
from shuffled.protocol import registry as m
from shuffled.protocol.common import NodeStatus
from shuffled.protocol.monitoring import Overview
from shuffled.protocol.quotas import NamespaceTotal

# The JSON is public, so its fields are spelled out here and not taken from private classes.

LISTS = {"shuffles": "shuffle", "datasets": "dataset", "blocks": "block", "queues": "queue"}


def nodes_json(nodes: list[NodeStatus]) -> dict[str, Any]:
    return {"nodes": [_node_fields(node) for node in nodes]}


def entries_json(entries: list[m.Entry], key: str) -> dict[str, Any]:
    return {key: [_entry_fields(entry) for entry in entries if entry.category == LISTS[key]]}


def namespaces_json(totals: list[NamespaceTotal]) -> dict[str, Any]:
    fields = "namespace", "names", "bytes", "quota_bytes"
    rows = ((each.namespace, each.names, each.size_bytes, each.quota_bytes) for each in totals)
    return {"namespaces": [dict(zip(fields, row, strict=True)) for row in rows]}


def status_json(
    overview: Overview, entries: list[m.Entry], totals: list[NamespaceTotal]
) -> dict[str, Any]:
    document = ({"leader": overview.leader} if overview.leader else {}) | nodes_json(overview.nodes)
    document |= namespaces_json(totals)
    for key in LISTS:
        document |= entries_json(entries, key)
    return document


def _node_fields(node: NodeStatus) -> dict[str, Any]:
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


def _entry_fields(entry: m.Entry) -> dict[str, Any]:
    common = {"namespace": entry.name.namespace, "name": entry.name.name, "bytes": entry.size_bytes}
    if entry.category == "block":
        return common | {
            "version": entry.version,
            "lost": bool(entry.lost),
            "unavailable": bool(entry.unavailable),
            "replicas": entry.replicas,
            "short_of_replicas": bool(entry.short),
        }
    if backlog := entry.backlog:
        return common | {
            "capacity": backlog.capacity,
            "unread": backlog.unread,
            "uncommitted": backlog.uncommitted,
            "finished": backlog.is_finished,
            "waiting_producers": backlog.waiting_producers,
            "waiting_trainers": backlog.waiting_trainers,
            "items_lost": entry.lost,
            "items_unavailable": entry.unavailable,
            "replicas": entry.replicas,
            "items_short_of_replicas": entry.short,
        }
    outputs = f"{entry.noun}s"
    return common | {
        outputs: entry.outputs,
        **({"partitions": entry.partitions} if entry.partitions else {}),
        f"{outputs}_written": entry.written,
        f"{outputs}_lost": entry.lost,
        f"{outputs}_unavailable": entry.unavailable,
        "replicas": entry.replicas,
        f"{outputs}_short_of_replicas": entry.short,
        "aborted": entry.aborted,
    }


# For people.


def state_of(entry: m.Entry) -> str:
    state = entry.summary if entry.aborted is None else f"aborted: {entry.aborted[:80]}"
    if entry.unavailable and entry.aborted is None:
        count = "" if entry.category == "block" else f"{entry.unavailable} "
        state += f", {count}without a live copy"
    return state + (f", {entry.short} short of {entry.replicas} replicas" if entry.short else "")


def format_use(used_bytes: int, limit_bytes: int | None) -> str:
    limit = "" if limit_bytes is None else f" of {format_size(limit_bytes)}"
    return format_size(used_bytes) + limit
