"""Runs a function of `ranks.py` under torchrun, and collects what each rank returns."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
LOOPBACK = ["--standalone", "--local-addr", "127.0.0.1"]
# Forked ranks need not import torch again, which would be most of the tests' time.
FORKED = ["--start-method", "fork", "--run-path", str(ROOT / "tests" / "training" / "ranks.py")]
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
ENVIRONMENT |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}


def torchrun(ranks, *arguments, env=None, check=True):
    done = subprocess.run(
        [*TORCHRUN, *LOOPBACK, "--nproc-per-node", *map(str, (ranks, *arguments))],
        env={**os.environ, **ENVIRONMENT, **(env or {})},
        capture_output=True,
        text=True,
    )
    assert (done.returncode == 0) == check, done.stderr
    return done


def reports(folder, name):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}-*.json"))]


def on_daemons(cluster, namespace):
    settings = {"REGISTRY": cluster.address, "TOKEN": cluster.token, "NAMESPACE": namespace}
    return {f"SHUFFLED_{name}": value for name, value in settings.items()}
