"""Calls to the HTTP side of a process."""

import contextlib
import http.client
import json
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from tests.support import TOKEN


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class Site:
    def __init__(self, address, token=TOKEN, context=None):
        self.address, self.token, self.context = address, token, context

    @contextlib.contextmanager
    def open(self, path, headers=None, method="GET"):
        """A response whose body is yet to be read."""
        if self.context:
            web = http.client.HTTPSConnection(self.address, timeout=60, context=self.context)
        else:
            web = http.client.HTTPConnection(self.address, timeout=60)
        bearer = {"Authorization": f"Bearer {self.token}".encode()} if self.token else {}
        with contextlib.closing(web):
            web.request(method, path, headers=bearer | (headers or {}))
            with web.getresponse() as response:
                yield response

    def get(self, path, headers=None, method="GET"):
        with self.open(path, headers, method) as response:
            return Reply(response.status, response.headers, response.read())

    def json(self, path):
        reply = self.get(path)
        assert reply.status == 200, reply.body
        return json.loads(reply.body)

    def metrics(self):
        """By `name` or `name:label values`, without the prefix."""
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        return {
            ":".join([sample.name.removeprefix("shuffled_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }
