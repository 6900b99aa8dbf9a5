"""Finds the earlier version from which a node can fetch an output as a difference. No I/O."""

from shuffled.protocol.registry import Base
from shuffled.registry.collections import Collections
from shuffled.registry.kinds.weights import Series
from shuffled.registry.model import Member, Output


class Bases:
    def __init__(self, collections: Collections, series: Series) -> None:
        self._collections = collections
        self._series = series

    def find(self, puller: Member, output: Output) -> Base | None:
        for earlier in self._earlier(output):
            holders = [each for each in output.copies if each.live and each in earlier.copies]
            if holders and puller in earlier.copies:
                incarnations = [each.info.incarnation for each in holders]
                ids = [earlier.copies[each] for each in holders]
                return Base(
                    earlier.copies[puller], incarnations, ids, next(iter(output.collection.metas))
                )
        return None

    def _earlier(self, output: Output) -> list[Output]:
        record = output.collection.record
        if record.spec.kind != "block":
            return self._series.earlier(output)
        # A version that waits for its replicas has not yet taken the name.
        earlier = (self._collections.bases if record.version else self._collections.named).get(
            record.name
        )
        is_block = earlier is not None and earlier.record.spec.kind == "block"
        return (
            [*earlier.outputs.values()]
            if earlier and is_block and earlier is not output.collection
            else []
        )

    def end_if_served(self, output: Output, now: float) -> None:
        """The version before a block has no use once its hosts all have the new one."""
        name = output.collection.record.name
        base = self._collections.bases.get(name)
        if base and self._collections.named.get(name) is output.collection:
            hosts = {each.info.host_id for each in output.copies}
            spread = base.outputs[0].spread
            if not spread or all(each.info.host_id in hosts for each in spread.extra):
                self._collections.end_base(name, now)
