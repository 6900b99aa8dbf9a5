"""`/metrics`. The components count in plain numbers, which are read only when someone asks.

But for namespaces, every label's values are fixed here, and all are there from the start, so that
`increase` sees the first of each.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from aiohttp import hdrs, web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from shuffled.base.version import VERSION
from shuffled.net.latencies import BOUNDS_S, Latencies
from shuffled.protocol.common import Category, NodeState
from shuffled.protocol.monitoring import RetryCause
from shuffled.protocol.quotas import NamespaceTotal
from shuffled.protocol.registry import Entry
from shuffled.registry.effects import EventKind
from shuffled.server.components import Components, RegistryComponents
from shuffled.server.node import StorageNode

MAX_QUEUE_SERIES = MAX_NAMESPACE_SERIES = (
    500  # Those with a quota come first, and then the largest.
)


class Metrics(Collector):
    """This collector reads the components' counts whenever Prometheus asks."""

    def __init__(self, components: Components) -> None:
        self._components = components
        self._collectors = CollectorRegistry()
        self._collectors.register(self)
        ProcessCollector(registry=self._collectors)

    async def serve(self, request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get(hdrs.ACCEPT, ""))
        return web.Response(body=encode(self._collectors), headers={"Content-Type": content_type})

    def collect(self) -> Iterator[Metric]:
        components = self._components
        yield _gauge("build_info", "Always 1.", version={VERSION: 1})
        yield _gauge("ready", "1 while /readyz is 200.", components.why_not_ready() is None)
        yield _counter("refused_logins", "Wrong tokens, keys and links.", components.gate.refusals)
        if components.certified:
            expires_at = components.certified.get().expires_at
            yield _gauge("certificate_expiry_timestamp_seconds", "Or its CA's.", expires_at)
        if components.node:
            yield from _of_node(components.node)
        if components.registry:
            yield _gauge("leader", "1 while this registry leads.", not components.is_standby)
        if components.registry and not components.is_standby:
            yield from _of_registry(components.registry)


def _of_node(node: StorageNode) -> Iterator[Metric]:
    service, traffic, usage = node.service, node.service.traffic, node.store.usage
    data = {"sent": traffic.bytes_sent, "received": traffic.bytes_received}
    wire = {"sent": traffic.wire_bytes_sent, "received": traffic.wire_bytes_received}
    yield _counter("node_data_bytes", "Data before compression.", direction=data)
    yield _counter("node_wire_bytes", "Data as it crossed the link.", direction=wire)
    durations = HistogramMetricFamily(
        "shuffled_node_request_duration_seconds", "Time to answer a request.", labels=["operation"]
    )
    for kind, latencies in service.latencies.items():
        durations.add_metric([kind.__name__.lower()], _buckets(latencies), latencies.total_s)
    yield durations
    yield _counter(
        "node_stale_refusals", "Requests for another incarnation.", service.stale_refusals
    )
    yield _counter(
        "node_full_refusals", "Writes that found no room.", service.appends.full_refusals
    )
    yield _counter("node_disk_faults", "Copies that the disk damaged.", service.disk_faults)
    yield _counter("node_memory_faults", "Copies damaged in memory.", service.memory_faults)
    yield _counter("node_spilled_bytes", "Data that went to disk.", node.store.spilled_bytes)
    disk_limit_bytes = math.inf if usage.disk_limit_bytes is None else usage.disk_limit_bytes
    yield _gauge("node_memory_bytes", "Data in memory.", usage.memory_bytes)
    yield _gauge("node_memory_limit_bytes", "The node's --memory.", usage.memory_limit_bytes)
    yield _gauge("node_disk_bytes", "Data in files.", usage.disk_bytes)
    yield _gauge("node_disk_limit_bytes", "The node's --disk.", disk_limit_bytes)
    unpersisted_bytes = sum(copy.size_bytes for copy in node.store.unpersisted.values())
    yield _gauge(
        "node_unpersisted_bytes", "Data that --persist has yet to write.", unpersisted_bytes
    )
    yield _gauge("node_copies", "Copies held.", usage.copies)


