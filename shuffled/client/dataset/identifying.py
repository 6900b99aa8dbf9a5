"""Finds out which rows a call asks for: the content of its files, and the version of `prepare`."""

import asyncio
import contextlib
import logging
import random
import secrets
from collections.abc import Iterator, Sequence

import msgspec
import pyarrow as pa

from shuffled.base.errors import ConflictError
from shuffled.base.tasks import abandon, in_thread, together
from shuffled.base.units import MIB
from shuffled.client.core.reference import Operation, Reference
from shuffled.client.core.session import Connector, JobRun, Session
from shuffled.client.dataset.memo import Memo
from shuffled.client.dataset.threads import loading_thread
from shuffled.protocol.codec import asdict, replace
from shuffled.protocol.kinds.dataset import DatasetSpec, Origin
from shuffled.protocol.kinds.stream import StreamSpec
from shuffled.protocol.registry import HEARTBEAT_S
from shuffled.rows.conversion import arrow_tables
from shuffled.sources.cache import LABEL, NOTES
from shuffled.sources.contents import key_of
from shuffled.sources.loading.corpus import Corpus
from shuffled.sources.preparing.pool import WorkerDiedError
from shuffled.sources.preparing.prepare import Waiting

log = logging.getLogger("shuffled")

_HASHING_THREADS = 4
_ROUND_BYTES = 64 * MIB  # A thread hashes so much before it tells the other ranks.
_ROUND_SHARDS = 256
_FEW_BYTES = 4 * MIB  # So much is hashed sooner than its notes are found.

_REASONS = {
    "files": "a file was added, removed or renamed, or has another size",
    "content": "a file has other content, or its server does not tell",
    "source": "the code of prepare, or of a module that it uses, is another",
    "values": "a value, a file or a library that prepare uses is another",
    "trial": "prepare gives another result for the same rows",
    "cutting": "another release has cut the files",
}


def _difference(old: Origin, new: Origin) -> str:
    """Say why two origins do not give the same rows."""
    if old.content is None:
        return "release 0.2.0, which has loaded it, kept no digest of its files"
    before, after = asdict(old), asdict(new)
    keys = [key for key in after if before[key] != after[key]]
    for cause, effect in ("files", "content"), ("source", "values"), ("source", "trial"):
        if cause in keys and effect in keys:
            keys.remove(effect)
    return ", and ".join(_REASONS.get(key, f"the argument {key} is another") for key in keys)


def log_replacement(reference: Reference[DatasetSpec] | Reference[StreamSpec]) -> None:
    if reference.replaced and (old := reference.replaced.origin) and (new := reference.spec.origin):
        log.warning("%s is loaded anew, as %s", reference.label, _difference(old, new))


async def identify(connector: Connector, name: str, corpus: Corpus, timeout: float | None) -> None:
    """Complete a corpus's `origin`, as the ranks of a job have agreed on it, and its `version`."""
    memo = Memo(session := connector.session(), corpus.cache, f"opening {name!r}", timeout)
    job, turn = connector.options.job, session.count_opening(name)
    visit = corpus.contents.visit = f"{job.attempt} {turn} {name}" if job else secrets.token_hex()
    shards = corpus.identifying_shards
    content, trial = await together(
        [hash_shards(memo, corpus, shards), _Trial(session, memo, corpus, name, timeout).run()]
    )
    origin = replace(corpus.origin, content=key_of(content).hex())
    if prepare := corpus.prepare:
        own = key_of(prepare.values, prepare.files)
        alias = key_of("alias", prepare.source, own, trial)
        values = await memo.get(alias, NOTES) or own
        origin = replace(origin, source=prepare.source, values=values.hex(), trial=trial.hex())
        if prepare.opaque:
            log.warning(
                "prepare uses a %s, whose state cannot be seen, so no later call can use the rows "
                "of %r. To allow that, pass a fingerprint, and change it when that state changes",
                prepare.opaque[0],
                name,
            )
    if job and job.size > 1:
        packed = await memo.agree(key_of("origin", visit), msgspec.msgpack.encode(origin))
        first = msgspec.msgpack.decode(packed, type=Origin)
        if first != (mine := replace(origin, values=first.values)):
            raise _other_rows(repr(name), f"on this rank {_difference(first, mine)}")
        if first != origin:  # The next job finds these rows, whichever of its ranks comes first.
            await memo.put({alias: bytes.fromhex(first.values or "")}, NOTES)
        origin = first
    corpus.origin = origin
    corpus.version = key_of(origin.source, origin.values, origin.trial, origin.fingerprint)
    if corpus.cache and not await in_thread(corpus.cache.get, corpus.group, LABEL):
        label = f"{name}, by {prepare.name}" if prepare else f"{name}, without prepare"
        await in_thread(corpus.cache.put, corpus.group, LABEL, label.encode(errors="replace"))


