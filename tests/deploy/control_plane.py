"""A real Kubernetes control plane on loopback: etcd, API server, controllers and scheduler."""

import json
import secrets
import ssl
import subprocess
import urllib.error
import urllib.request

import trustme

from tests.support import eventually, free_port

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl")
CONTROLLERS = "daemonset,job,persistentvolume-binder,serviceaccount,statefulset"
PATIENCE_S = 90


class ControlPlane:
    def __init__(self, stack, folder):
        self._stack, self._folder, self._processes = stack, folder, {}
        self._url, self._token = f"https://127.0.0.1:{(port := free_port())}", secrets.token_hex()
        self._write_credentials()
        etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._start(
            "etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peers}",
        )
        self._start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--secure-port={port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--tls-cert-file=server.pem",
            "--tls-private-key-file=server.pem",
            "--token-auth-file=tokens.csv",
            "--service-account-issuer=tests",
            "--service-account-key-file=server.pem",
            "--service-account-signing-key-file=server.pem",
            "--disable-admission-plugins=TaintNodesByCondition",  # no controller would lift it
        )
        eventually(self._is_ready, PATIENCE_S)
        common = ["--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"]
        controllers = [f"--controllers={CONTROLLERS}", "--pvclaimbinder-sync-period=1s"]
        self._start("kube-controller-manager", *common, *controllers)
        self._start("kube-scheduler", *common)

    def _write_credentials(self):
        authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        authority.configure_trust(context)
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        self._opener = urllib.request.build_opener(*handlers)
        authority.cert_pem.write_to_path(self._folder / "ca.pem")
        server = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        server.write_to_path(self._folder / "server.pem")
        (self._folder / "tokens.csv").write_text(f"{self._token},admin,1,system:masters\n")
        cluster = {"server": self._url, "certificate-authority": "ca.pem"}
        kubeconfig = {
            "clusters": [{"name": "tests", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": self._token}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "admin"}}],
            "current-context": "tests",
        }
        (self._folder / "kubeconfig").write_text(json.dumps(kubeconfig))

    def _start(self, program, *flags):
        with (self._folder / f"{program}.log").open("wb") as log:
            process = subprocess.Popen([program, *flags], cwd=self._folder, stdout=log, stderr=log)
        self._processes[program] = self._stack.enter_context(process)
        self._stack.callback(process.kill)

    def _is_ready(self):
        for program, process in self._processes.items():
            assert process.poll() is None, (self._folder / f"{program}.log").read_text()
        try:
            return self._send("GET", "/readyz") == b"ok"
        except OSError:
            return False

    def _send(self, method, path, body=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": f"application/{kind}"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, headers, method=method)
        try:
            with self._opener.open(request, timeout=PATIENCE_S) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            with error:
                raise OSError(f"{method} {path}: {error.read().decode()}") from None

    def call(self, method, path, body=None):
        return json.loads(self._send(method, path, body))

    def kubectl(self, *arguments):
        """A warning, such as one of a pod that is not `restricted`, is a failure too."""
        flags = ["--kubeconfig=kubeconfig", "--cache-dir=cache", "--warnings-as-errors"]
        command = ["kubectl", *flags, "--namespace=shuffled", *map(str, arguments)]
        done = subprocess.run(
            command, cwd=self._folder, capture_output=True, text=True, timeout=PATIENCE_S
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "--output=json"))
