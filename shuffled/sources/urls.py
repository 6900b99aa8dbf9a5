"""Tells URLs from paths, and keeps the secrets of a URL out of messages."""

import re
from urllib.parse import unquote

_URL = re.compile(r"(?:\w+::)*([A-Za-z][\w+.-]+)://")
_CHAIN = re.compile(r"(::)(?![\da-fA-F:.]*\])")  # The colons of an IPv6 address part nothing.
# A password may hold an unescaped slash, but digits before a slash are a port.
_LOGIN = re.compile(r"(?<=://)[^/:?\[]*:(?:[^/?]*|(?!\d*[/?])[^@]*)@")
_WEB_LOGIN = re.compile(r"(?<=://)[^/?]*@")  # On the web, the user's name is often a token.
_WEB_QUERY = re.compile(r"[?#].*", re.DOTALL)
# Elsewhere, a question mark may belong to a glob or to a name.
_SIGNED_QUERY = re.compile(r"\?(?:.*&)?[\w-]*(?:sig|token|key|secret|pass|cred)[\w-]*=.*", re.I)
_URL_IN_TEXT = re.compile(r"[A-Za-z][\w+.-]+://[^\s'\"<>]+")
_PLAIN_QUERY = re.compile(
    r"\?(?:(?:download|dl|raw|inline|export|alt|format|id|file|name|path|version|rev|ref)"
    r"(?:=[^&]*)?(?:&|$))+"
)
_SHORTEST_SECRET = 6


def is_url(name: str) -> bool:
    return "://" in name and bool(_URL.match(name))


def scheme(url: str) -> str:
    """Return the scheme of a URL, or "" for a path or a chain such as `zip://a::s3://b/c.zip`."""
    match = _URL.match(url)
    return match[1] if match and not _CHAIN.search(url) else ""


def is_s3(url: str) -> bool:
    return bool((match := _URL.match(url)) and match[1] in ("s3", "s3a"))


def is_web(url: str) -> bool:
    return bool((match := _URL.match(url)) and match[1] in ("http", "https"))


def without_file_scheme(name: str) -> str:
    return name.removeprefix("file://")


def shown(url_or_path: str) -> str:
    """Return a URL without its login and without a query that may hold a signature."""
    if not is_url(url_or_path):
        return url_or_path
    links = _CHAIN.split(url_or_path)
    for number, link in enumerate(links):
        link = _LOGIN.sub("", link, 1)
        if is_web(link):
            query = _WEB_QUERY.search(link := _WEB_LOGIN.sub("", link, 1))
            is_plain = query is None or _PLAIN_QUERY.fullmatch(query[0])
            links[number] = link if is_plain else _WEB_QUERY.sub("", link)
        else:
            links[number] = _SIGNED_QUERY.sub("", link)
    return "".join(links)


def without_secrets(text: str, url: str) -> str:
    """Clean what a library has said about a URL. It may quote parts of it, or other URLs."""
    text = _URL_IN_TEXT.sub(lambda match: shown(match[0]), text.replace(url, safe := shown(url)))
    for word in sorted(re.split(r"[:@?&=#]|//", url), key=len, reverse=True):
        if len(word) >= _SHORTEST_SECRET and word not in safe:
            text = text.replace(word, "***").replace(unquote(word), "***")
    return text
