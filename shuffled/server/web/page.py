"""The status page: one document that holds no data, and the content that its script asks for."""

import base64
import hashlib
import string
from importlib import resources
from typing import Any

from aiohttp import web

from shuffled.base.units import format_size
from shuffled.base.version import VERSION
from shuffled.protocol.codec import asdict
from shuffled.protocol.common import NodeStatus
from shuffled.protocol.monitoring import Progress
from shuffled.registry.monitoring import Monitor
from shuffled.server import views
from shuffled.server.web import access


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _source(inline: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"


_SCRIPT, _STYLE = _read("page.js"), _read("page.css")
_DOCUMENT = string.Template(_read("page.html")).substitute(
    script=_SCRIPT, style=_STYLE, version=VERSION
)
_HEADERS = {
    # With trusted types required and none defined, no script can turn text into markup.
    "Content-Security-Policy": f"default-src 'none'; script-src {_source(_SCRIPT)}; "
    f"style-src {_source(_STYLE)}; connect-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
}


async def serve(request: web.Request) -> web.Response:
    return web.Response(text=_DOCUMENT, content_type="text/html", headers=_HEADERS)


def locked() -> web.Response:
    """Refuse with the same document, which then asks for the token."""
    headers = _HEADERS | access.CHALLENGE
    return web.Response(status=401, text=_DOCUMENT, content_type="text/html", headers=headers)


async def serve_content(monitor: Monitor, request: web.Request) -> web.Response:
    """Private to `page.js`."""
    overview = monitor.overview()
    content = {
        "nodes": [_node(node) for node in overview.nodes],
        "names": [_name(progress) for progress in overview.names],
        "moreNames": overview.more_names,
        "waits": [asdict(each) | {"age": views.format_age(each.age_s)} for each in overview.waits],
        "moreWaits": overview.more_waits,
        "history": [
            asdict(each) | {"age": views.format_age(each.age_s)} for each in overview.history
        ],
    }
    return web.json_response(content)


def _node(node: NodeStatus) -> dict[str, Any]:
    info, usage = node.info, node.usage
    return {
        "name": info.name,
        "address": str(info.address),
        "state": node.state,
        "incarnation": info.incarnation,
        "memory": _use(usage.memory_bytes, usage.memory_limit_bytes),
        "disk": _use(usage.disk_bytes, usage.disk_limit_bytes),
        "copies": usage.copies,
    }


def _use(used_bytes: int, limit_bytes: int | None) -> dict[str, Any]:
    share = used_bytes / limit_bytes if limit_bytes else None
    return {"text": views.format_use(used_bytes, limit_bytes), "share": share}


def _name(progress: Progress) -> dict[str, Any]:
    entry = progress.entry
    outputs = max(entry.outputs, 1)  # a stream without a window has none
    return {
        "namespace": entry.name.namespace,
        "name": entry.name.name,
        "kind": entry.kind,
        "size": format_size(entry.size_bytes),
        "state": views.state_of(entry),
        "available": (entry.written - progress.unavailable) / outputs,
        "unavailable": progress.unavailable / outputs,
        "missing": progress.missing,
        "skew": progress.skew and asdict(progress.skew),
    }
