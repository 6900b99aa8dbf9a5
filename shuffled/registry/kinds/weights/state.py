"""A series of weights and its versions, as the registry and its journal keep them. No I/O."""

import math

from shuffled.base.errors import ConflictError
from shuffled.base.wording import list_ids
from shuffled.protocol.common import Seal, Spec
from shuffled.protocol.kinds import weights as m
from shuffled.registry.model import Collection, Output
from shuffled.registry.records import CollectionRecord

MIN_SUCCESSORS = 2  # that end another attempt's version, so one call cannot, even with `keep=1`


class SeriesRecord(CollectionRecord, tag="weights", kw_only=True):
    """This record keeps the arguments of a series of weights, and the attempts that have published
    to it.
    """

    keep: int | None = None
    attempts: tuple[str, ...] = ()  # the latest last
    last_serial: int = 0


class VersionRecord(CollectionRecord, tag="weights version", kw_only=True):
    """This record keeps one version of a series. It has as many outputs as ranks."""

    number: int
    attempt: str
    has_appeared: bool = False
    serial: int = 0  # counts the versions in the order in which they have appeared
    # If it is abandoned, these are the numbers of the versions that have taken its place.
    successors: tuple[int, ...] = ()


class TensorsRecord(CollectionRecord, tag="weights tensors", kw_only=True):
    """This record keeps one rank's part of a version. Its `part_key` is the rank."""


class SeriesState(Collection):
    """This collection is a series of weights, which has its versions as parts."""

    spec_type = m.WeightsSpec
    record_type = SeriesRecord
    record: SeriesRecord
    default_ttl_s = math.inf  # A job that found its checkpoints gone would begin from the start.

    def versions(self) -> list["VersionState"]:
        """Return all versions, the lowest first."""
        versions = (each for each in self.parts.values() if isinstance(each, VersionState))
        return sorted(versions, key=lambda each: (each.record.number, each.record.serial))

    def appeared(self) -> list["VersionState"]:
        return [each for each in self.versions() if each.record.has_appeared]

    @property
    def keep(self) -> int:
        return self.record.keep or m.DEFAULT_KEEP

    def stored(self) -> list["VersionState"]:
        """Return the versions that can be asked for, whether they are kept or set aside."""
        return [each for each in self.appeared() if not each.record.superseded]

    def current(self) -> list["VersionState"]:
        return [each for each in self.stored() if not each.is_abandoned]

    def kept(self) -> list["VersionState"]:
        return self.current()[-self.keep :]

    def abandoned(self) -> list["VersionState"]:
        return [each for each in self.stored() if each.is_abandoned]

    def set_aside(self) -> list["VersionState"]:
        """Return what `load(abandoned=True)` chooses from.

        With `keep=1`, that includes the version which a new attempt has replaced by a higher one.
        It differs from an abandoned one in that it is kept again if its successor is lost.
        """
        kept = set(self.kept())
        return [each for each in self.stored() if each not in kept]

    def newest_version(self) -> "VersionState | None":
        return next(reversed(self.kept()), None)

    def newest_of(self, attempt: str) -> int | None:
        newest = self.newest_version()
        return newest.record.number if newest and newest.record.attempt == attempt else None

    def unfinished(self) -> list["VersionState"]:
        return [each for each in self.versions() if not each.record.has_appeared]

    def reopen(self, spec: Spec) -> None:
        """A reader may come first, so the first caller to state an argument decides it."""
        assert isinstance(spec, m.WeightsSpec)
        keep, replicas = self.record.keep or spec.keep, self.record.replicas or spec.replicas
        ttl_s = self.settled_ttl(spec)
        if (keep, replicas, ttl_s) != (self.record.keep, self.record.replicas, self.record.ttl_s):
            self.effects.check_room()
            self.update(keep=keep, replicas=replicas, ttl_s=ttl_s)
        super().reopen(spec)

    def holders(self) -> list[Collection]:
        return self.family()[1:]

    def summary(self, written: int, expected: int, lost: int) -> str:
        numbers = [each.record.number for each in reversed(self.kept())]
        notes = [
            list_ids("version", numbers, 3) if numbers else "no version",
            describe_unfinished(self),
        ]
        return "; ".join(filter(None, [*notes, f"{lost} lost" * bool(lost)]))


class _SeriesPart(Collection):
    """This is the base of the parts of a series, which never end by a ttl of their own."""

    spec_type = m.WeightsSpec

    def expiry(self, now: float) -> tuple[float, str]:
        return math.inf, ""


class VersionState(_SeriesPart):
    """This part is one version.

    Its outputs are the ranks' manifests, and its parts hold their tensors.
    """

    record_type = VersionRecord
    record: VersionRecord
    parent: SeriesState

    @property
    def is_abandoned(self) -> bool:
        return bool(self.record.successors)

    @property
    def is_replaced(self) -> bool:
        """A job that has fitted its quota must still fit after it has gone back."""
        if self.parent.keep < MIN_SUCCESSORS:
            return self.record.has_appeared and self is not self.parent.newest_version()
        return self.record.superseded or self.is_abandoned

    def admit(self, number: int, seal: Seal) -> None:
        """Another process with the same rank may have withdrawn the part."""
        if (tensors := self.parts.get(str(number))) is None or not tensors.complete:
            raise ConflictError(m.other_values(number, self.record.number, str(self)))


class TensorsState(_SeriesPart):
    """This part has one rank's tensors in one version, with an output for each piece."""

    record_type = TensorsRecord
    parent: VersionState

    @property
    def has_manifest(self) -> bool:
        return int(self.record.part_key) in self.parent.outputs

    def earlier_versions(self, output: Output) -> list[Output]:
        """Return the same piece of the same rank in the other versions, the latest first."""
        versions = [each for each in self.parent.parent.versions() if each is not self.parent]
        versions.sort(key=lambda each: (not each.record.has_appeared, each.record.serial))
        parts = (each.parts.get(self.record.part_key) for each in reversed(versions))
        pieces = (each.outputs.get(output.record.number) for each in parts if each)
        return [each for each in pieces if each]


def describe_unfinished(series: SeriesState) -> str:
    """Say what the highest unfinished version lacks."""
    for version in series.unfinished()[-1:]:
        number, ranks = version.record.number, range(version.record.outputs)
        if absent := [rank for rank in ranks if rank not in version.outputs]:
            return f"version {number} lacks {list_ids('rank', absent)}"
        return f"the last rank of version {number} has not finished its publish"
    return ""
