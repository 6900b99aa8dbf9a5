"""The manifests, under a real control plane, with their pods run as processes."""

import contextlib
import importlib.util
import json
import os
import shutil
import sys

import pytest

import shuffled
from shuffled.base.units import MIB, parse_size
from tests.deploy.control_plane import PATIENCE_S, PROGRAMS, ControlPlane
from tests.deploy.kubelet import CORE, ROOT, Kubelet
from tests.support import TOKEN, assert_whole, eventually, fill, free_port, python, status

MANIFESTS = ROOT / "deploy" / "kubernetes"
COMPONENTS = ["cluster", "persist", "standby"]
HOSTS = ["host-a", "host-b"]

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    if sys.platform != "linux" or not all(map(shutil.which, PROGRAMS)):
        pytest.skip(f"needs Linux, and {', '.join(PROGRAMS)}")
    with contextlib.ExitStack() as stack:
        plane = ControlPlane(stack, tmp_path_factory.mktemp("plane"))
        plane.kubectl("apply", "--validate=strict", "--kustomize", MANIFESTS / "cluster")
        plane.kubectl("create", "secret", "generic", "shuffled", f"--from-literal=token={TOKEN}")
        yield plane


@pytest.fixture(scope="module")
def kubelet(plane, tmp_path_factory):
    with Kubelet(plane, tmp_path_factory.mktemp("pods"), HOSTS) as kubelet:
        yield kubelet


@pytest.fixture
def client(kubelet):
    with shuffled.connect(kubelet.registry_ip, token=TOKEN, timeout=PATIENCE_S) as client:
        client.wait_for_nodes(len(HOSTS))
        yield client


def pods(plane, component):
    selector = f"labelSelector=app.kubernetes.io/component%3D{component}"
    found = plane.call("GET", f"{CORE}/pods?{selector}")["items"]
    return {pod["metadata"]["name"]: pod for pod in found}


def is_ready(pod):
    conditions = pod["status"].get("conditions", [])
    return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)


def ready_nodes(plane):
    def all_ready():
        found = pods(plane, "node")
        return len(found) == len(HOSTS) and all(map(is_ready, found.values())) and found

    return eventually(all_ready, PATIENCE_S)


def test_each_host_has_a_node_under_its_pods_name_and_ip(plane, client):
    expected = {
        (name, pod["status"]["podIP"], pod["spec"]["nodeName"])
        for name, pod in ready_nodes(plane).items()
    }
    assert {(node.name, node.ip, node.host_id) for node in client.nodes()} == expected
    assert sorted(host for *_, host in expected) == HOSTS


def test_the_service_leads_to_the_registry_alone(plane, client):
    service = plane.get("service", "registry")["spec"]
    selector = ",".join(map("=".join, service["selector"].items()))
    [pod] = plane.get("pods", "--selector", selector)["items"]
    [port], [target] = service["ports"], pod["spec"]["containers"][0]["ports"]
    assert pod["metadata"]["name"] == "registry-0"
    assert (port["port"], port["targetPort"]) == (target["containerPort"], target["name"])


def test_a_nodes_limits_leave_room_for_its_settings(plane, client):
    pod = plane.get("daemonset", "node")["spec"]["template"]["spec"]
    [container], [volume] = pod["containers"], [v for v in pod["volumes"] if v["name"] == "spill"]
    limits = {
        name: parse_size(size, name) for name, size in container["resources"]["limits"].items()
    }
    usage = status(client)[0].usage
    assert limits["memory"] >= usage.memory_limit_bytes + 256 * MIB
    volume_bytes = parse_size(volume["emptyDir"]["sizeLimit"], "sizeLimit")
    assert limits["ephemeral-storage"] > volume_bytes > usage.disk_limit_bytes
    [grace_s] = [int(v["value"]) for v in container["env"] if v["name"] == "SHUFFLED_GRACE"]
    handover_s = 8 * (usage.memory_limit_bytes + usage.disk_limit_bytes) / 1e9
    assert pod["terminationGracePeriodSeconds"] > grace_s > handover_s


def test_a_rollout_waits_for_an_absent_registry_and_loses_nothing(plane, kubelet, client):
    shuffle, old = fill(client, maps=8), set(ready_nodes(plane))
    assert eventually(lambda: all(node.usage.copies for node in status(client)))
    plane.kubectl("scale", "statefulset/registry", "--replicas=0")
    eventually(lambda: not pods(plane, "registry"), PATIENCE_S)
    plane.kubectl("patch", "daemonset/node", "--patch", '{"spec": {"minReadySeconds": 0}}')
    plane.kubectl("rollout", "restart", "daemonset/node")

    [new] = eventually(lambda: {n for n in list(kubelet.running) if "node-" in n} - old, PATIENCE_S)
    eventually(lambda: kubelet.running[new].answers("livenessProbe"), PATIENCE_S)
    waiting = pods(plane, "node")
    assert {name for name, pod in waiting.items() if is_ready(pod)} == old
    assert not any("deletionTimestamp" in pod["metadata"] for pod in waiting.values())

    plane.kubectl("scale", "statefulset/registry", "--replicas=1")
    eventually(lambda: not old & set(pods(plane, "node")), PATIENCE_S)
    eventually(lambda: {n.name for n in client.nodes()} == set(ready_nodes(plane)), PATIENCE_S)
    assert_whole(shuffle)
    shuffle.release()


