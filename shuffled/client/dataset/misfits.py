"""Frees the name of a dataset or a stream whose arguments do not fit its files.

No process could ever load it, and the call with the right arguments would be a conflict.
"""

import contextlib
import re
from collections.abc import AsyncIterator

from shuffled.base.errors import AbortedError, ReleasedError, SchemaError, ShuffledError
from shuffled.client.core.handle import Holder
from shuffled.protocol import registry as m

_REASON = re.compile(r"a process could not load it \((SchemaError|ValueError)\): (.*)", re.DOTALL)


@contextlib.asynccontextmanager
async def freeing_misfit(whole: Holder) -> AsyncIterator[None]:
    """The other processes that wait for it get the same error, by way of an abort's reason."""
    from shuffled.sources.loading.corpus import IN_PREPARE

    try:
        yield
    except (AbortedError, ReleasedError):
        await _raise_error_of_peer(whole)
        raise
    except (SchemaError, ValueError) as error:
        # `prepare` may fail in one process alone, and the others then take over its shards.
        if not any(note.startswith(IN_PREPARE) for note in getattr(error, "__notes__", ())):
            kind = "SchemaError" if isinstance(error, SchemaError) else "ValueError"
            reason = f"a process could not load it ({kind}): {error}"[: m.MAX_REASON_CHARS]
            with contextlib.suppress(ShuffledError):
                await whole._end("aborting", m.Abort(whole._id, reason))
                await whole.release()
        raise


async def _raise_error_of_peer(whole: Holder) -> None:
    """The error at hand may be that of a part, which does not have the reason."""
    try:
        await (await whole._begin("loading")).call(m.ClaimShard(whole._id))
    except ShuffledError as fate:
        if found := _REASON.search(str(fate)):
            raise (SchemaError if found[1] == "SchemaError" else ValueError)(found[2]) from None
