"""One rank's `publish`: send the pieces and then the manifest, and reveal a whole version."""

import asyncio
import contextlib
import functools
import secrets
import sys
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping
from typing import Any

from shuffled.base.checks import check_int, check_name
from shuffled.base.errors import (
    ConflictError,
    DataLostError,
    ReleasedError,
    SchemaError,
    ShuffledError,
)
from shuffled.base.tasks import in_thread, together
from shuffled.client.core.reference import Operation, Reference
from shuffled.client.core.user_thread import UserThread, from_any_thread, user_thread
from shuffled.client.weights.attempts import OwnAttempt
from shuffled.client.weights.modules import is_module
from shuffled.client.weights.narrowing import Narrowing
from shuffled.client.weights.rank_state import RankState, StreamedState
from shuffled.client.weights.reader import VersionReader
from shuffled.client.weights.slices import is_tensor
from shuffled.protocol import registry as m
from shuffled.protocol.common import MAX_MAPS
from shuffled.protocol.kinds import weights as w
from shuffled.rows.stored import values
from shuffled.rows.stored.outputs import OutputBuffers
from shuffled.transfer.upload import Upload, UploadLostError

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


class _Pieces:
    """This class hands the pieces of a rank's part to the tasks that send them, each one once."""

    def __init__(self, part: RankState | StreamedState, thread: UserThread) -> None:
        self.known_count = None if isinstance(part, StreamedState) else part.pieces
        self.taken = 0
        self.manifest = _Bytes(lambda: [memoryview(part.manifest())])
        self._part = part
        self._thread = thread
        self._turn = asyncio.Lock()

    async def take(self) -> tuple[int, _Bytes] | None:
        async with self._turn:
            number, part = self.taken, self._part
            if isinstance(part, StreamedState):
                if (data := await self._thread.run(part.next_piece)) is None:
                    return None
                piece = _Bytes(lambda: [data.data])
            elif number < part.pieces:
                piece = _Bytes(functools.partial(part.piece, number))
            else:
                return None
            self.taken += 1
            return number, piece


class Publisher:
    """This class checks the arguments of a handle's `publish`, and knows its attempt."""

    def __init__(self, reference: Reference[w.WeightsSpec]) -> None:
        self._reference = reference
        self._own_attempt = OwnAttempt(reference)

    async def publish(
        self, version: int, state: Any, dtype: Any, rank: int, world_size: int, attempt: str | None
    ) -> bool:
        number = check_int(version, "version", 0, w.MAX_VERSION)
        world_size = check_int(world_size, "world_size", 1, MAX_MAPS)
        if (rank := check_int(rank, "rank", 0, MAX_MAPS)) >= world_size:
            raise ValueError(f"rank must be below world_size, which is {world_size}, not {rank}")
        shared = self._shared_attempt(attempt, world_size)
        casts = None if dtype is None else Narrowing(dtype)
        layout = functools.partial(
            _layout_for(state),
            is_alone=world_size == 1,
            has_all_ranks=world_size == _group_size(),
            casts=casts,
        )
        operation = await self._reference.begin(f"publishing version {number} of")
        # An iterator, a module's hooks and `dtype` are the user's code, which may run collectives.
        with from_any_thread(state) as given, user_thread() as thread:
            pieces = _Pieces(await thread.run(functools.partial(layout, given)), thread)
            own = self._own_attempt.publishing(number)
            with own if shared is None else contextlib.nullcontext(shared) as name:
                key = w.VersionKey(number, name, world_size)
                return await Publishing(operation, key, rank, pieces).run(afresh=shared is None)

    def _shared_attempt(self, given: str | None, world_size: int) -> str | None:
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
        return None


class Publishing:
    """This class sends one rank's part of a version, and reveals a version that is complete."""

    def __init__(self, operation: Operation, key: w.VersionKey, rank: int, pieces: _Pieces) -> None:
        self._operation = operation
        self._label = operation.locator.label
        self._key = key
        self._rank = rank
        self._pieces = pieces

    async def run(self, *, afresh: bool) -> bool:
        """Return whether the version is new. Sending one again shows whether it is the same."""
        operation, key, nonce = self._operation, self._key, secrets.token_bytes(16)
        count = self._pieces.known_count
        begun = await operation.call(
            w.BeginVersion(operation.collection, key, self._rank, count, nonce, afresh)
        )
        try:
            await self._send(begun.version, begun.tensors)
        except ReleasedError as error:
            await self._check_attempt()
            raise ConflictError(str(error)) from None
        except Exception as error:
            # If the state is at fault, the rank must be free to send another in its place.
            if isinstance(error, SchemaError) or not isinstance(error, ShuffledError):
                with contextlib.suppress(ShuffledError):
                    await operation.call(w.WithdrawPart(begun.tensors))
            raise
        if not begun.has_appeared:
            await self._reveal(begun.version)
        return not begun.has_appeared

    async def _check_attempt(self) -> int | None:
        """Raise if the series or this attempt has ended, and else return its newest version."""
        operation = self._operation
        return await operation.call(w.CheckAttempt(operation.collection, self._key.attempt))

    async def _send(self, version: bytes, tensors: bytes) -> None:
        """The manifest comes last, so a version that has all manifests has all its bytes."""

        pieces, operation = self._pieces, self._operation

        async def send_each() -> None:
            while await self._send_next(tensors):
                pass

        await together(send_each() for _ in range(PIECES_AT_ONCE))
        if pieces.known_count is None:
            await operation.call(w.CountPieces(tensors, pieces.taken, is_final=True))
        await self._commit(version, self._rank, pieces.manifest)

    async def _send_next(self, tensors: bytes) -> bool:
        if (taken := await self._pieces.take()) is None:
            return False
        number, piece = taken
        if number and self._pieces.known_count is None:
            await self._operation.call(w.CountPieces(tensors, number + 1, is_final=False))
        await self._commit(tensors, number, piece)
        return True

    async def _commit(self, collection: bytes, number: int, data: _Bytes) -> None:
        try:
            await self._upload(collection, number).run(data)
        except ConflictError:
            raise ConflictError(w.other_values(self._rank, self._key.number, self._label)) from None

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
            if (newest := await self._check_attempt()) is None or newest < self._key.number:
                raise ConflictError(str(error)) from None

    async def _check(self, version: w.LocatedVersion) -> None:
        operation = self._operation
        reader = VersionReader(operation.session, version, self._label, operation.deadline())
        try:
            await reader.check()
        except (ConflictError, DataLostError) as refusal:
            await operation.call(w.RevealVersion(version.collection, str(refusal)))
            raise type(refusal)(f"{reader.label} will not appear, as {refusal}") from None


def _layout_for(state: Any) -> Callable[..., RankState | StreamedState]:
    if isinstance(state, dict) or is_module(state):
        return RankState
    is_iterable = isinstance(state, Iterable | AsyncIterable)
    if not is_iterable or is_tensor(state) or isinstance(state, str | bytes | Mapping):
        raise TypeError(
            "state must be a dict, a module, or an iterator over pairs of a name and a tensor, "
            f"not {type(state).__name__}"
        )
    return StreamedState


def _group_size() -> int | None:
    dist = sys.modules.get("torch.distributed")
    return dist.get_world_size() if dist and dist.is_available() and dist.is_initialized() else None
