"""One rank's `publish`: send the pieces and then the manifest, and reveal a whole version."""

import contextlib
import functools
import logging
import secrets
import sys
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from typing import Any

from shuffled.base.checks import check_int, check_name
from shuffled.base.errors import ConflictError, DataLostError, ReleasedError
from shuffled.base.tasks import in_thread, together
from shuffled.client.core.reference import Operation, Reference
from shuffled.client.weights.rank_state import RankState
from shuffled.client.weights.reader import VersionReader
from shuffled.client.weights.slices import wait_for_devices
from shuffled.protocol import registry as m
from shuffled.protocol.common import MAX_MAPS
from shuffled.protocol.kinds import weights as w
from shuffled.rows.stored import values
from shuffled.rows.stored.outputs import OutputBuffers
from shuffled.transfer.upload import Upload, UploadLostError

log = logging.getLogger("shuffled")

PIECES_AT_ONCE = 3  # so that hashing, copying from a device and committing overlap


class _Bytes:
    """This is a `Payload` that is made on any thread."""

    can_replay = True

    def __init__(self, views: Callable[[], Iterable[memoryview]]) -> None:
        self._views = views

    async def pieces(self) -> AsyncGenerator[OutputBuffers]:
        yield await in_thread(self._encode)

    def _encode(self) -> OutputBuffers:
        pieces = list(values.write_raw(self._views()))
        return OutputBuffers([view for piece in pieces for view in piece.views], pieces[-1].seal)


class Publisher:
    """This class checks the arguments of a handle's `publish`, and knows its attempt."""

    def __init__(self, reference: Reference[w.WeightsSpec]) -> None:
        self._reference = reference

    async def publish(
        self, version: int, state: Any, dtype: Any, rank: int, world_size: int, attempt: str | None
    ) -> bool:
        number = check_int(version, "version", 0, w.MAX_VERSION)
        world_size = check_int(world_size, "world_size", 1, MAX_MAPS)
        if (rank := check_int(rank, "rank", 0, MAX_MAPS)) >= world_size:
            raise ValueError(f"rank must be below world_size, which is {world_size}, not {rank}")
        key = w.VersionKey(number, self._attempt(attempt, world_size), world_size)
        operation = await self._reference.begin(f"publishing version {number} of")

        def gather() -> RankState:
            part = RankState(
                state, is_alone=world_size == 1, has_all_ranks=world_size == _group_size()
            )
            wait_for_devices(part.slices)
            return part

        return await Publishing(operation, key, rank, await in_thread(gather)).run()

    def _attempt(self, given: str | None, world_size: int) -> str:
        if given is not None:
            return check_name(given, "attempt")
        job = self._reference.connector.options.job
        if job is not None and world_size <= job.size:
            return job.attempt
        if world_size > 1:
            supplied = f"only up to its job's size, which is {job.size}" if job else "by itself"
            raise ValueError(
                "with a world_size above 1, pass attempt: text that all ranks of this run share "
                "and that differs after a restart. A client from shuffled.torch.init supplies it "
                f"{supplied}"
            )
        return ""


class Publishing:
    """This class sends one rank's part of a version, and reveals a version that is complete."""

    def __init__(self, operation: Operation, key: w.VersionKey, rank: int, part: RankState) -> None:
        self._operation = operation
        self._label = operation.locator.label
        self._key = key
        self._rank = rank
        self._part = part

    async def run(self) -> bool:
        """Without an attempt, only its values tell a restarted publisher from the one before."""
        try:
            return await self._publish(afresh=False)
        except ConflictError:
            if self._key.attempt:
                raise
        return await self._publish(afresh=True)

    async def _publish(self, afresh: bool) -> bool:
        begun = await self._begin(secrets.token_bytes(16), afresh)
        if (version := begun.version) and begun.tensors:
            try:
                await self._send(version, begun.tensors)
            except ReleasedError as error:
                begun = await self._begin(None)
                if not self._is_stale(begun):
                    raise ConflictError(str(error)) from None
            else:
                await self._reveal(version)
                return True
        log.warning(
            "version %d of %s was not stored, as version %s has appeared already",
            self._key.number,
            self._label,
            begun.newest,
        )
        return False

    def _is_stale(self, begun: w.Begun) -> bool:
        return begun.newest is not None and begun.newest >= self._key.number

    async def _begin(self, nonce: bytes | None, afresh: bool = False) -> w.Begun:
        series, pieces = self._operation.collection, self._part.pieces
        return await self._operation.call(
            w.BeginVersion(series, self._key, self._rank, pieces, nonce, afresh)
        )

    async def _send(self, version: bytes, tensors: bytes) -> None:
        """The manifest comes last, so a version that has all manifests has all its bytes."""

        async def send_each(numbers: Iterator[int]) -> None:
            for number in numbers:
                piece = _Bytes(functools.partial(self._part.piece, number))
                await self._upload(tensors, number).run(piece)

        numbers = iter(range(self._part.pieces))
        try:
            await together(send_each(numbers) for _ in range(PIECES_AT_ONCE))
            manifest = _Bytes(lambda: [memoryview(self._part.manifest())])
            await self._upload(version, self._rank).run(manifest)
        except ConflictError:
            raise ConflictError(
                f"rank {self._rank} has sent other values for version {self._key.number} of "
                f"{self._label} before: give each process its own rank, and a restart a new attempt"
            ) from None

    def _upload(self, collection: bytes, number: int) -> Upload:
        """A rank keeps to one node, which can then send the difference between two versions."""
        destination, deadline = m.Destination(collection, number), self._operation.deadline()
        return self._operation.session.upload(destination, self._rank, deadline)

    async def _reveal(self, version: bytes) -> None:
        operation = self._operation
        try:
            if (whole := await operation.call(w.DescribeVersion(version))) is None:
                return
            for rank in whole.short:  # or a version that is safe would give way to one that is not
                with contextlib.suppress(UploadLostError):  # the check waits for it, or says so
                    await self._upload(version, rank).wait_for_replicas(version)
            if self._key.world_size > 1:
                await self._check(whole)
            await operation.call(w.RevealVersion(version))
        except ReleasedError as error:
            if not self._is_stale(await self._begin(None)):
                raise ConflictError(str(error)) from None

    async def _check(self, version: w.LocatedVersion) -> None:
        operation = self._operation
        reader = VersionReader(operation.session, version, self._label, operation.deadline())
        try:
            await reader.check()
        except (ConflictError, DataLostError) as refusal:
            await operation.call(w.RevealVersion(version.collection, str(refusal)))
            raise type(refusal)(f"{reader.label} will not appear, as {refusal}") from None


def _group_size() -> int | None:
    dist = sys.modules.get("torch.distributed")
    return dist.get_world_size() if dist and dist.is_available() and dist.is_initialized() else None
