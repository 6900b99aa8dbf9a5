"""Mocks on loopback of a web server, of Google Cloud Storage and of the Hugging Face Hub."""

import contextlib
import hashlib
import http.server
import json
import threading
from urllib.parse import parse_qsl, quote, unquote, urlsplit

_DAY = {"day": b"0\n", "day/a": b"1\n", "day/b": b"2\n"}
_SLASHES = dict.fromkeys(["d///c", "d//b", "d/a", "d/e//f/g"], b"x\n")
# Each case has the objects of a bucket, an input, and the keys that it takes.
FLAT_KEYS = [
    (_SLASHES, "d", [*_SLASHES]),
    (_SLASHES, "d/?", [*_SLASHES]),
    ({"/a": b"x\n", "b": b"x\n"}, "", ["/a", "b"]),
    (_DAY, "day/", ["day/a", "day/b"]),
    (_DAY, "day", [*_DAY]),
    (_DAY, "", [*_DAY]),
    (_DAY | {"day": b""}, "day", ["day/a", "day/b"]),
    (_DAY | {"day": b"", "day/": b""}, "", ["day/a", "day/b"]),
]


def level_of(keys, prefix):
    """The keys and the prefixes that an object store lists for a prefix."""
    rests = [key.removeprefix(prefix) for key in sorted(keys) if key.startswith(prefix)]
    prefixes = {f"{prefix}{rest.split('/')[0]}/" for rest in rests if "/" in rest}
    return [prefix + rest for rest in rests if "/" not in rest], sorted(prefixes)


def digest(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def answer(self):
        mock, address = self.server.mock, urlsplit(self.path)
        mock.requests.append((self.command, self.path))
        status, headers, data = mock.fault(self), {}, b""
        if status is None:
            status, headers, data = mock.answer(
                unquote(address.path), dict(parse_qsl(address.query))
            )
        if status == 200 and mock.has_ranges and (wanted := self.headers.get("Range")):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            status, size_bytes, data = (
                206 if first < len(data) else 416,
                len(data),
                data[first : last + 1],
            )
            headers["Content-Range"] = f"bytes {first}-{first + len(data) - 1}/{size_bytes}"
        headers |= {"Content-Length": len(data)} if mock.has_sizes else {"Connection": "close"}
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            mock.sent_bytes += len(data)
            self.wfile.write(data)

    do_GET = do_HEAD = answer  # noqa: N815

    def log_message(self, *_):
        pass


class Web:
    """It serves `files`. `fault` sees each request first, and may return the status of an error."""

    has_ranges = has_sizes = True
    version_header = "ETag"

    def __init__(self):
        self.files, self.requests, self.sent_bytes = {}, [], 0
        self.fault = lambda request: None
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.mock = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def fail(self, *statuses):
        """The next requests get these statuses."""
        left = iter(statuses)
        self.fault = lambda request: next(left, None)

    def answer(self, path, query):
        if (data := self.files.get(path[1:])) is None:
            return 404, {}, b""
        return 200, {self.version_header: f'"{digest(data)}"'}, data


def _json(value):
    return 200, {"Content-Type": "application/json"}, json.dumps(value).encode()


class Gcs(Web):
    """Its one bucket, `b`, keeps no earlier generations."""

    root = "gs://b"

    @property
    def options(self):
        return {"token": "anon", "endpoint_url": self.url}

    def _object(self, key):
        generation = str(int(digest(self.files[key])[:12], 16))
        return {"name": key, "bucket": "b", "size": len(self.files[key]), "generation": generation}

    def answer(self, path, query):
        if path.endswith("/b/b"):
            return _json({"name": "b"})
        if path.endswith("/b/b/o"):
            keys, prefixes = level_of(self.files, query.get("prefix", ""))
            items = [*map(self._object, keys)]
            return _json({"kind": "storage#objects", "items": items, "prefixes": prefixes})
        if (key := path.partition("/b/b/o/")[2]) not in self.files:
            return 404, {}, b""
        if query.get("generation") not in (None, self._object(key)["generation"]):
            return 404, {}, b""
        return (200, {}, self.files[key]) if "alt" in query else _json(self._object(key))


class Hub(Web):
    """It has the data set me/set. Each state of `files` that a client has seen is a commit."""

    root = "hf://datasets/me/set"

    def __init__(self):
        super().__init__()
        self.commits = {}

    @property
    def options(self):
        return {"endpoint": self.url, "token": False}

    def answer(self, path, query):
        head = digest(repr({name: digest(data) for name, data in self.files.items()}).encode())
        self.commits[head] = dict(self.files)
        if path.startswith("/cdn/"):
            commit, name = path.removeprefix("/cdn/").split("/", 1)
            return 200, {"ETag": '"of-another-kind"'}, self.commits[commit][name]
        rest = path.partition("/datasets/me/set")[2]
        _, action, revision, name = [*rest.split("/", 3), "", "", ""][:4]
        commit = head if revision in ("", "main") else revision
        if commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.commits[commit]
        if action in ("", "revision"):
            return _json({"id": "me/set", "sha": commit})
        if action == "resolve" and name in files:
            location = f"{self.url}/cdn/{commit}/{quote(name)}?Signature=secret-of-the-cdn"
            return 302, {"Location": location, "X-Linked-ETag": f'"{digest(files[name])}"'}, b""
        keys, prefixes = level_of(files, f"{name}/" if name else "")
        if action != "tree" or not (keys or prefixes):
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        found = [{"type": "directory", "path": each[:-1], "oid": "0"} for each in prefixes]
        for key in keys:
            found.append({"type": "file", "path": key, "size": len(files[key])})
            found[-1]["oid"] = digest(files[key])
        return _json(found)
