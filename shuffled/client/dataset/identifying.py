"""Finds out which rows a call asks for: the content of its files, and the version of `prepare`."""

import logging
import random
import secrets
from collections.abc import Iterator, Sequence

import msgspec

from shuffled.base.errors import ConflictError
from shuffled.base.tasks import in_thread, together
from shuffled.base.units import MIB
from shuffled.client.core.reference import Operation, Reference
from shuffled.client.core.session import Connector, JobRun
from shuffled.client.dataset.memo import Memo
from shuffled.client.dataset.trial import Trial
from shuffled.protocol.codec import asdict, replace
from shuffled.protocol.kinds.dataset import DatasetSpec, Origin
from shuffled.protocol.kinds.stream import StreamSpec
from shuffled.sources.cache import LABEL, NOTES
from shuffled.sources.contents import key_of
from shuffled.sources.loading.corpus import Corpus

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


async def identify(connector: Connector, name: str, corpus: Corpus, timeout: float | None) -> Memo:
    """Complete a corpus's `origin`, as the ranks of a job have agreed on it, and its `version`."""
    memo = Memo(session := connector.session(), corpus.cache, f"opening {name!r}", timeout)
    job, turn = connector.options.job, session.count_opening(name)
    corpus.contents.visit = f"{job.attempt} {turn} {name}" if job else secrets.token_hex()
    shards, trial = corpus.identifying_shards, Trial(session, memo, corpus, name, timeout)
    first = await hash_shards(memo, corpus, [0] if corpus.prepare else [])
    content, result = await together([hash_shards(memo, corpus, shards), trial.run(first)])
    origin = replace(corpus.origin, content=key_of(content).hex())
    if prepare := corpus.prepare:
        values = key_of(prepare.values, prepare.files).hex()
        origin = replace(origin, source=prepare.source, values=values, trial=result.hex())
        if prepare.opaque:
            log.warning(
                "prepare uses a %s, whose state cannot be seen, so no later call can use the rows "
                "of %r. To allow that, pass a fingerprint, and change it when that state changes",
                prepare.opaque[0],
                name,
            )
    if job and job.size > 1:
        origin = await _agree(memo, name, corpus, origin)
    elif prepare and await memo.get(_mixed_key(origin), NOTES):
        origin = replace(origin, values=key_of("alone", origin.values).hex())
    corpus.origin = origin
    corpus.version = key_of(origin.source, origin.values, origin.trial, origin.fingerprint)
    if corpus.cache and not await in_thread(corpus.cache.get, corpus.group, LABEL):
        label = f"{name}, by {prepare.name}" if prepare else f"{name}, without prepare"
        await in_thread(corpus.cache.put, corpus.group, LABEL, label.encode(errors="replace"))
    return memo


async def _agree(memo: Memo, name: str, corpus: Corpus, own: Origin) -> Origin:
    """Return the origin of the first rank that has come, if this one's gives the same rows.

    The values of `prepare` may differ between the ranks. A note then leads the next such job to the
    same origin, whichever of its ranks comes first. Another keeps a single process away from it.
    """
    mine, program = own, corpus.prepare.program if corpus.prepare else ""
    if program and (packed := await memo.get(_mixed_key(own), NOTES)):
        source, values = msgspec.msgpack.decode(packed)
        mine = replace(own, source=source, values=values)
    key = key_of("origin", corpus.contents.visit)
    packed = await memo.agree(key, msgspec.msgpack.encode((mine, program)))
    first, first_program = msgspec.msgpack.decode(packed, type=tuple[Origin, str])
    source = first.source if program == first_program else mine.source
    if first != (alike := replace(mine, source=source, values=first.values)):
        raise _other_rows(repr(name), f"on this rank {_difference(first, alike)}")
    if first != mine:
        packed = msgspec.msgpack.encode((first.source, first.values))
        await memo.put(dict.fromkeys(map(_mixed_key, (own, first)), packed), NOTES)
    return first


def _mixed_key(origin: Origin) -> bytes:
    return key_of("mixed", origin.source, origin.values, origin.trial)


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
    contents, waiting = corpus.contents, memo.deadline()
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
            if waiting.report_due:
                done = sum(number in contents.digests for number in numbers)
                waiting.report(f"{done} of {len(numbers)} shards are hashed")
            if is_worth_notes:
                await memo.put({key: digests[n] for n, key in stamps.items() if key}, NOTES)

    if unknown and (left := list(await look_up(unknown, NOTES))):
        random.SystemRandom().shuffle(left)
        size = int(min(_ROUND_SHARDS, 1 + _ROUND_BYTES // (corpus.sizes[left].mean() + 1)))
        size = min(size, -(-len(left) // _HASHING_THREADS)) if is_worth_notes else size
        rounds = (left[start : start + size] for start in range(0, len(left), size))
        await together(work(rounds) for _ in range(_HASHING_THREADS))
    return b"".join(contents.digests[number] for number in numbers)
