"""Which parts of weights join, when a version appears, and how long it stays. No I/O."""

import xxhash

from shuffled.base.errors import ConflictError, DataLostError, ProtocolError
from shuffled.protocol.kinds import weights as m
from shuffled.protocol.registry import MAX_REASON_CHARS
from shuffled.registry.collections import Collections
from shuffled.registry.handlers import Blocked, handler
from shuffled.registry.kinds.weights.state import (
    MIN_SUCCESSORS,
    SeriesState,
    TensorsState,
    VersionState,
    describe_unfinished,
)
from shuffled.registry.locating import Locating
from shuffled.registry.model import Output, Peer

MAX_UNFINISHED = 16  # versions of a series, past which the lowest is discarded
MAX_ATTEMPTS = 256  # that a series remembers


class WeightsHandlers:
    """This class begins and reveals versions for publishers, and finds them for readers."""

    def __init__(self, collections: Collections, locating: Locating) -> None:
        self._collections = collections
        self._locating = locating

    # Publishing.

    @handler
    def _begin(self, request: m.BeginVersion, peer: Peer, now: float) -> m.Begun:
        collections, key, nonce = self._collections, request.key, request.nonce
        series = collections.get_as(SeriesState, request.series)
        self._enter_attempt(series, key.attempt)
        part_key = f"{key.number} {key.world_size} {key.attempt}"
        known, id = series.parts.get(part_key), collections.id_for(nonce)
        if (newest := series.newest_of(key.attempt)) is not None and key.number <= newest:
            if known not in series.kept():
                raise ConflictError(
                    f"version {key.number} of {series} is not above version {newest}, which the "
                    "same attempt has published: pass a higher number, or a new attempt to go back"
                )
        elif (
            isinstance(known, VersionState)
            and known.record.id != id
            and (
                request.afresh or known.record.has_appeared  # as a fallback has taken its place
            )
        ):
            self._discard(known, "another call has published it again")
        fields = {"outputs": key.world_size, "number": key.number, "attempt": key.attempt}
        version = collections.open_part(VersionState, series, part_key, nonce, now, **fields)
        rank, nonce = str(request.rank), xxhash.xxh3_128_digest(nonce)
        tensors = collections.open_part(
            TensorsState, version, rank, nonce, now, outputs=request.pieces or 1
        )
        if request.pieces not in (None, tensors.record.outputs):
            raise _other_size(tensors)
        others = [each for each in series.unfinished() if each is not version]
        for lowest in others[: max(0, len(others) + 1 - MAX_UNFINISHED)]:
            self._discard(lowest, f"{MAX_UNFINISHED} other versions are unfinished")
        return m.Begun(version.record.id, tensors.record.id, version.record.has_appeared)

    @handler
    def _count_pieces(self, request: m.CountPieces, peer: Peer, now: float) -> None:
        tensors = self._collections.get_as(TensorsState, request.tensors)
        if request.pieces > tensors.record.outputs and not tensors.has_manifest:
            tensors.effects.check_room()
            tensors.update(outputs=request.pieces)
        pieces = tensors.record.outputs
        if request.pieces > pieces or (request.is_final and request.pieces < pieces):
            raise _other_size(tensors)

    @handler
    def _withdraw(self, request: m.WithdrawPart, peer: Peer, now: float) -> None:
        tensors = self._collections.all.get(request.tensors)
        if isinstance(tensors, TensorsState) and not tensors.has_manifest:
            part = f"rank {tensors.record.part_key} of version {tensors.parent.record.number}"
            self._collections.end(tensors, f"has discarded {part}, whose publish has failed")

    @handler
    def _check_attempt(self, request: m.CheckAttempt, peer: Peer, now: float) -> int | None:
        series = self._collections.get_as(SeriesState, request.series)
        _refuse_if_earlier(series, request.attempt)
        return series.newest_of(request.attempt)

    def _enter_attempt(self, series: SeriesState, attempt: str) -> None:
        _refuse_if_earlier(series, attempt)
        if attempt in (attempts := series.record.attempts):
            return
        series.effects.check_room()
        series.update(attempts=(*attempts[1 - MAX_ATTEMPTS :], attempt))
        for version in series.unfinished():
            self._discard(version, f"attempt {attempt!r} has begun")

    def _discard(self, version: VersionState, why: str) -> None:
        self._collections.end(version, f"has discarded version {version.record.number}, as {why}")

    @handler
    def _describe(
        self, request: m.DescribeVersion, peer: Peer, now: float
    ) -> m.LocatedVersion | None:
        version = self._collections.get_as(VersionState, request.version)
        return self._locate(version, now) if version.complete else None

    @handler
    def _reveal(self, request: m.RevealVersion, peer: Peer, now: float) -> None:
        version = self._collections.get_as(VersionState, request.version)
        series, number = version.parent, version.record.number
        if version.record.has_appeared:
            return
        if request.refusal is not None:
            self._discard(version, request.refusal[:MAX_REASON_CHARS])
            return
        if not version.complete:
            raise ProtocolError(f"a version of {version} cannot appear before all ranks' parts")
        if lost := self._lost(version, now):
            self._discard(version, why := f"a part of it was lost when {lost.loss}")
            raise DataLostError(f"version {number} of {version} will not appear, as {why}")
        series.effects.check_room()
        self._give_way(series, number, now)
        series.update(last_serial=series.record.last_serial + 1)
        version.update(has_appeared=True, serial=series.record.last_serial)
        series.effects.wake(series)
        for other in series.versions():
            if other.record.superseded:
                self._collections.keep_as_base(other, now, 0)
            elif not other.record.has_appeared and other.record.number <= number:
                self._discard(other, f"version {number} has appeared")
        keep, current = series.keep, series.current()
        is_new_attempt = any(e.record.attempt != version.record.attempt for e in current[-2:])
        for old in current[: -max(keep, MIN_SUCCESSORS) if is_new_attempt else -keep]:
            self._collections.supersede(old, now)
            if keep > 1 and old.base_until:  # a version that is kept serves as the base
                self._collections.keep_as_base(old, now, 0)

    def _give_way(self, series: SeriesState, number: int, now: float) -> None:
        """Abandon the versions that are not below one that is about to appear.

        Of those that it abandons, the newest stays. So does the highest of those abandoned before,
        which outlasts a stray job that starts again and again.
        """
        collections, before = self._collections, series.set_aside()
        newest = series.kept()[-1:]
        lower = [each for each in series.current() if each.record.number < number][-1:]
        for replaced in dict.fromkeys([*(newest or before[-1:]), *lower]):
            collections.keep_as_fallback(replaced)
        for each in series.appeared():
            if each.is_abandoned or each.record.number >= number:
                successors = [n for n in each.record.successors if n < number]
                each.update(successors=(*successors[-m.MAX_KEEP :], number))
        enough = max(series.keep, MIN_SUCCESSORS)
        staying = [*newest, *before[-1:]] if newest != lower else before
        for each in series.abandoned():
            if each not in staying or len(each.record.successors) >= enough:
                collections.supersede(each, now)

    # Reading.

    @handler
    def _find(self, request: m.FindVersion, peer: Peer, now: float) -> m.Versions | Blocked:
        series, after = self._collections.get_as(SeriesState, request.series), request.after
        newest, found = series.newest_version(), None
        version, is_abandoned = _choose(series, request), _means_abandoned(series, request)
        is_known = request.exactly is not None and (version is not None or is_abandoned)
        is_awaited = not (request.abandoned or is_known or _ends_wait(newest, request))
        if is_awaited and request.wait_s:
            return Blocked(
                series, lambda: f"a version{f' after {after}' * (after >= 0)} of {series}"
            )
        if not is_awaited and version:
            found = self._locate(version, now)
            if request.hold is not None:
                if self._lost(version, now):
                    raise DataLostError(self._explain_loss(version, now))
                self._collections.hold(peer, request.hold, version, now)
        loadable = [each.record for each in series.kept() if not self._lost(each, now)]
        return m.Versions(
            loadable=[each.number for each in loadable],
            serials=[each.serial for each in loadable],
            abandoned=self._loadable(series.set_aside(), now),
            newest=newest.record.number if newest else None,
            is_awaited=is_awaited,
            idle_s=now - series.progress_at,
            unfinished=describe_unfinished(series),
            found=found,
            is_abandoned=is_abandoned,
        )

    def _loadable(self, versions: list[VersionState], now: float) -> list[int]:
        return [each.record.number for each in versions if not self._lost(each, now)]

    def _explain_loss(self, version: VersionState, now: float) -> str:
        series = version.parent
        others = (self._loadable(each, now) for each in (series.kept(), series.set_aside()))
        choice = m.list_versions(*others)
        return f"version {version.record.number} of {series} is lost with a node; {choice}"

    def _locate(self, version: VersionState, now: float) -> m.LocatedVersion:
        record, manifests = version.record, self._locating.collection(version, -1, now)
        parts = [version.parts[str(rank)].record for rank in range(record.outputs)]
        tensors, pieces = [each.id for each in parts], [each.outputs for each in parts]
        short = [n for n, each in version.outputs.items() if len(each.settled) < version.replicas]
        identity = record.number, record.serial, record.id
        return m.LocatedVersion(*identity, manifests, tensors, pieces, short, version.is_abandoned)

    def _lost(self, version: VersionState, now: float) -> Output | None:
        lost = (each for holder in version.family() for each in self._locating.lost(holder, now))
        return next(lost, None)