@pytest.mark.exhaustive
def test_the_example_job_trains_and_writes_to_the_node_on_its_host(plane, kubelet, client):
    for module in ("torch", "sklearn"):
        if not importlib.util.find_spec(module):
            pytest.skip(f"needs {module}")
    kubelet.rewrites["--master-addr=train-0.train"] = "--master-addr=127.0.0.1"
    kubelet.rewrites["--master-port=29500"] = f"--master-port={free_port()}"
    plane.kubectl("apply", "--validate=strict", "--kustomize", MANIFESTS / "example")

    def ended():
        found = [c for name, c in list(kubelet.running.items()) if name.startswith("train-")]
        codes = [container.process.poll() for container in found]
        return (any(codes) or codes == [0, 0]) and found

    for trainer in eventually(ended, 2 * PATIENCE_S):
        assert not trainer.process.returncode, trainer.log.read_text()
    assert client.get("digits/model")["0.weight"].shape == (64, 64)

    def full_hosts():
        return [n.info.host_id for n in status(client) if n.usage.memory_bytes > 8 * MIB]

    program = "import shuffled; c = shuffled.connect(); [c.put(n, bytes(3 << 20)) for n in 'abcd']"
    python(program, env=trainer.env)
    assert eventually(full_hosts) == [trainer.env["NODE_NAME"]]


def test_the_components_for_persistence_and_a_standby_are_admitted_together(plane, tmp_path):
    cluster, *parts = (os.path.relpath(MANIFESTS / n, tmp_path) for n in COMPONENTS)
    mine = {"resources": [cluster], "components": parts, "nameSuffix": "-other"}
    (tmp_path / "kustomization.yaml").write_text(json.dumps(mine))
    flags = ["--kustomize", tmp_path, "--validate=strict", "--dry-run=server", "--output=json"]
    specs = {o["kind"]: o.get("spec") for o in json.loads(plane.kubectl("apply", *flags))["items"]}
    nodes, registries = specs["DaemonSet"], specs["StatefulSet"]
    [node], [registry] = (each["template"]["spec"]["containers"] for each in (nodes, registries))
    assert {"name": "SHUFFLED_PERSIST", "value": "true"} in node["env"]
    assert all("persistentVolumeClaim" in each for each in nodes["template"]["spec"]["volumes"])
    assert nodes["updateStrategy"]["rollingUpdate"]["maxSurge"] == 0
    assert {"SHUFFLED_JOURNAL", "SHUFFLED_LEASE"} < {each["name"] for each in registry["env"]}
    assert (registries["replicas"], registries.get("volumeClaimTemplates")) == (2, None)
    assert registry["readinessProbe"]["httpGet"]["path"] == "/readyz"


def test_the_autoscaler_is_asked_to_evict_a_node_before_it_removes_the_host(plane):
    annotations = plane.get("daemonset", "node")["spec"]["template"]["metadata"]["annotations"]
    assert annotations["cluster-autoscaler.kubernetes.io/enable-ds-eviction"] == "true"


def test_the_network_policy_admits_daemons_clients_and_prometheus_and_no_others(plane):
    policy = plane.get("networkpolicy", "shuffled")["spec"]
    [rule], home = policy["ingress"], plane.get("namespace", "shuffled")["metadata"]["labels"]

    def selects(selector, labels):
        return selector["matchLabels"].items() <= labels.items()

    def admits(namespace, pod):
        return any(
            selects(peer.get("namespaceSelector", {"matchLabels": home}), namespace)
            and selects(peer["podSelector"], pod)
            for peer in rule["from"]
        )

    def pod_labels(workload):
        return workload["spec"]["template"]["metadata"]["labels"]

    for daemon in plane.get("statefulsets,daemonsets")["items"]:
        assert selects(policy["podSelector"], pod_labels(daemon))
        assert admits(home, pod_labels(daemon))
    example = ["--kustomize", MANIFESTS / "example", "--dry-run=server", "--output=json"]
    _, job = json.loads(plane.kubectl("apply", *example))["items"]
    assert admits(home, pod_labels(job))
    assert not selects(policy["podSelector"], pod_labels(job))  # torchrun has ports of its own
    monitoring = {"kubernetes.io/metadata.name": "monitoring"}
    assert admits(monitoring, {"app.kubernetes.io/name": "prometheus"})
    assert not admits(monitoring, pod_labels(job))
    assert not admits(home, {})
    assert rule["ports"] == [{"port": 7733, "protocol": "TCP"}]
