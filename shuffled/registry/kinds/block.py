"""The rules of a block: when a version takes the name, and how long the last one stays. No I/O."""

from collections import OrderedDict
from collections.abc import Sequence

from shuffled.base.errors import ConflictError
from shuffled.base.units import MIB
from shuffled.protocol.codec import asdict, recast, replace
from shuffled.protocol.common import Name
from shuffled.protocol.kinds import block as m
from shuffled.registry.collections import Collections, check_kind
from shuffled.registry.handlers import handler
from shuffled.registry.locating import Locating
from shuffled.registry.model import Collection, Output, Peer
from shuffled.registry.records import CollectionRecord, StoredName, Tombstone

MAX_PUTS_WATCHED = 4096  # whose progress is remembered for those who wait
MAX_CACHE_BYTES = 32 * MIB
_ENTRY_BYTES = 200  # Python needs about so much for an entry of the cache beside its content.
STAGED_S = 60.0  # a new version waits this long for its silent writer to publish it


class BlockRecord(CollectionRecord, tag="block", kw_only=True):
    """This record keeps one version of a block. While its version is 0, it is staged."""


class ContentCache:
    """This keeps the bytes of small blocks in memory, and forgets those used longest ago."""

    def __init__(self) -> None:
        self._contents = OrderedDict[Collection, bytes]()
        self._size_bytes = 0

    def get(self, block: Collection) -> bytes | None:
        if (content := self._contents.get(block)) is not None:
            self._contents.move_to_end(block)
        return content

    def add(self, block: Collection, content: bytes) -> None:
        self.forget(block)
        self._contents[block] = content
        self._size_bytes += _ENTRY_BYTES + len(content)
        while self._size_bytes > MAX_CACHE_BYTES:
            self.forget(next(iter(self._contents)))

    def forget(self, block: Collection) -> None:
        if (content := self._contents.pop(block, None)) is not None:
            self._size_bytes -= _ENTRY_BYTES + len(content)


class BlockState(Collection):
    """This collection is one version of a block.

    A version that overwrites another and wants replicas is staged until it has them, so that the
    old version stays until the new one is as safe.
    """

    spec_type = m.BlockSpec
    record_type = BlockRecord
    release_fate = "was deleted"

    previous: "BlockState | None" = None  # the version that it overwrites, while that is of use
    cache: ContentCache | None = None  # which has been given its bytes
    _ttl_from: float | None = None

    def clear(self) -> None:
        super().clear()
        if self.cache:
            self.cache.forget(self)

    def explain_conflict(self, number: int) -> str:
        return f"{self} exists with other content: pass overwrite=True or --overwrite"

    def expiry(self, now: float) -> tuple[float, str]:
        """The ttl of a block counts from its put. A read puts its end off only while it lasts."""
        if self.is_staged:
            return now + STAGED_S, "was dropped unpublished, as its writer fell silent"
        if self._ttl_from is None:
            self._ttl_from = now
        return super().expiry(self._ttl_from)

    def kept_bases(self) -> list[Collection]:
        previous = self.previous
        return [previous] if previous and not (self.is_staged or previous.has_ended) else []

    def earlier_versions(self, output: Output) -> list[Output]:
        return list(self.previous.outputs.values()) if self.previous else []

    def summary(self, written: int, expected: int, lost: int) -> str:
        return f"version {self.record.version}" + (", lost" if lost else "")

    def name_outputs(self, outputs: Sequence[Output]) -> str:
        return str(self)


