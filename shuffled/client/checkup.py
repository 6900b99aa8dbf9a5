"""What `shuffled doctor` finds out, once it has reached the registry."""

from collections.abc import Awaitable
from typing import NamedTuple

from shuffled import config
from shuffled.client.session import Session
from shuffled.config import MIB, format_size
from shuffled.errors import ShuffledError
from shuffled.registry import messages as m
from shuffled.tasks import together
from shuffled.transfer.messages import Examination, Examine
from shuffled.wire.connection import Connection

_LOW_DISK_BYTES = 64 * MIB


class Finding(NamedTuple):
    subject: str
    text: str
    remedy: str | None = None  # a fault has one


async def examine(session: Session) -> list[Finding]:
    statuses = await session.placement.refresh(session.deadline("listing nodes"))
    nodes = [status.info for status in statuses if status.state != "suspect"]
    findings = [
        Finding(
            "nodes",
            f"{status.info} does not answer the registry",
            "look at its log and its machine; its data counts as lost after --lease",
        )
        for status in statuses
        if status.state == "suspect"
    ]
    if any(status.state == "live" for status in statuses):
        findings.append(Finding("nodes", f"{len(nodes)} answer the registry"))
    else:
        remedy = f"start one with `shuffled serve --join {session.options.address}`"
        findings.append(Finding("nodes", "none takes writes", remedy))
    live = [status for status in statuses if status.state != "suspect"]
    for more in await together(_examine_node(session, status, nodes) for status in live):
        findings += more
    if nodes and not any(finding.subject == "route" for finding in findings):
        findings.append(Finding("route", "this machine and all nodes reach all nodes directly"))
    return findings


async def _fault_of(dial: Awaitable[Connection]) -> str | None:
    try:
        (await dial).close()
    except ShuffledError as error:
        return str(error)
    return None


async def _examine_node(
    session: Session, status: m.NodeStatus, nodes: list[m.NodeInfo]
) -> list[Finding]:
    node, routes = status.info, session.routes
    findings, peers = [], [peer for peer in nodes if peer != node]
    async with routes.fetches:
        if fault := await _fault_of(routes.dial_direct(node, config.MIN_PATIENCE_S)):
            findings.append(_no_route("this machine", node, fault))
        try:
            for start in range(0, max(len(peers), 1), config.MAX_FETCHES):
                page = peers[start : start + config.MAX_FETCHES]
                async with routes.connection(node, config.REGISTRY_PATIENCE_S) as connection:
                    request = Examine(node.incarnation, [peer.incarnation for peer in page])
                    result = await connection.call(request)
                faults = zip(page, result.route_faults, strict=True)
                findings += [_no_route(str(node), peer, fault) for peer, fault in faults if fault]
        except ShuffledError as error:
            return [
                *findings,
                Finding("route", f"not even the relay reaches {error}", "see its log"),
            ]
    if result.version != config.VERSION:
        text = f"{node} runs {result.version}, and this machine {config.VERSION}"
        findings.append(Finding("version", text, "install the same release everywhere"))
    return [*findings, _disk(status, result)]


def _no_route(source: str, node: m.NodeInfo, fault: str) -> Finding:
    if node.address.is_loopback:
        remedy = "give it a --listen that is not loopback, and a --join by an outside address"
    else:
        remedy = f"open port {node.port}, or give it an --advertise that can be reached"
    text = f"no route from {source} to {node} ({fault})"
    return Finding("route", text, f"{remedy}; until then the registry relays, which is slower")


def _disk(status: m.NodeStatus, result: Examination) -> Finding:
    node, usage, free = status.info, status.usage, format_size(result.disk_free_bytes)
    if result.disk_fault:
        return Finding("disk", f"{node} cannot spill: {result.disk_fault}", "give it another --dir")
    if result.disk_free_bytes < _LOW_DISK_BYTES:
        return Finding(
            "disk", f"{node} has only {free} free", "make room, or give it another --dir"
        )
    if usage.disk_limit_bytes is not None and usage.copies:
        disk_room = usage.disk_limit_bytes - usage.disk_bytes
        if max(disk_room, usage.memory_limit_bytes - usage.memory_bytes) < config.CHUNK_BYTES:
            return Finding("disk", f"{node} is full", "release data, or raise --memory or --disk")
    return Finding("disk", f"{node} can spill, and has {free} free")
