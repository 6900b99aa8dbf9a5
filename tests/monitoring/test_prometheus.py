"""The metrics, and the configuration in the docs, with the real Prometheus."""

import contextlib
import json
import math
import re
import secrets
import shutil
import subprocess
import time
import urllib.parse
from pathlib import Path

import pytest

from shuffled.client.admin import Admin
from tests.support import TOKEN, assert_whole, eventually, fill, free_port
from tests.web import Site

ROOT = Path(__file__).parents[2]
[SCRAPE] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/guides/monitoring.md").read_text(), re.S)
RULES = (ROOT / "deploy/helm/files/alerts.yaml").read_text()

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs Prometheus"
)


def promtool(*arguments, **options):
    done = subprocess.run(["promtool", *arguments], capture_output=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


@pytest.fixture
def start_prometheus(stack, tmp_path):
    """Gives a function that returns the values of a query."""

    def start(targets):
        (tmp_path / "token").write_text(TOKEN + "\n")
        (tmp_path / "rules.yaml").write_text(RULES)
        scrape = re.sub(r"targets: .*", f"targets: {json.dumps(targets)}", SCRAPE)
        (tmp_path / "prometheus.yaml").write_text(
            "global: {scrape_interval: 1s, evaluation_interval: 1s}\nrule_files: [rules.yaml]\n"
            + re.sub(r"credentials_file: .*", "credentials_file: token", scrape)
        )
        site = Site(f"127.0.0.1:{free_port()}", None)
        command = ["prometheus", "--config.file=prometheus.yaml", "--storage.tsdb.path=data"]
        command += [f"--web.listen-address={site.address}", "--log.level=warn"]
        stack.callback(stack.enter_context(subprocess.Popen(command, cwd=tmp_path)).kill)

        def is_ready():
            with contextlib.suppress(ConnectionError):
                return site.get("/-/ready").status == 200

        def query(expression):
            answer = site.json("/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
            return [float(series["value"][1]) for series in answer["data"]["result"]]

        eventually(is_ready, 60)
        return query

    return start


def test_prometheus_scrapes_a_cluster_and_sees_a_node_die(daemons, start_prometheus):
    registry = daemons.start("--registry-only")
    nodes = [daemons.start("--join", registry.address, "--memory", "1MiB") for _ in range(2)]
    for daemon in (registry, *nodes):
        promtool("check", "metrics", input=Site(daemon.address).get("/metrics").body)
    query = start_prometheus([daemon.address for daemon in (registry, *nodes)])

    def expect(expression, value):
        eventually(lambda: query(expression) == [value], 60)

    client = daemons.connect(registry)
    assert_whole(fill(client, 'a"b\n<script>', rows=50_000), 50_000)
    sent = client.stats()["bytes_sent"]
    expect('sum(shuffled_node_data_bytes_total{direction="received"})', sent)
    expect("sum(shuffled_node_spilled_bytes_total)", sent)
    expect("sum(up * shuffled_ready)", 3)
    appends = 'sum by (le) (shuffled_node_request_duration_seconds_bucket{operation="append"})'
    expect(f"histogram_quantile(0.5, {appends}) > bool 0", 1)
    expect("absent(ALERTS)", 1)
    nodes[0].kill()
    expect('shuffled_events_total{event="node_died"}', 1)
    expect("shuffled_outputs_lost", 2)
    expect('count(ALERTS{alertname=~"Shuffled(Down|DataLost|CopiesMissing)"})', 3)


def test_each_query_of_the_dashboard_gives_numbers(daemons, start_prometheus):
    registry = daemons.start("--registry-only")
    node = daemons.start("--join", registry.address, "--memory", "1MiB", "--disk", "1GiB")
    query = start_prometheus([registry.address, node.address])
    client = daemons.connect(registry, namespace='te"am\udc80')
    Admin(client).set_quota('te"am\udc80', 1 << 30)
    client.queue('roll"outs\udc80').put(b"")
    dashboard = json.loads((ROOT / "deploy/helm/files/dashboard.json").read_text())
    left = {
        target["expr"].replace("$install", ".*").replace("$__rate_interval", "1m")
        for panel in dashboard["panels"]
        for target in panel["targets"]
    }
    assert len(left) > 15

    def all_have_numbers():
        assert_whole(fill(client, secrets.token_hex(4), rows=10_000), 10_000)
        time.sleep(0.5)
        left.difference_update([e for e in left if any(map(math.isfinite, query(e)))])
        return not left

    with contextlib.suppress(AssertionError):
        eventually(all_have_numbers, 60)
    assert not left
    eventually(
        lambda: query('shuffled_client_bytes_total{direction="read"}') == [moved(client)], 30
    )


def moved(client):
    return client.stats()["bytes_received"]


TROUBLE = {  # for each alert, series that must set it off
    "ShuffledDown": {'up{job="shuffled"}': "0x60"},
    "ShuffledNoLeader": {"shuffled_leader": "0x60"},
    "ShuffledDataLost": {"shuffled_outputs_lost": "1x60"},
    "ShuffledCopiesMissing": {"shuffled_copies_missing": "1x60"},
    "ShuffledNodesDying": {'shuffled_events_total{event="node_died"}': "0+1x60"},
    "ShuffledDiskFilling": {
        "shuffled_node_disk_bytes": "95x60",
        "shuffled_node_disk_limit_bytes": "100x60",
    },
    "ShuffledDamagedBytes": {'shuffled_retries_total{cause="corrupt"}': "0x30 1x30"},
    "ShuffledCertificateExpiring": {"shuffled_certificate_expiry_timestamp_seconds": "86400x60"},
    "ShuffledRelaying": {"shuffled_relayed_bytes_total": "0+1000000000x60"},
    "ShuffledJobStuck": {"shuffled_longest_wait_seconds": "0+60x60"},
    "ShuffledWritesRefused": {"shuffled_refused_writes_total": "0+1x60"},
    "ShuffledLoginsRefused": {"shuffled_refused_logins_total": "0+60x60"},
}


def test_each_alert_fires_for_its_own_trouble_alone(tmp_path):
    assert re.findall(r"alert: (\w+)", RULES) == list(TROUBLE)

    def case(alert, series):
        firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
        samples = [{"labels": f'{{alertname="{alert}"}}', "value": 1}]
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": each} for name, each in series.items()],
            "promql_expr_test": [{"expr": firing, "eval_time": "45m", "exp_samples": samples}],
        }

    cases = {"rule_files": ["rules.yaml"], "tests": [case(*each) for each in TROUBLE.items()]}
    (tmp_path / "rules.yaml").write_text(RULES)
    (tmp_path / "cases.yaml").write_text(json.dumps(cases))
    promtool("check", "rules", "rules.yaml", cwd=tmp_path)
    promtool("test", "rules", "cases.yaml", cwd=tmp_path)
