"""Who is let in: the bearer of the token, and never a web page from another origin."""

import hmac

from aiohttp import hdrs, web

from shuffled.base.address import Address, is_ip
from shuffled.base.watched import Watched
from shuffled.net.credentials import Credentials
from shuffled.protocol.handshake import split_tokens
from shuffled.server.components import Components

# On every response. No other origin may embed it, and no browser may take data for a page.
HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
CHALLENGE = {"WWW-Authenticate": 'Bearer realm="shuffled"'}


def check_caller(request: web.Request, credentials: Credentials, *, may_be_linked: bool) -> None:
    """Check what must hold before the token is even asked for."""
    if credentials.ca_pem is not None and not request.secure:
        raise web.HTTPForbidden(text="this cluster uses TLS: use https://\n")
    if _is_from_another_origin(request) and not (may_be_linked and _is_navigation(request)):
        raise web.HTTPForbidden(text="pages from other origins may not call this\n")
    if credentials.token is None and not _is_beyond_dns(request.headers.get(hdrs.HOST)):
        # Whoever owns a name can point it here, and their page would then be of this origin.
        raise web.HTTPForbidden(
            text="without a token, this answers only to an IP address or to localhost\n"
        )


def check_token(request: web.Request, components: Components, *, is_for_data: bool) -> None:
    """Never a cookie or Basic, which a browser would send on behalf of any page."""
    if (token := components.credentials.token) is None:
        return
    scheme, _, shown = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    if scheme.lower() != "bearer":
        text = "this needs the cluster's token, as the header `Authorization: Bearer TOKEN`\n"
        raise web.HTTPUnauthorized(text=text, headers=CHALLENGE)
    if _is_among(shown, token):
        return
    if not (components.monitoring_token and _is_among(shown, components.monitoring_token)):
        raise web.HTTPUnauthorized(text="that is not the cluster's token\n", headers=CHALLENGE)
    if is_for_data:
        raise web.HTTPForbidden(text="the monitoring token gives no access to data\n")


def _is_among(shown: str, accepted: Watched[str]) -> bool:
    tokens = split_tokens(accepted.get())
    return any(hmac.compare_digest(_bytes(shown.strip()), _bytes(token)) for token in tokens)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _is_from_another_origin(request: web.Request) -> bool:
    """Browsers send `Origin` with a GET only to another origin. A page can forge neither header."""
    site = request.headers.get("Sec-Fetch-Site", "none")
    return hdrs.ORIGIN in request.headers or site not in ("none", "same-origin")


def _is_navigation(request: web.Request) -> bool:
    return request.headers.get("Sec-Fetch-Dest") == "document"


def _is_beyond_dns(host: str | None) -> bool:
    if host is None:  # not a browser
        return True
    try:
        name = Address.parse(host, "Host").host
    except ValueError:
        return False
    return is_ip(name) or name.lower() == "localhost"