class BlockHandlers:
    """This class creates the versions of blocks on their commits, and finds them for readers."""

    def __init__(self, collections: Collections, locating: Locating) -> None:
        self._collections = collections
        self._locating = locating
        self._put_progress_at = OrderedDict[Name, float]()
        self._cache = ContentCache()

    # Writing.

    def note_progress(self, name: Name, now: float) -> None:
        self._put_progress_at[name] = now
        self._put_progress_at.move_to_end(name)
        if len(self._put_progress_at) > MAX_PUTS_WATCHED:
            self._put_progress_at.popitem(last=False)

    def version_for(self, nonce: bytes, new: m.NewBlock, now: float) -> Collection:
        """Return the version that a put's output belongs to, and create it if it is new."""
        collections = self._collections
        if known := collections.all.get(collections.id_for(nonce)):
            return known
        current = collections.named.get(new.name)
        if not (new.overwrite and isinstance(current, BlockState)):
            block = collections.open(new.name, new.spec, nonce, now)
            assert block is not None
            return block
        stated = {key: value for key, value in asdict(new.spec).items() if value is not None}
        block = collections.create(new.name, replace(current.spec, **stated), nonce, 0, now)
        assert isinstance(block, BlockState)
        block.previous = current
        if block.replicas == 1:
            self._take_name(block, now)
        return block

    def note_copy(self, output: Output, content: bytes | None, now: float) -> None:
        """Cache a small block, and end the version before once all of its hosts have this one."""
        if isinstance(block := output.collection, BlockState):
            if content is not None and len(content) <= m.MAX_CACHED_BLOCK_BYTES:
                block.cache = self._cache
                self._cache.add(block, content)
            for base in block.kept_bases():
                hosts = {each.info.host_id for each in output.copies}
                spread = base.outputs[0].spread
                if not spread or all(each.info.host_id in hosts for each in spread.extra):
                    self._end_base(block, now)

    def _take_name(self, block: BlockState, now: float) -> None:
        if current := self._collections.named.get(block.name):
            check_kind(current, block.spec)
        self._collections.give_name(block, now)
        block.previous = None
        if isinstance(current, BlockState):
            self._end_base(current, now)
            self._collections.keep_as_fallback(current)
            self._collections.supersede(current, now)
            block.previous = current if current.base_until else None

    def _end_base(self, block: BlockState, now: float) -> None:
        for base in block.kept_bases():
            self._collections.keep_as_base(base, now, 0)
        block.previous = None

    @handler
    def _publish(self, request: m.Publish, peer: Peer, now: float) -> int:
        if (past := self._collections.tombstones.get(request.collection)) and past.version:
            return past.version  # a repeat, come late
        block = self._collections.get_as(BlockState, request.collection)
        if block.is_staged:
            self._take_name(block, now)
        return block.record.version

    @handler
    def _abandon(self, request: m.Abandon, peer: Peer, now: float) -> None:
        collections = self._collections
        if block := collections.all.get(id := collections.id_for(request.nonce)):
            if block.is_staged:
                collections.end(block, "was given up by its writer")
        elif id not in collections.tombstones:
            collections.effects.check_room()
            name = recast(StoredName, request.name)
            collections.add_tombstone(Tombstone(id, name, 0, "the put was given up"))

    # Reading.

    @handler
    def _peek(self, request: m.Peek, peer: Peer, now: float) -> m.SmallBlock | m.NewestBlock | None:
        block = self._collections.named.get(request.name)
        is_newer = isinstance(block, BlockState) and block.record.version > request.after_version
        small = self._small(block) if block and is_newer else None
        if small or request.hold is None:
            return small
        return self._hold_block(m.HoldBlock(request.name, request.hold), peer, now)

    def _small(self, block: Collection) -> m.SmallBlock | None:
        """The cache is no replica. A block that has lost its nodes is lost, whatever its size."""
        output = block.outputs.get(0)
        if output is None or output.record.size_bytes >= m.MIN_BROADCAST_BYTES:
            return None
        if not (live := [node for node in output.copies if node.live]):
            return None
        content, record = self._cache.get(block), output.record
        holders = live if content is None else ()
        return m.SmallBlock(
            collection=block.record.id,
            version=block.record.version,
            size_bytes=record.size_bytes,
            footer_bytes=record.footer_bytes,
            meta=next(iter(block.metas)),
            digest=record.digest,
            content=content,
            copies=[m.CopyLocation(node.info, output.copies[node]) for node in holders],
        )

    @handler
    def _hold_block(self, request: m.HoldBlock, peer: Peer, now: float) -> m.NewestBlock | None:
        if (block := self._collections.named.get(request.name)) is None:
            return None
        if not isinstance(block, BlockState):
            kind = block.spec_type.long_kind or block.spec_type.kind
            raise ConflictError(f"{request.name.name!r} is the name of a {kind}, not of a block")
        self._collections.hold(peer, request.hold, block, now)
        located = self._locating.collection(block, -1, now)
        return m.NewestBlock(block.record.id, block.record.version, located)

    @handler
    def _ask_about(self, request: m.AskAbout, peer: Peer, now: float) -> m.NameNews:
        ended = self._collections.last_ended(request.name)
        progress_at = self._put_progress_at.get(request.name)
        fate = ended.fate if ended and ended.version else None
        return m.NameNews(fate, None if progress_at is None else now - progress_at)
