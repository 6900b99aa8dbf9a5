"""Series of weights: which parts join, when a version appears, and how long it stays. No I/O."""

import xxhash

from shuffled.base.errors import ConflictError, DataLostError, ProtocolError
from shuffled.base.wording import list_ids
from shuffled.protocol.kinds import weights as w
from shuffled.protocol.registry import MAX_REASON_CHARS, Edition, Part, Spec
from shuffled.registry.collections import Collections
from shuffled.registry.locating import Locating
from shuffled.registry.model import Collection, Output, Peer
from shuffled.registry.records import Effects

MAX_UNFINISHED = 16  # versions of a series, past which the lowest is discarded
MAX_ATTEMPTS = 256  # that a series remembers


def _edition(version: Collection) -> Edition:
    part = version.record.spec.part
    assert part is not None
    assert part.edition is not None
    return part.edition


class Series:
    def __init__(self, effects: Effects, collections: Collections, locating: Locating) -> None:
        self._effects = effects
        self._collections = collections
        self._locating = locating

    def _parts(self, whole: Collection) -> dict[str, Collection]:
        return self._collections.parts.get(whole.record.id, {})

    def _versions(self, series: Collection) -> list[Collection]:
        """Lowest first."""
        return sorted(self._parts(series).values(), key=lambda each: _edition(each).number)

    def _kept(self, series: Collection) -> list[Collection]:
        versions = self._versions(series)
        return [
            each for each in versions if each.record.has_appeared and not each.record.superseded
        ]

    def _unfinished(self, series: Collection) -> list[Collection]:
        return [each for each in self._versions(series) if not each.record.has_appeared]

    def _newest(self, series: Collection) -> int | None:
        return _edition(kept[-1]).number if (kept := self._kept(series)) else None

    def _series(self, id: bytes) -> Collection:
        spec = (series := self._collections.get(id)).record.spec
        if spec.variant != w.VARIANT or spec.part:
            raise ProtocolError(f"{series} is no series of weights")
        return series

    def _version(self, id: bytes) -> Collection:
        if not ((part := (version := self._collections.get(id)).record.spec.part) and part.edition):
            raise ProtocolError(f"{version} is no version of weights")
        return version

    # Publishing.

    def begin(self, request: w.BeginVersion, now: float) -> w.Begun:
        series, edition = self._series(request.series), request.edition
        self._enter_attempt(series, edition.attempt)
        newest = self._newest(series)
        if request.nonce is None or (newest is not None and edition.number <= newest):
            return w.Begun(newest)
        key = f"{edition.number} {edition.world_size} {edition.attempt}"
        known = self._parts(series).get(key)
        if request.afresh and known and known.record.id != self._collections.id_for(request.nonce):
            self._discard(known, "another call has published other values for it")
        part = Part(request.series, key, lasts=True, edition=edition)
        version = self._open(series, part, edition.world_size, request.nonce, now)
        part = Part(version.record.id, str(request.rank), lasts=True)
        tensors = self._open(
            series, part, request.pieces, xxhash.xxh3_128_digest(request.nonce), now
        )
        others = [each for each in self._unfinished(series) if each is not version]
        for lowest in others[: max(0, len(others) + 1 - MAX_UNFINISHED)]:
            self._discard(lowest, f"{MAX_UNFINISHED} other versions are unfinished")
        return w.Begun(newest, version.record.id, tensors.record.id)

    def _open(
        self, series: Collection, part: Part, outputs: int, nonce: bytes, now: float
    ) -> Collection:
        known = self._collections.parts.get(part.whole, {}).get(part.key)
        replicas = known.replicas if known else series.replicas
        spec = Spec("dataset", outputs, replicas=replicas, variant=w.VARIANT, part=part)
        opened = self._collections.open(series.record.name, spec, nonce, now)
        assert opened is not None
        return opened

    def _enter_attempt(self, series: Collection, attempt: str) -> None:
        attempts = series.record.attempts
        if not attempt or attempts[-1:] == [attempt]:
            return
        if attempt in attempts:
            raise ConflictError(
                f"attempt {attempt!r} may no longer publish to {series}, as the later attempt "
                f"{attempts[-1]!r} has begun: end this process, or give all ranks the same attempt"
            )
        self._effects.check_room()
        self._collections.update(series, attempts=[*attempts[1 - MAX_ATTEMPTS :], attempt])
        for version in self._unfinished(series):
            self._discard(version, f"attempt {attempt!r} has begun")

    def _discard(self, version: Collection, why: str) -> None:
        self._collections.end(
            version, f"has discarded version {_edition(version).number}, as {why}"
        )

    def describe(self, id: bytes, now: float) -> w.Version | None:
        if not (version := self._version(id)).complete:
            return None
        parts = self._parts(version)
        tensors = [parts[str(rank)].record.id for rank in range(len(version.outputs))]
        located = self._locating.collection(version, -1, now)
        short = [n for n, each in version.outputs.items() if len(each.settled) < version.replicas]
        return w.Version(_edition(version).number, id, located, tensors, short)

    def reveal(self, request: w.RevealVersion, now: float) -> None:
        version = self._version(request.version)
        if version.record.has_appeared:
            return None
        if request.refusal is not None:
            return self._discard(version, request.refusal[:MAX_REASON_CHARS])
        if not version.complete:
            raise ProtocolError(f"a version of {version} cannot appear before all ranks' parts")
        if lost := self._lost(version, now):
            self._discard(version, why := f"a part of it was lost when {lost.loss}")
            raise DataLostError(
                f"version {_edition(version).number} of {version} will not appear, as {why}"
            )
        assert version.record.spec.part is not None
        series, number = self._series(version.record.spec.part.whole), _edition(version).number
        self._effects.check_room()
        self._collections.update(version, has_appeared=True)
        self._effects.wake(series)
        for other in self._versions(series):
            if other.record.superseded:
                self._collections.keep_as_base(other, now, 0)
            elif not other.record.has_appeared and _edition(other).number <= number:
                self._discard(other, f"version {number} has appeared")
        keep = series.record.spec.keep or w.DEFAULT_KEEP
        for old in self._kept(series)[:-keep]:
            self._collections.supersede(old, now)
            if keep > 1 and old.base_until:  # a version that is kept serves as the base
                self._collections.keep_as_base(old, now, 0)
        return None

    # Reading.

    def _lost(self, version: Collection, now: float) -> Output | None:
        holders = version, *self._parts(version).values()
        return next((each for holder in holders for each in self._locating.lost(holder, now)), None)

    def blocked_on(self, request: w.FindVersion) -> Collection | None:
        newest = self._newest(series := self._series(request.series))
        return series if newest is None or newest <= request.after else None

    def find(self, request: w.FindVersion, peer: Peer, now: float) -> w.Versions:
        series = self._series(request.series)
        kept = {_edition(each).number: each for each in self._kept(series)}
        newest, found = max(kept, default=None), None
        number = newest if request.exactly is None else request.exactly
        if number is not None and number > request.after and number in kept:
            found = self.describe(kept[number].record.id, now)
            if request.hold is not None:
                self._collections.hold(peer, request.hold, kept[number], now)
        loadable = [number for number, each in kept.items() if not self._lost(each, now)]
        return w.Versions(loadable, newest, now - series.progress_at, self._lack(series), found)

    def _lack(self, series: Collection) -> str:
        for version in self._unfinished(series)[-1:]:
            edition = _edition(version)
            if absent := [
                rank for rank in range(edition.world_size) if rank not in version.outputs
            ]:
                return f"version {edition.number} lacks {list_ids('rank', absent)}"
            return f"the last rank of version {edition.number} has not finished its publish"
        return ""

    def earlier(self, output: Output) -> list[Output]:
        """The same piece of the same rank's tensors in the other versions, the latest first."""
        part = output.collection.record.spec.part
        version = self._collections.all[part.whole].record.spec.part if part else None
        if not (part and version and version.edition):
            return []
        versions = self._versions(self._collections.all[version.whole])[::-1]
        others = (
            self._parts(each).get(part.key) for each in versions if each.record.id != part.whole
        )
        pieces = (each.outputs.get(output.record.number) for each in others if each)
        return [each for each in pieces if each]
