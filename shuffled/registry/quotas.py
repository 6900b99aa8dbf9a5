"""How many bytes each namespace holds, and how many it may. No I/O."""

from collections import Counter

from shuffled.base.errors import QuotaError
from shuffled.base.units import format_size
from shuffled.protocol import quotas as m
from shuffled.protocol.registry import Destination
from shuffled.registry.collections import Collections
from shuffled.registry.handlers import handler
from shuffled.registry.model import Collection, Peer
from shuffled.registry.records import QuotaRecord


class Quotas:
    """This class keeps the quotas, and refuses the writes that would go beyond one.

    A version that was replaced does not count, although it may stay for a while.
    """

    def __init__(self, collections: Collections) -> None:
        self._collections = collections
        self._quotas: dict[str, int] = {}
        # At most so much is in use. It is counted again only when a write seems not to fit.
        self._upper_bounds: dict[str, int] = {}
        collections.on_revival = lambda name: self._upper_bounds.pop(name.namespace, None)

    def restore(self, record: QuotaRecord) -> None:
        self._quotas[record.namespace] = record.quota_bytes

    def admit(self, destination: Destination, size_bytes: int) -> None:
        """Raise `QuotaError`, or take note of an output that is about to be committed."""
        if (namespace := self._check(destination, size_bytes)) is not None:
            self._upper_bounds[namespace] += size_bytes

    def _check(self, destination: Destination, size_bytes: int) -> str | None:
        """Return the namespace if it has a quota, and the output is new to it."""
        collections, block = self._collections, destination.block
        id = collections.id_for(destination.collection) if block else destination.collection
        collection = collections.all.get(id)
        name = block.name if block else collections.get(id).name
        namespace, quota_bytes = name.namespace, self._quotas.get(name.namespace)
        if quota_bytes is None or (collection and not collection.lacks(destination)):
            return None
        if self._upper_bounds.get(namespace, quota_bytes + 1) + size_bytes <= quota_bytes:
            return namespace
        old = (
            collections.named.get(name) if block else collections.all.get(destination.source or b"")
        )
        if old and block and not block.overwrite:
            return None  # It has the same content, or is a conflict.
        used_bytes = self._upper_bounds[namespace] = self._sizes(namespace)[namespace]
        old_bytes = _size_bytes(old) if old and not _is_replaced(old) else 0
        if size_bytes > old_bytes and used_bytes - old_bytes + size_bytes > quota_bytes:
            raise QuotaError(
                f"namespace {namespace!r} holds {format_size(used_bytes)}, so its quota of "
                f"{format_size(quota_bytes)} has no room for {format_size(size_bytes)} of "
                f"{name.name!r}: release data that is no longer needed, or raise the quota with "
                "`shuffled quota`"
            )
        return namespace

    def _sizes(self, namespace: str | None = None) -> Counter[str]:
        sizes = Counter[str]()
        for each in self._collections.all.values():
            if namespace in (None, each.name.namespace) and not _is_replaced(each):
                sizes[each.name.namespace] += _size_bytes(each)
        return sizes

    def totals(self) -> list[m.NamespaceTotal]:
        names, sizes = Counter(name.namespace for name in self._collections.named), self._sizes()
        return [
            m.NamespaceTotal(each, names[each], sizes[each], self._quotas.get(each))
            for each in sorted({*sizes, *self._quotas})
        ]

    @handler
    def _list(self, request: m.ListNamespaces, peer: Peer, now: float) -> list[m.NamespaceTotal]:
        return self.totals()

    @handler
    def _check_quota(self, request: m.CheckQuota, peer: Peer, now: float) -> None:
        self._check(request.destination, request.size_bytes)

    @handler
    def _set_quota(self, request: m.SetQuota, peer: Peer, now: float) -> None:
        effects, namespace = self._collections.effects, request.namespace
        effects.check_room()
        self._upper_bounds.pop(namespace, None)
        if request.quota_bytes is None:
            effects.delete(QuotaRecord(namespace, self._quotas.pop(namespace, 0)))
            effects.tell("quota_set", f"{peer} removed the quota of namespace {namespace!r}")
        else:
            effects.save(record := QuotaRecord(namespace, request.quota_bytes))
            self.restore(record)
            size = format_size(record.quota_bytes)
            effects.tell("quota_set", f"{peer} set the quota of namespace {namespace!r} to {size}")


def _is_replaced(collection: Collection) -> bool:
    parent = collection.parent
    return collection.is_replaced or (parent is not None and _is_replaced(parent))


def _size_bytes(collection: Collection) -> int:
    """A lost output keeps its room if it must come back as the same output."""
    outputs, is_kept = collection.outputs.values(), not collection.frees_outputs
    return sum(output.record.size_bytes for output in outputs if is_kept or output.copies)