def _refuse_if_earlier(series: SeriesState, attempt: str) -> None:
    if attempt in (attempts := series.record.attempts)[:-1]:
        raise ConflictError(
            f"attempt {attempt!r} may no longer publish to {series}, as the later attempt "
            f"{attempts[-1]!r} has begun: end this process, or give all publishers of one run the "
            "same attempt"
        )


def _other_size(tensors: TensorsState) -> ConflictError:
    rank, version = tensors.record.part_key, tensors.parent
    return ConflictError(m.other_values(int(rank), version.record.number, str(version)))


def _ends_wait(newest: VersionState | None, request: m.FindVersion) -> bool:
    """A version that has appeared after the reader's is higher, or has abandoned the reader's."""
    if newest is None:
        return False
    record = newest.record
    if request.serial is None:
        return record.number > request.after
    return (record.serial, record.number) > (request.serial, request.after)


def _choose(series: SeriesState, request: m.FindVersion) -> VersionState | None:
    """A version that is no longer kept can be asked for by its number while someone holds it.

    That lets all ranks of a model read what one of them has prefetched, even if it is abandoned
    meanwhile. A version of the current attempt comes first.
    """
    versions = series.set_aside() if request.abandoned else series.kept()
    if request.exactly is not None:
        if not request.abandoned:
            current = (each for each in series.appeared() if not each.is_abandoned)
            held = [each for each in (*_unknown_to(series, request), *current) if each.holds]
            versions = held + versions
        versions = [each for each in versions if each.record.number == request.exactly]
    return versions[-1] if versions else None


def _unknown_to(series: SeriesState, request: m.FindVersion) -> list[VersionState]:
    """Return the abandoned versions which the reader may still take for current ones."""
    if (since := request.since) is None:
        return []
    return [e for e in series.appeared() if e.is_abandoned and e.record.serial >= since]


def _means_abandoned(series: SeriesState, request: m.FindVersion) -> bool:
    """Tell whether a reader that has followed an abandoned run asks for a number of that run."""
    if request.exactly is None or request.since == -1:
        return False
    return any(each.record.number >= request.exactly for each in _unknown_to(series, request))
