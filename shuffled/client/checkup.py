"""What `shuffled doctor` finds out, once it has reached the registry."""

from collections.abc import Awaitable, Iterator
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
_MOST_SOURCES = 8


class Finding(NamedTuple):
    subject: str
    text: str
    remedy: str | None = None  # a fault has one


# Why a node cannot be dialled, by the node and then by where it was tried from.
_RouteFaults = dict[m.NodeInfo, dict[str, str]]


async def examine(session: Session) -> list[Finding]:
    deadline = session.deadline("listing the cluster")
    statuses = await session.placement.refresh(deadline)
    answering = [status for status in statuses if status.state != "suspect"]
    nodes, faults = [status.info for status in answering], _RouteFaults()
    findings = list(_of_states(statuses, session))
    for more in await together(_examine_node(session, each, nodes, faults) for each in answering):
        findings += more
    findings += [_no_route(node, faults[node]) for node in nodes if node in faults]
    if nodes and not any(finding.subject == "route" for finding in findings):
        findings.append(Finding("route", "this machine and all nodes reach all nodes directly"))
    return [*findings, *_of_data(await session.registry.call(m.ListNames(None), deadline))]


def _of_states(statuses: list[m.NodeStatus], session: Session) -> Iterator[Finding]:
    if live := sum(status.state == "live" for status in statuses):
        yield Finding("nodes", f"{live} live")
    else:
        remedy = f"start one with `shuffled serve --join {session.options.address}`"
        yield Finding("nodes", "none takes writes", remedy)
    for status in statuses:
        if status.state == "suspect":
            remedy = "look at its log and its machine; its data counts as lost after --lease"
            yield Finding("nodes", f"{status.info} does not answer the registry", remedy)
        elif status.state == "draining":
            yield Finding("nodes", f"{status.info} is draining, with {status.usage.copies} copies")


def _of_data(entries: list[m.Entry]) -> Iterator[Finding]:
    for entry in entries:
        what = f"{entry.kind} {entry.name.name!r} in namespace {entry.name.namespace!r}"
        if entry.lost:
            remedy = (
                "write it again or `shuffled rm` it; with more replicas it would outlast a node"
            )
            yield Finding(
                "data", f"{what} has lost {entry.lost} of {entry.outputs} outputs", remedy
            )
        elif entry.short:
            remedy = "unless that passes, add nodes or give them more --memory or --disk"
            yield Finding("data", f"{what} has fewer than its {entry.replicas} replicas", remedy)


async def _fault_of(dial: Awaitable[Connection]) -> str | None:
    try:
        (await dial).close()
    except ShuffledError as error:
        return str(error)
    return None


async def _examine_node(
    session: Session, status: m.NodeStatus, nodes: list[m.NodeInfo], faults: _RouteFaults
) -> list[Finding]:
    node, routes = status.info, session.routes
    peers = [peer for peer in nodes if peer != node]
    async with routes.fetches:
        if fault := await _fault_of(routes.dial_direct(node, config.MIN_PATIENCE_S)):
            faults.setdefault(node, {})["this machine"] = fault
        try:
            for start in range(0, max(len(peers), 1), config.MAX_FETCHES):
                page = peers[start : start + config.MAX_FETCHES]
                async with routes.connection(node, config.REGISTRY_PATIENCE_S) as connection:
                    request = Examine(node.incarnation, [peer.incarnation for peer in page])
                    result = await connection.call(request)
                for peer, fault in zip(page, result.route_faults, strict=True):
                    if fault:
                        faults.setdefault(peer, {})[f"node {node.name!r}"] = fault
        except ShuffledError as error:
            return [Finding("route", f"not even the relay reaches {error}", "see its log")]
    findings = [_disk(status, result)]
    if result.version != config.VERSION:
        text = f"{node} runs {result.version}, and this machine {config.VERSION}"
        findings.append(Finding("version", text, "install the same release everywhere"))
    return findings


def _no_route(node: m.NodeInfo, faults: dict[str, str]) -> Finding:
    sources = sorted(faults)
    more = f" and {len(sources) - _MOST_SOURCES} more" if len(sources) > _MOST_SOURCES else ""
    text = f"no route to {node} from {', '.join(sources[:_MOST_SOURCES])}{more}"
    remedy = f"its --listen and --advertise must lead to it, and port {node.port} be open"
    return Finding("route", f"{text} ({faults[sources[0]]})", f"{remedy}; the registry relays now")


def _disk(status: m.NodeStatus, result: Examination) -> Finding:
    node, usage, free = status.info, status.usage, format_size(result.disk_free_bytes)
    if result.disk_fault:
        return Finding("disk", f"{node} cannot spill: {result.disk_fault}", "give it another --dir")
    if result.disk_free_bytes < _LOW_DISK_BYTES:
        return Finding(
            "disk", f"{node} has only {free} free", "make room, or give it another --dir"
        )
    text = f"{node} can spill, and its disk has {free} free"
    if usage.disk_limit_bytes is None:
        return Finding("disk", text)
    disk_room = usage.disk_limit_bytes - usage.disk_bytes
    if max(disk_room, usage.memory_limit_bytes - usage.memory_bytes) < config.CHUNK_BYTES:
        return Finding("disk", f"{node} is full", "release data, or raise --memory or --disk")
    return Finding("disk", f"{text}, of which --disk allows {format_size(disk_room)}")
