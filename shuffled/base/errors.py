"""The error tree, and the codes under which its members cross the wire."""

from collections.abc import Iterable
from typing import Any, ClassVar

_BY_CODE: dict[str, type["ShuffledError"]] = {}


class ShuffledError(Exception):
    """This is the base of every error that is not a plain wrong argument."""

    _code: ClassVar[str] = "error"
    cause: "ShuffledError | ValueError | None" = None  # for which a process has aborted the data

    def __init_subclass__(cls, code: str | None = None) -> None:
        if code is not None:
            cls._code = code
            _BY_CODE[code] = cls


class _MissingError(ShuffledError):
    """This is the base of the errors that list the outputs which a call lacks."""

    def __init__(self, message: str, missing: Iterable[Any] = ()) -> None:
        super().__init__(message)
        self.missing: list[Any] = list(missing)

    def __reduce__(self) -> tuple[object, ...]:
        # OSError, a base of DeadlineError, has a pickled form of its own.
        return type(self), self.args, self.__dict__


class DeadlineError(_MissingError, TimeoutError, code="deadline"):
    """A wait ran out. `missing` lists the map ids that were not yet written."""


class DataLostError(_MissingError, code="lost"):
    """No live copy is left. `missing` lists the map ids or the keys to write again."""


class UnreachableError(ShuffledError, code="unreachable"):
    """The registry, or a live node that holds the data, cannot be reached."""


class ConflictError(ShuffledError, code="conflict"):
    """A name is in use with other arguments, or an id was written with other content."""


class ReleasedError(ShuffledError, code="released"):
    """The data was released, deleted or has expired."""


class AbortedError(ShuffledError, code="aborted"):
    """Someone called `abort`. The message has their reason."""


class CorruptionError(ShuffledError, code="corrupt"):
    """Bytes failed their checksum or do not have the form that they must have."""


class SchemaError(ShuffledError, code="schema"):
    """Batches have columns or types that cannot be joined without changing a value."""


class ContentError(SchemaError, ValueError, code="content"):
    """Private: a file has something that cannot be read as a row, or as a value of its column."""


class MisfitError(SchemaError):
    """Private: the shards of some files have columns or types that do not go together."""


class RetypeError(SchemaError, code="retype"):
    """Private: a dataset must be loaded again, with types that are inferred from all its rows."""


class StartedOverError(ShuffledError, code="started over"):
    """Private: a job has aborted its dataset, and writes another under the same name."""


class OutOfSpaceError(ShuffledError, code="space"):
    """No node has memory or disk left for a write, or its namespace has reached its quota."""


class AuthError(ShuffledError, code="auth"):
    """The two sides of a connection do not have the same token."""


class LimitError(ShuffledError, code="limit"):
    """Something is larger than a documented limit."""


class LinkError(UnreachableError, code="link"):
    """Private: one connection failed. Another may not."""


class StandbyError(LinkError, code="standby"):
    """Private: a registry is running, but does not lead."""


class StaleError(UnreachableError, code="stale"):
    """Private: a request named an incarnation or a copy that is not there. Ask the registry."""


class RegistrySpaceError(OutOfSpaceError):
    """Private: it is the registry that refuses a write, so another node would not help."""


class JournalFullError(RegistrySpaceError, code="journal"):
    """Private: the registry cannot record a change."""


class QuotaError(RegistrySpaceError, code="quota"):
    """Private: a write would take a namespace beyond its quota."""


class ProtocolError(ShuffledError, code="protocol"):
    """Private: an intact message made no sense, so sending it again would not help."""


class VersionError(ProtocolError):
    """Private: a peer speaks another protocol. Every release knows the code that it inherits."""


class UnsupportedError(ShuffledError, code="unsupported"):
    """Private: stored data has a format that only a later release can read."""


# What another attempt, another copy or a newer table may repair.
TRANSIENT = (LinkError, StaleError, CorruptionError)
CLOSED = ShuffledError("the client is closed")


def again(error: ShuffledError) -> ShuffledError:
    """A copy to raise, since one error that is raised many times would gather their tracebacks."""
    return type(error)(*error.args)


def code_of(error: ShuffledError) -> str:
    return error._code


def from_code(code: str, message: str) -> ShuffledError:
    return _BY_CODE.get(code, ShuffledError)(message)


def drop_tracebacks(error: BaseException | None) -> None:
    """Let go of the frames of a failure that is survived.

    Those of tasks form cycles, which would keep the call's buffers until the next collection.
    """
    while error is not None:
        error.__traceback__, error = None, error.__context__
