"""Keeps the engines, which probe outside addresses, on loopback, and ends all that they start."""

import os
import signal
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).parent.parent

# All processes of a PID namespace end with its first one, a shell that also reaps the orphans.
_NAMESPACES = ["--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
ISOLATED = ["unshare", *_NAMESPACES, "sh", "-c", 'ip link set lo up && "$@"; exit', "-"]

_ENVIRONMENT = {
    "BENCH_IS_ISOLATED": "1",
    "DAFT_ANALYTICS_ENABLED": "0",
    "DAFT_PROGRESS_BAR": "0",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "PYSPARK_PYTHON": sys.executable,
    # Without bytecode, each worker that an engine starts on the clock would compile its modules.
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPYCACHEPREFIX": str(_ROOT / "build" / "bytecode"),
    "PYTHONPATH": str(_ROOT),  # the engines' workers import `bench`
    "PYTHONWARNINGS": "ignore::FutureWarning",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # gives Ray a loopback address, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "SCARF_NO_ANALYTICS": "true",
    "SPARK_LOCAL_IP": "127.0.0.1",
}


def can_isolate():
    try:
        return subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def enter():
    """Starts this program again in namespaces of its own, unless it is there already."""
    if "BENCH_IS_ISOLATED" in os.environ:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # to remove scratch files
        return
    if not can_isolate():
        sys.exit("this needs `unshare`, `ip` and user namespaces, to keep the peers on loopback")
    command = [*ISOLATED, sys.executable, *sys.orig_argv[1:]]
    os.execvpe(command[0], command, os.environ | _ENVIRONMENT)
