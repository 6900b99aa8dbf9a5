"""The schemas of an output, which the registry keeps, and the joint schema of several."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from shuffled.rows.schemas.batches import unpack_schema
from shuffled.rows.schemas.schema import MismatchError, OutputName, Schema, decoding, pack, unpack


@dataclass(frozen=True)
class OutputMeta:
    """This has an output's schema, and the packed stored schemas that its runs refer to."""

    schema: Schema | None
    stored: list[bytes]

    def pack(self) -> bytes:
        return pack([self.schema and self.schema.pack(), self.stored])

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        with decoding("a map's schema"):
            schema, stored = unpack(packed)
            return cls(None if schema is None else unpack_schema(schema), list(stored))


def joint_schema(metas: Iterable[tuple[int, OutputMeta]], noun: str) -> Schema | None:
    """Return the schema for these outputs' rows. An empty one has a say only if all are empty."""
    known = [(number, meta) for number, meta in metas if meta.schema is not None]
    voters = [(number, meta.schema) for number, meta in known if meta.stored and meta.schema]
    if not voters:
        return known[0][1].schema if known else None
    joint = voters[0][1]
    for position, (number, schema) in enumerate(voters[1:], 1):
        try:
            joint = joint.merge(schema)
        except MismatchError as mismatch:
            name = OutputName(noun, number)
            for earlier_id, earlier in voters[:position]:
                try:
                    earlier.merge(schema)
                except MismatchError as direct:
                    raise direct.between(OutputName(noun, earlier_id), name) from None
            raise mismatch.between(f"the other {noun}s", name) from None
    return joint
