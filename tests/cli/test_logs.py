import json
import logging
import sys

import pytest

from shuffled.base.watched import Watched
from shuffled.cli.logs import LogFormatter
from tests.support import TOKEN, cli, eventually


def test_a_json_log_has_one_object_for_each_line_and_no_token(daemons):
    name = f'a"b\n{TOKEN}'  # as when it is pasted into the wrong variable
    daemon = daemons.launch("--name", name, env={"SHUFFLED_LOG_FORMAT": "json"})
    eventually(lambda: "listening on" in daemon.log.read_text(), 60)
    daemon.process.terminate()
    assert daemon.process.stdout.read() == ""
    records = {each["event"]: each for each in map(json.loads, daemon.log.read_text().splitlines())}
    assert list(records) == ["registry_started", "node_joined", "serving", "node_stopped"]
    assert list(records["node_joined"]) == ["time", "level", "message", "event"]
    assert records["node_joined"]["message"].startswith("""node 'a"b\\n[token]' at 127.0.0.1""")


def test_a_failure_to_start_is_json_too():
    done = cli("serve", "--log-format", "json", "--memory", "lots", check=False)
    record = json.loads(done.stderr)
    assert (done.returncode, record["level"]) == (1, "error")
    assert "--memory must be a size" in record["message"]


@pytest.mark.parametrize("as_json", [False, True])
def test_no_text_forges_a_line_or_carries_the_token_into_a_traceback(as_json):
    formatter = LogFormatter(as_json)
    formatter.tokens = [Watched.constant(secret := "back\\slash")]
    try:
        raise ValueError(f"{secret!r}\nforged")
    except ValueError:
        arguments = (f"{secret}\nforged\x1b[2J",)
        record = logging.LogRecord(
            "shuffled", logging.ERROR, "", 0, "%s", arguments, sys.exc_info()
        )
    text = formatter.format(record)
    assert "slash" not in text
    assert "\x1b" not in text
    assert text.count("[token]") == 2
    assert all(line.startswith("  ") for line in text.splitlines()[1:])
