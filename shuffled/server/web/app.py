"""The routes, and what holds for all of them."""

import asyncio
import functools
import json
import logging
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from shuffled import config
from shuffled.registry.lookout import Lookout
from shuffled.server import views
from shuffled.server.parts import Parts, RegistryParts
from shuffled.server.web import access, page, visits
from shuffled.server.web.downloads import PREFIX, Downloads
from shuffled.server.web.metrics import Metrics
from shuffled.wire.stream import Stream

log = logging.getLogger("shuffled")

# aiohttp logs a traceback for each malformed request, which would let any stranger fill the log.
_quiet = logging.Logger("shuffled.http", logging.CRITICAL)

_PROBES = ("/healthz", "/readyz")
_PAUSE_S = 0.002


class Web:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._downloads: Downloads | None = None
        self._turn = asyncio.Lock()
        application = web.Application(client_max_size=config.KIB, middlewares=[self._guard])
        application.on_response_prepare.append(_add_headers)
        application.router.add_get("/healthz", self._health)
        application.router.add_get("/readyz", self._ready)
        application.router.add_get("/metrics", Metrics(parts).serve)
        if parts.registry:
            self._add_registry(application.router, parts.registry)
        self._runner = web.AppRunner(
            application,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=config.DISCARD_S,
            auto_decompress=False,
            logger=_quiet,
        )

    def _add_registry(self, router: web.UrlDispatcher, registry: RegistryParts) -> None:
        lookout = registry.service.lookout
        self._downloads = Downloads(registry.address, self._parts.credentials, self._parts.host_id)
        router.add_get("/", page.serve)
        router.add_get("/page.json", functools.partial(page.serve_content, lookout))
        for key in ("nodes", *views.LISTS):
            router.add_get(f"/v1/{key}", functools.partial(_list, lookout, key))
        router.add_get(PREFIX + r"{name:[\s\S]+}", self._downloads.serve)

    async def start(self) -> None:
        await self._runner.setup()

    async def close(self) -> None:
        await self._runner.cleanup()
        if self._downloads:
            self._downloads.close()

    async def serve(self, stream: Stream, renew: Callable[[], None]) -> None:
        """Returns once the connection has ended."""
        assert self._runner.server is not None
        stream.hand_over(visit := visits.Visit(self._runner.server(), renew))
        await visit.ended.wait()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        is_page = request.path == "/" and self._parts.registry is not None
        if request.path not in _PROBES and request.match_info.http_exception is None:
            access.check_caller(request, self._parts.credentials, may_be_linked=is_page)
            try:
                access.check_token(request, self._parts.credentials)
            except web.HTTPUnauthorized:
                if is_page:
                    return page.locked()
                raise
            visits.renew(request)
            async with self._turn:  # an answer may list all names, so frames get a turn in between
                await asyncio.sleep(_PAUSE_S)
        try:
            return await handler(request)
        except (web.HTTPException, ConnectionError):
            raise
        except Exception:
            log.exception("an HTTP request failed")
            raise

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _ready(self, request: web.Request) -> web.Response:
        reason = self._parts.why_not_ready()
        return web.Response(status=503 if reason else 200, text=f"{reason or 'ok'}\n")


async def _list(lookout: Lookout, key: str, request: web.Request) -> web.Response:
    if key == "nodes":
        document = views.nodes_json(lookout.nodes())
    else:
        document = views.entries_json(lookout.entries(), key)
    return web.json_response(text=json.dumps(document) + "\n")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    for name, value in access.HEADERS.items():
        response.headers.setdefault(name, value)
    response.headers["Connection"] = "close"  # so that no connection is ever idle
    response.force_close()
