"""Files on a web server, which may give no ranges, no sizes and no versions."""

import contextlib
from collections.abc import Iterator
from typing import Any

import aiohttp
from fsspec.asyn import sync

from shuffled.base.units import MIB
from shuffled.sources import workers
from shuffled.sources.stores.local_copy import LocalCopy
from shuffled.sources.stores.retries import OtherVersionError
from shuffled.sources.stores.store import Entry, Store, check_version, total_bytes, version_in

_HEAD_BYTES = 1 * MIB  # So much of a file's start is read without ranges and without a copy.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=15, sock_read=60)


class WebStore(Store):
    """This makes its own requests in fsspec's session, as fsspec hides statuses and headers."""

    def can_list(self, folder: str) -> bool:
        return False

    def info(self, path: str) -> Entry:
        copy = LocalCopy()
        # A signature is often valid for GET alone, and some servers know no HEAD.
        with contextlib.suppress(aiohttp.ClientResponseError), self._ask("HEAD", path) as answer:
            if answer.content_length:
                return Entry(path, answer.content_length, version_in(answer.headers), copy=copy)
        with contextlib.suppress(OtherVersionError), self._ask("GET", path, (0, 1)) as answer:
            if (size_bytes := _size(answer)) is not None:
                return Entry(path, size_bytes, version_in(answer.headers), copy=copy)
        with self._ask("GET", path) as answer:
            size_bytes = copy.fill(self._chunks(answer))
            return Entry(path, size_bytes, version_in(answer.headers), copy=copy)

    def read(self, file: Entry, start: int, stop: int) -> bytes:
        copy = file.copy or LocalCopy()
        with copy.lock:  # This waits for a download that another thread has begun.
            if copy.is_filled:
                return copy.read(start, stop)
        with self._ask("GET", file.path, (start, stop)) as answer:
            check_version(file, version_in(answer.headers), _size(answer))
            if answer.status == 206 or stop - start == file.size_bytes:
                return bytes(sync(self.system.loop, answer.read))
            if stop <= _HEAD_BYTES:
                return bytes(sync(self.system.loop, answer.content.readexactly, stop))[start:]
            with copy.lock:
                if not copy.is_filled:
                    check_version(file, "", copy.fill(self._chunks(answer)))
        return copy.read(start, stop)

    def is_pinned(self, file: Entry) -> bool:
        return bool(file.version or (file.copy and file.copy.is_filled))

    @contextlib.contextmanager
    def _ask(self, method: str, url: str, bounds: tuple[int, int] | None = None) -> Iterator[Any]:
        """Send a request, and give the answer once its headers have come."""
        options = {"auto_decompress": False, **self.system.kwargs}
        if "timeout" not in self.system.client_kwargs:
            options.setdefault("timeout", _TIMEOUT)
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
        if bounds:
            options["headers"]["Range"] = f"bytes={bounds[0]}-{bounds[1] - 1}"

        async def send() -> Any:
            session = await self.system.set_session()
            answer = await session.request(method, self.system.encode_url(url), **options)
            if answer.status == 416:  # The file ends before the range begins.
                answer.release()
                raise OtherVersionError
            answer.raise_for_status()
            return answer

        answer = sync(self.system.loop, send)
        try:
            yield answer
        finally:
            self.system.loop.call_soon_threadsafe(answer.release)

    def _chunks(self, answer: Any) -> Iterator[bytes]:
        while chunk := sync(self.system.loop, answer.content.read, MIB):
            workers.check()
            yield chunk


def _size(answer: Any) -> int | None:
    """Return the size of the whole file, if the answer tells it."""
    if answer.status == 206:
        return total_bytes(answer.headers.get("Content-Range"))
    size_bytes: int | None = answer.content_length
    return size_bytes
