"""Stands in for the kubelets: runs each pod as a process, with an address of its own on loopback.

It takes from the pod its command, variables, volumes, startup and readiness probes and SIGTERM.
It enforces no limit, and uses no image.
"""

import base64
import contextlib
import http.client
import itertools
import os
import re
import secrets
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.deploy.control_plane import PATIENCE_S
from tests.support import COMMAND

ROOT = Path(__file__).parent.parent.parent
CORE = "/api/v1/namespaces/shuffled"
PROGRAMS = {None: COMMAND, "torchrun": [sys.executable, "-m", "torch.distributed.run"]}


class Kubelet:
    def __init__(self, plane, folder, hosts):
        self._plane, self._folder = plane, folder
        self._subnet = f"127.{1 + secrets.randbelow(250)}.{secrets.randbelow(250)}"
        self._ips = (f"{self._subnet}.{number}" for number in itertools.count(2))
        self.registry_ip = f"{self._subnet}.1"  # in place of the Service's
        self.rewrites = {}  # of whole arguments
        self.running = {}  # by the pods' names
        self._stopped = threading.Event()
        room = {"cpu": "8", "memory": "32Gi", "ephemeral-storage": "100Gi", "pods": "10"}
        for host in hosts:
            node = {"metadata": {"name": host}, "status": {"capacity": room, "allocatable": room}}
            plane.call("POST", "/api/v1/nodes", node)
        disk = {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"]}
        volume = {"metadata": {"name": "disk"}, "spec": {**disk, "hostPath": {"path": "/disk"}}}
        plane.call("POST", "/api/v1/persistentvolumes", volume)

    def __enter__(self):
        self._thread = ThreadPoolExecutor(1)
        self._loop = self._thread.submit(self._run)
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._thread.shutdown()
        for container in self.running.values():
            container.kill()
        self._loop.result()

    def _run(self):
        while not self._stopped.wait(0.1):
            for pod in self._plane.call("GET", f"{CORE}/pods")["items"]:
                if "nodeName" in pod["spec"]:
                    self._tend(pod, pod["metadata"]["name"])

    def _tend(self, pod, name):
        if name not in self.running and "deletionTimestamp" not in pod["metadata"]:
            self.running[name] = self._start(pod, name)
        container = self.running.get(name)
        if "deletionTimestamp" not in pod["metadata"]:
            if container.reported != (status := container.status()):
                self._plane.call("PATCH", f"{CORE}/pods/{name}/status", {"status": status})
                container.reported = status
        elif container and container.process.poll() is None:
            container.terminate()
        else:
            self.running.pop(name, None)
            self._plane.call("DELETE", f"{CORE}/pods/{name}?gracePeriodSeconds=0")

    def _start(self, pod, name):
        [spec] = pod["spec"]["containers"]
        is_registry = pod["metadata"]["labels"].get("app.kubernetes.io/component") == "registry"
        ip = pod["status"]["podIP"] = self.registry_ip if is_registry else next(self._ips)
        places = {"0.0.0.0:": f"{ip}:"}
        places |= {f"{host}:": f"{self.registry_ip}:" for host in ("registry", "registry.shuffled")}
        places |= {m["mountPath"]: str(self._folder / name) for m in spec.get("volumeMounts", [])}
        place = re.compile("|".join(map(re.escape, places)))

        def localised(text):
            return place.sub(lambda match: places[match[0]], self.rewrites.get(text, text))

        env = {each["name"]: localised(self._value(pod, each)) for each in spec["env"]}
        program, *words = [*spec.get("command", [None]), *spec.get("args", [])]
        words = [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], localised(w)) for w in words]
        return Container(spec, ip, PROGRAMS[program] + words, env, self._folder / f"{name}.log")

    def _value(self, pod, variable):
        if "value" in variable:
            return variable["value"]
        if secret := variable["valueFrom"].get("secretKeyRef"):
            data = self._plane.call("GET", f"{CORE}/secrets/{secret['name']}")["data"]
            return base64.b64decode(data[secret["key"]]).decode()
        path, _, key = variable["valueFrom"]["fieldRef"]["fieldPath"].partition("['")
        part, field = path.split(".")
        return pod[part][field][key.removesuffix("']")] if key else pod[part][field]


class Container:
    def __init__(self, spec, ip, command, env, log):
        self._spec, self.ip, self.env, self.log = spec, ip, env, log
        self.reported = None
        self._has_started = self._is_terminating = False
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", **env},
                stdout=output,
                stderr=output,
            )

    def answers(self, probe):
        if probe not in self._spec:
            return True
        target = self._spec[probe]["httpGet"]
        [port] = [p["containerPort"] for p in self._spec["ports"] if p["name"] == target["port"]]
        connection = http.client.HTTPConnection(self.ip, port, timeout=PATIENCE_S)
        try:
            connection.request("GET", target["path"])
            with connection.getresponse() as response:
                return response.status == 200
        except OSError:
            return False
        finally:
            connection.close()

    def status(self):
        phase = {None: "Running", 0: "Succeeded"}.get(self.process.poll(), "Failed")
        self._has_started = self._has_started or self.answers("startupProbe")
        is_ready = phase == "Running" and self._has_started and self.answers("readinessProbe")
        conditions = [{"type": "Ready", "status": str(is_ready)}]
        return {"phase": phase, "podIP": self.ip, "conditions": conditions}

    def terminate(self):
        if not self._is_terminating:
            self._is_terminating = True
            self.process.send_signal(signal.SIGTERM)

    def kill(self):
        if self.process.poll() is None:
            for child in psutil.Process(self.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            self.process.kill()
        self.process.wait()
