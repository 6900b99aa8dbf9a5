"""What `status`, the page and the metrics show of a queue, and of its weights."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

from shuffled.client.admin import Admin
from tests.queue.support import put_keys
from tests.support import TOKEN, cli, eventually
from tests.web import Site


def test_all_views_show_the_backlog_and_who_waits(daemons):
    site, client = Site((daemon := daemons.start()).address), daemons.connect(daemon)
    full, empty = client.queue(name := 'ro"ll\nouts', capacity=3), client.queue("empty")
    put_keys(full, "abc")
    next(full.loader(2))
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(put_keys, full, "def"), pool.submit(list, empty.loader(1))]
        eventually(lambda: site.metrics()["waits"] == 2)
        metrics, queues = site.metrics(), site.json("/v1/queues")["queues"]
        page = json.dumps(site.json("/page.json"))
        text = cli("status", "--registry", daemon.address, env={"SHUFFLED_TOKEN": TOKEN}).stdout
        empty.finish()
        next(full.loader(3))
        assert [call.result() for call in calls] == [[True] * 3, []]
    for view in (page, text):
        assert "3 of 3 unread, 2 uncommitted, 1 producer waiting" in view
        assert "0 of 1024 unread, 0 uncommitted, 1 trainer waiting" in view
        assert "a producer to put items into queue 'empty'" in view
        assert f"pid {os.getpid()}" in view
    series = "unread_items", "uncommitted_items", "waiting_producers", "waiting_trainers"
    assert [metrics[f"queue_{each}:default:{name}"] for each in series] == [3, 2, 1, 0]
    assert [metrics[f"queue_{each}:default:empty"] for each in series] == [0, 0, 0, 1]
    fields = "name", "unread", "uncommitted", "waiting_producers", "waiting_trainers"
    rows = [[queue[field] for field in fields] for queue in queues]
    assert rows == [["empty", 0, 0, 0, 1], [name, 3, 2, 1, 0]]
    eventually(lambda: site.metrics()["waits"] == 0)
    assert site.metrics()[f"queue_waiting_producers:default:{name}"] == 0


def test_a_series_of_weights_shows_its_versions_and_what_the_next_lacks(client):
    series = client.weights("policy")
    for version in (3, 4):
        series.publish(version, {"loss": 1.0}, attempt="a")
    series.publish(5, {"loss": 1.0}, rank=0, world_size=2, attempt="a")
    [entry] = Admin(client).names("policy", Admin(client).options.namespace)
    assert entry.summary == "versions 4, 3; version 5 lacks rank 1"