async def hash_window(
    operation: Operation, job: JobRun | None, corpus: Corpus, numbers: Sequence[int]
) -> bytes:
    """Return the digests of a window's shards, on which the ranks of a job have agreed."""
    memo = Memo(operation.session, corpus.cache, operation.doing, operation.timeout)
    digests = await hash_shards(memo, corpus, numbers)
    if job and job.size > 1:
        key, mine = key_of("window", corpus.contents.visit, numbers), key_of(digests)
        if await memo.agree(key, mine) != mine:
            raise _other_rows(operation.locator.label, f"on this rank {_REASONS['content']}")
    return digests


def _other_rows(what: str, reason: str) -> ConflictError:
    return ConflictError(
        f"the ranks of this job would see different rows in {what}, as {reason}: give all ranks "
        "the same files, the same arguments and the same deterministic prepare, or other names"
    )


async def hash_shards(memo: Memo, corpus: Corpus, numbers: Sequence[int]) -> bytes:
    """Return the digests of some shards, end to end.

    Each process takes the shards in an order of its own, and leaves notes. So those that see the
    same files share the work.
    """
    contents = corpus.contents
    unknown = [number for number in numbers if number not in contents.digests]
    is_worth_notes = corpus.sizes[unknown].sum() > _FEW_BYTES

    async def look_up(some: list[int], group: str | None) -> dict[int, bytes | None]:
        """Return the stamps of those shards that have no note."""
        stamps = await in_thread(lambda: {number: contents.stamp(number) for number in some})
        found = await memo.get_many(filter(None, stamps.values()), group) if is_worth_notes else {}
        contents.digests |= {n: found[stamp] for n, stamp in stamps.items() if stamp in found}
        return {number: stamp for number, stamp in stamps.items() if stamp not in found}

    async def work(rounds: Iterator[list[int]]) -> None:
        for some in rounds:
            stamps = await look_up(some, None)
            digests = await in_thread(dict, zip(stamps, map(contents.hash, stamps), strict=True))
            contents.digests |= digests
            if is_worth_notes:
                await memo.put({key: digests[n] for n, key in stamps.items() if key}, NOTES)

    if unknown and (left := list(await look_up(unknown, NOTES))):
        random.SystemRandom().shuffle(left)
        size = int(min(_ROUND_SHARDS, 1 + _ROUND_BYTES // (corpus.sizes[left].mean() + 1)))
        size = min(size, -(-len(left) // _HASHING_THREADS)) if is_worth_notes else size
        rounds = (left[start : start + size] for start in range(0, len(left), size))
        await together(work(rounds) for _ in range(_HASHING_THREADS))
    return b"".join(contents.digests[number] for number in numbers)


class _Trial:
    """This runs `prepare` on a few rows, since its result shows what nothing else does.

    The rows are those that it was first tried on. The first rows of today's files would make an
    edit of one file look like another `prepare`.
    """

    def __init__(
        self, session: Session, memo: Memo, corpus: Corpus, name: str, timeout: float | None
    ) -> None:
        self._memo = memo
        self._corpus = corpus
        self._pool = session.pool(corpus.workers) if corpus.prepare else None
        self._deadline = session.deadline(f"loading {name!r}", timeout)

    async def run(self) -> bytes:
        if (prepare := self._corpus.prepare) is None:
            return b""
        memo, key = self._memo, key_of("trial", prepare.source, self._corpus.reading)
        if earlier := await memo.get(key, NOTES):
            with contextlib.suppress(WorkerDiedError):
                earlier = await memo.agree(key, earlier)
                if result := await self._try(earlier):
                    return result
        table = await in_thread(self._corpus.first_rows)
        rows = None if table is None else arrow_tables.write_table(table).to_pybytes()
        if not (rows and rows != earlier and (result := await self._try(rows))):
            return b""
        if not earlier and (first := await memo.agree(key, rows)) != rows:
            rows, result = first, await self._try(first) or result
        await memo.put({key: rows}, NOTES)
        return result

    async def _try(self, rows: bytes) -> bytes | None:
        table: pa.Table = arrow_tables.read_table(rows)
        prepare, deadline = self._corpus.prepare, self._deadline
        assert prepare is not None
        with loading_thread() as (thread, check):

            def progress() -> None:
                check()
                deadline.progress()

            deadline.progress()
            call = thread.run(lambda: prepare.tried(table, Waiting(self._pool, check, progress)))
            task = asyncio.ensure_future(call)
            try:
                while not (await asyncio.wait([task], timeout=HEARTBEAT_S))[0]:
                    shards = len(self._corpus.sizes)
                    state = f"0 of {shards} shards are loaded, and prepare has a few rows to try"
                    deadline.check(state, "look at prepare, or pass a longer timeout")
                return task.result()
            finally:
                abandon([task])
