"""The HTTP side of the port. It is imported with the first request, as aiohttp is slow to load."""

import asyncio
import logging
from collections.abc import Callable

from aiohttp import web

from shuffled import config

# aiohttp logs a traceback for each malformed request, which would let any stranger fill the log.
_quiet = logging.Logger("shuffled.http", logging.CRITICAL)


class Web:
    def __init__(self, why_not_ready: Callable[[], str | None]) -> None:
        self._why_not_ready = why_not_ready
        application = web.Application(client_max_size=config.KIB)
        application.add_routes([web.get("/healthz", self._health), web.get("/readyz", self._ready)])
        self._runner = web.AppRunner(
            application,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=config.DISCARD_S,
            auto_decompress=False,
            logger=_quiet,
        )

    async def start(self) -> None:
        await self._runner.setup()

    async def close(self) -> None:
        await self._runner.cleanup()

    def protocol(self) -> asyncio.Protocol:
        assert self._runner.server is not None
        return self._runner.server()

    async def _health(self, request: web.Request) -> web.Response:
        return _text(200, "ok")

    async def _ready(self, request: web.Request) -> web.Response:
        reason = self._why_not_ready()
        return _text(200, "ok") if reason is None else _text(503, reason)


def _text(status: int, text: str) -> web.Response:
    response = web.Response(status=status, text=text + "\n")
    response.force_close()  # every connection that has not shown the token is short-lived
    return response
