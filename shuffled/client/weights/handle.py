"""The handle of a series of weights, for asyncio."""

import functools
from typing import Any

from shuffled.base.checks import FilePath
from shuffled.base.errors import ShuffledError
from shuffled.client.core.handle import Handle
from shuffled.client.core.reference import Reference
from shuffled.client.weights import loading, saving
from shuffled.client.weights.destination import check_into
from shuffled.client.weights.finding import Finder, Returned
from shuffled.client.weights.publishing import Publisher
from shuffled.client.weights.reader import VersionReader
from shuffled.client.weights.streaming import Tensors
from shuffled.protocol.kinds import weights as w


class Weights(Handle[w.WeightsSpec]):
    """A series of weights keeps versions of a model's state. `Client.weights` makes one.

    A version that has appeared never changes. The series stays for as long as a connected client
    has a handle to it.
    """

    def __init__(
        self, reference: Reference[w.WeightsSpec], returned: Returned | None = None
    ) -> None:
        super().__init__(reference)
        self._publisher, self._finder = Publisher(reference), Finder(reference, returned)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._reference, self._finder.returned)

    def __repr__(self) -> str:
        return f"<{self._label}>"

    async def publish(
        self,
        version: int,
        state: Any,
        *,
        dtype: Any = None,
        rank: int = 0,
        world_size: int = 1,
        attempt: str | None = None,
    ) -> bool:
        """Send this rank's part of a version, without waiting for any other rank.

        The version is the union of all ranks' keys, and appears once all of them have sent theirs.
        On return, the tensors may be changed.

        Args:
            version: A number that grows from one version to the next, such as the step.
            state: A dict that `put` would take, and that may also hold DTensors and modules. A
                plain tensor counts as a whole one, so all ranks that send it must send the same
                values. It may also be a module, or an iterator or async iterator of
                `(name, tensor)`, of which each tensor is copied before the next is asked for.
            dtype: The type in which tensors of float32 or float64 are sent, such as
                `torch.bfloat16`. Or a function that is given the name and the tensor of each of
                those, and returns a type, or None to keep the tensor's own.
            rank: This process's number, from 0 to `world_size - 1`.
            world_size: The number of processes that send a part of this version.
            attempt: Text that all ranks of one run share, and that differs after a restart. When a
                new attempt completes a version, all with that number or a higher one are abandoned.
                A client from `shuffled.torch.init` supplies it. Any other must pass it if
                `world_size` is above 1. A publisher without one is an attempt of its own.

        Returns:
            True, or False if the version has appeared already with just this part from this rank.

        Raises:
            ConflictError: The number is not above the newest of this attempt, and the version is
                not the same again. Or a later attempt has begun. Or this part would complete the
                version, and the ranks disagree on a value, a shape or a dtype, or have left
                elements out.
            SchemaError: `dtype` would make a finite value infinite.
            ValueError: The state has float8 tensors, and `dtype` is not a function.
            DataLostError: The part of another rank was lost before this one came.
            OutOfSpaceError: No node has room for the part.
        """
        return await self._publisher.publish(version, state, dtype, rank, world_size, attempt)

    async def load(
        self,
        into: Any = None,
        *,
        after: int | None = None,
        version: int | None = None,
        abandoned: bool = False,
        cast: bool = False,
        strict: bool = True,
        timeout: float | None = None,
    ) -> tuple[int, Any]:
        """Read a version, and wait for it if it has not appeared.

        A load never mixes versions. Once begun, it finishes whatever is published meanwhile.

        Args:
            into: A module, or a state, whose tensors are filled in place, on any device. It may
                leave tensors out. A DTensor fetches only its own part. Without `into`, the tensors
                come back whole and on the CPU.
            after: Read the newest version, once there is a later one than this. If this handle has
                returned the number, that is also a lower or equal one of a new attempt.
            version: Read exactly this version.
            abandoned: Read a version that a new attempt has abandoned, by default the highest such.
            cast: Convert between floats of 16 bits or more, where `into` has another type than was
                published. A tensor that gets a narrower range is read twice, first to check it.
            strict: With False, a tensor of `into` that the version lacks stays as it is, and is
                left out of the result.
            timeout: Seconds without progress after which to give up. By default the client's.

        Returns:
            The version's number and its state. With `into`, the state has the tensors of `into`
                and all values that are not tensors.

        Raises:
            SchemaError: `into` has a tensor that the version lacks, or one with another shape or
                dtype, or an empty dict or a plain value in place of tensors. Or it ties two names
                whose tensors differ, or a cast would make a finite value infinite. Nothing has been
                changed, unless the message says so.
            ReleasedError: `version` is not above the newest and is not kept, or is abandoned. Or
                `abandoned` is given, and no abandoned version is kept.
            DataLostError: A part of the version has no copy left.
            DeadlineError: No such version appeared in time.
        """
        if into is not None:
            check_into(into)
        readers: list[VersionReader] = []

        async def read(reader: VersionReader) -> Any:
            readers.append(reader)
            if into is None:
                return await loading.load_new(reader)
            return await loading.load_into(reader, into, cast=bool(cast), strict=bool(strict))

        try:
            return await self._finder.read(read, after, version, abandoned, timeout)
        except Exception as error:
            if into is not None and any(reader.has_written for reader in readers):
                _say_incomplete(error)
            raise

    def tensors(
        self, version: int | None = None, *, after: int | None = None, timeout: float | None = None
    ) -> Tensors:
        """Read a version one tensor at a time, as an engine's own `load_weights` takes it.

        The tensors are whole, on the CPU and in the order in which they were published. Each has
        its own memory, so the caller may keep or change it. A tied tensor comes under each of its
        names. The keys of nested dicts are joined by dots, and other values are left out.

        Args:
            version: Read exactly this version. By default the newest is read.
            after: Read the newest version, once there is a later one than this, as in `load`.
            timeout: Seconds without progress after which to give up. By default the client's. The
                time that the caller spends between two tensors does not count.

        Returns:
            An iterator of `(name, tensor)`, whose `version` tells which version it reads. It raises
                the errors of `load`.
        """
        return Tensors(functools.partial(self._finder.holding, after, version, False, timeout))

    async def save(
        self,
        folder: FilePath,
        version: int | None = None,
        *,
        after: int | None = None,
        timeout: float | None = None,
    ) -> int:
        """Write the tensors of a version as safetensors files, with their index.

        The files have the names and tensors that `tensors` yields. They replace the folder's
        weights all at once, when they are complete and on the disk. Other files stay, such as
        `config.json`, those of a tokenizer, and weights in other formats. Replaced weights that
        `save` has not written move to a subfolder.

        Args:
            folder: A local folder, which is created if it is missing.
            version: Save exactly this version. By default the newest is saved.
            after: Save the newest version, once there is a later one than this, as in `load`.
            timeout: Seconds without progress after which to give up. By default the client's.

        Returns:
            The version's number.

        Raises:
            SchemaError: The version has no tensors, or one that safetensors cannot hold.
            FileExistsError: The folder has a `consolidated*.safetensors`, which vLLM would prefer.
            ReleasedError: `version` is not above the newest, and is not kept.
            DataLostError: A part of the version has no copy left.
            DeadlineError: No such version appeared in time.
        """
        write = functools.partial(saving.save, folder=saving.check_folder(folder))
        return (await self._finder.read(write, after, version, False, timeout))[0]

    async def wait(self, after: int | None = None, timeout: float | None = None) -> int:
        """Wait for a version without loading it.

        Ranks that form one model let one of them call this or `prefetch`, and all pass the result
        to `load`. Only `prefetch` keeps the version until then.

        Args:
            after: Wait for a later version than this, as in `load`.
            timeout: Seconds without progress after which to give up. By default the client's.

        Returns:
            The number of the newest version.

        Raises:
            DeadlineError: No such version appeared in time.
        """
        return await self._finder.wait(after, timeout)

    async def prefetch(
        self, after: int | None = None, version: int | None = None, timeout: float | None = None
    ) -> int:
        """Wait for a version, and bring it to this host's node while the engine goes on.

        The version then stays until this handle has loaded it, or has prefetched another. If it is
        abandoned meanwhile, it can still be read by its number, and the next call with that number
        as `after` returns at once. What the host has no node or no room for is left for the load
        to fetch.

        Args:
            after: Bring the newest version, once there is a later one than this, as in `load`.
            version: Bring exactly this version.
            timeout: Seconds without progress after which to give up. By default the client's.

        Returns:
            The version's number, to pass as `version` to the call that reads it.

        Raises:
            ReleasedError: `version` is not above the newest, and is not kept.
            DataLostError: A part of the version has no copy left.
            DeadlineError: No such version appeared in time.
        """
        return await self._finder.prefetch(after, version, timeout)

    async def versions(self) -> list[int]:
        """List the versions that can be loaded.

        Returns:
            Their numbers, the lowest first.
        """
        return await self._finder.loadable()


def _say_incomplete(error: Exception) -> None:
    warning = "into is now incomplete: load it again before you use it"
    if isinstance(error, ShuffledError):
        error.args = f"{error}; {warning}", *error.args[1:]
    else:
        error.add_note(warning)