def _of_registry(registry: RegistryComponents) -> Iterator[Metric]:
    monitor, relay = registry.service.monitor, registry.relay
    entries, ages_s = monitor.entries(), [age_s for *_, age_s in monitor.waits.current()]
    states = Counter(node.state for node in monitor.nodes())
    names, sizes = Counter(entry.category for entry in entries), Counter[Category]()
    for entry in entries:
        sizes[entry.category] += entry.size_bytes
    yield _gauge("nodes", "Nodes that are not dead.", state=_each(NodeState, states))
    yield _gauge("dead_nodes", "Without a successor, for a day.", len(monitor.dead_nodes()))
    yield from _of_namespaces(monitor.state.quotas.totals())
    yield from _of_queues(entries)
    moved = {"written": monitor.meter.written_bytes, "read": monitor.meter.read_bytes}
    yield _counter("client_bytes", "Data that clients have moved.", direction=moved)
    yield _counter("refused_writes", "For room or a quota.", monitor.health.refused_writes)
    yield _gauge("names", "Names in all namespaces.", kind=_each(Category, names))
    yield _gauge("stored_bytes", "Their size, without replicas.", kind=_each(Category, sizes))
    yield _gauge("outputs_lost", "Outputs with no copy left.", sum(e.lost for e in entries))
    yield _gauge("copies_missing", "Copies short of replicas.", monitor.missing_copies())
    retries, events = _each(RetryCause, monitor.retries), _each(EventKind, monitor.events)
    yield _counter("retries", "Attempts made again by any client or node.", cause=retries)
    yield _counter("events", "What has happened to nodes and their data.", event=events)
    yield _gauge("waits", "Calls that wait for other processes.", len(ages_s))
    yield _gauge("longest_wait_seconds", "The age of the oldest wait.", max(ages_s, default=0))
    yield _counter("relayed_bytes", "Bytes through the relay, both ways.", relay.relayed_bytes)
    yield _gauge("relay_tunnels", "Connections through the relay.", relay.tunnels)
    yield HistogramMetricFamily(
        "shuffled_registry_request_duration_seconds",
        "Time to answer a request that does not wait for news.",
        _buckets(monitor.latencies),
        monitor.latencies.total_s,
    )


def _of_namespaces(totals: list[NamespaceTotal]) -> Iterator[Metric]:
    totals.sort(key=lambda each: (each.quota_bytes is None, -each.size_bytes))
    shown = {_label(each.namespace): each for each in totals[:MAX_NAMESPACE_SERIES]}
    sizes = {label: each.size_bytes for label, each in shown.items()}
    names = {label: each.names for label, each in shown.items()}
    quotas = {k: each.quota_bytes for k, each in shown.items() if each.quota_bytes is not None}
    yield _gauge("namespace_bytes", "Its data, without replicas.", namespace=sizes)
    yield _gauge("namespace_names", "Its names.", namespace=names)
    yield _gauge("namespace_quota_bytes", "Its quota, if it has one.", namespace=quotas)


def _of_queues(entries: list[Entry]) -> Iterator[Metric]:
    queues = [(entry.name, entry.backlog) for entry in entries if entry.backlog]
    queues.sort(key=lambda each: -each[1].unread - each[1].uncommitted)
    shown = {(_label(n.namespace), _label(n.name)): each for n, each in queues[:MAX_QUEUE_SERIES]}
    for name, field, help in [
        ("capacity_items", "capacity", "The unread items at which producers wait."),
        ("unread_items", "unread", "Items that no step has had."),
        ("uncommitted_items", "uncommitted", "Items that a step has had, and no commit has freed."),
        ("waiting_producers", "waiting_producers", "Clients that wait for room."),
        ("waiting_trainers", "waiting_trainers", "Clients that wait for items."),
    ]:
        family = GaugeMetricFamily(f"shuffled_queue_{name}", help, labels=["namespace", "queue"])
        for labels, backlog in shown.items():
            family.add_metric(labels, getattr(backlog, field))
        yield family


def _label(text: str) -> str:
    """A name may have surrogates, which UTF-8 cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def _each(literal: Any, counts: Counter[Any]) -> dict[str, int]:
    return {value: counts[value] for value in get_args(literal)}


def _gauge(name: str, help: str, value: float = 0, **label: Mapping[str, float]) -> Metric:
    return _filled(GaugeMetricFamily(f"shuffled_{name}", help, labels=list(label)), value, label)


def _counter(name: str, help: str, value: float = 0, **label: Mapping[str, float]) -> Metric:
    return _filled(CounterMetricFamily(f"shuffled_{name}", help, labels=list(label)), value, label)


def _filled(
    family: GaugeMetricFamily | CounterMetricFamily,
    value: float,
    label: dict[str, Mapping[str, float]],
) -> Metric:
    """Give the family one value or, if there is a label, one for each value of that."""
    if not label:
        family.add_metric([], value)
    for values in label.values():
        for key, each in values.items():
            family.add_metric([key], each)
    return family


def _buckets(latencies: Latencies) -> list[tuple[str, int]]:
    bounds = map(floatToGoString, BOUNDS_S)
    return list(zip(bounds, itertools.accumulate(latencies.counts), strict=True))
