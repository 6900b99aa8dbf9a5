"""Memory bounds, and sizes past 32 bits. Each has a small form that the ordinary tests run."""

import hashlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from shuffled.base.units import GIB, MIB
from tests.support import cli, python

large = [pytest.mark.large, pytest.mark.timeout(1800)]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")

STATUS = """
def status_mib(field, pid="self"):
    with open(f"/proc/{pid}/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith(field)) // 1024
"""
STREAMER = (
    STATUS
    + """
import sys, time, numpy as np, shuffled
address, token, role, rows = *sys.argv[1:4], int(sys.argv[4])
shuffle = shuffled.connect(address, token=token).shuffle("s", maps=4, partitions=16, by="key")

def batches(map_id):
    for start in range(map_id * rows // 4, (map_id + 1) * rows // 4, 4096):
        ids = np.arange(start, start + 4096)
        yield {"key": np.where(ids % 20, -1, ids), "x": np.repeat(ids, 127).reshape(-1, 127)}

if role == "write":
    for map_id in range(4):
        shuffle.write(map_id, batches(map_id))
else:
    assert max(shuffle.sizes()).rows > 0.94 * rows
    seen = np.zeros(rows, np.uint8)
    for partition in range(16):
        for number, batch in enumerate(shuffle.read(partition)):
            assert (batch["x"] == batch["x"][:, :1]).all()
            seen[batch["x"][:, 0]] += 1
            time.sleep(0.5 * (number == 1))
    assert (seen == 1).all()
print(status_mib("VmHWM") - status_mib("RssShmem"))  # the shared pages are the nodes' memory
"""
)


@pytest.mark.parametrize(
    ("size", "budget_mib"), [(GIB // 2, 32), pytest.param(8 * GIB, 256, marks=large)]
)
def test_memory_stays_bounded_with_one_hot_key_and_a_slow_reader(new_cluster, size, budget_mib):
    cluster, _ = new_cluster(memory=budget_mib * MIB)
    peaks = {
        role: int(python(STREAMER, cluster.address, cluster.token, role, size // 1024))
        for role in ("write", "read")
    }
    nodes = [
        int(python(f"{STATUS}print(status_mib('VmHWM', {node.pid}))")) for node in cluster.nodes
    ]
    print(f"\npeak MiB: {peaks}, nodes {nodes}")
    assert max(peaks.values()) < 400
    assert max(nodes) < budget_mib + 150


@pytest.mark.large
@pytest.mark.timeout(1800)
def test_a_value_of_four_gibibytes_and_one_byte(new_cluster):
    _, client = new_cluster(nodes=1)
    value = np.arange(GIB // 2 + 1).view(np.uint8)[: 4 * GIB + 1]
    client.put("array", value)
    assert client.get("array").data == value.data
    client.delete("array")
    client.put("bytes", value.data)
    assert hashlib.sha1(client.get("bytes")).digest() == hashlib.sha1(value).digest()


@pytest.mark.large
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("rule", [{"by": "id"}, {"seed": 1}])
def test_a_partition_with_over_two_gibibytes_in_one_binary_column(new_cluster, rule):
    shuffle = new_cluster()[1].shuffle("s", maps=3, partitions=1, **rule)
    for map_id in range(3):
        ids = range(map_id * 800, (map_id + 1) * 800)
        shuffle.write(
            map_id, (pa.table({"id": [n], "b": [n.to_bytes(4) * (MIB // 4)]}) for n in ids)
        )
    table = shuffle.read_all(0)
    table.validate(full=True)
    assert table["b"].type == pa.binary()
    ids = table["id"].to_pylist()
    assert sorted(ids) == list(range(2400))
    assert all(
        b.as_py() == n.to_bytes(4) * (MIB // 4) for n, b in zip(ids, table["b"], strict=True)
    )


@pytest.mark.parametrize("size", [24 * MIB, pytest.param(400 * MIB, marks=large)])
def test_real_text_agrees_with_sort(tmp_path, size):
    """The text is the source of Python and of the installed packages, as much as there is."""
    with (tmp_path / "in.txt").open("wb") as text:
        for root in ("purelib", "stdlib"):
            for path in sorted(Path(sysconfig.get_path(root)).rglob("*.py")):
                if text.tell() < size and path.is_file():
                    lines = path.read_bytes().replace(b"\xef\xbb\xbf", b"").splitlines()
                    text.writelines(line + b"\n" for line in lines if line.strip())
    print(f"\n{(tmp_path / 'in.txt').stat().st_size // MIB} MiB of text")
    cli("shuffle", tmp_path / "in.txt", "--out", tmp_path / "out", "--memory", "16MiB")

    def digest_of_sorted(*paths):
        done = subprocess.run(
            ["sort", *paths], capture_output=True, env={**os.environ, "LC_ALL": "C"}
        )
        assert done.returncode == 0
        return hashlib.sha1(done.stdout).hexdigest()

    assert digest_of_sorted(*(tmp_path / "out").iterdir()) == digest_of_sorted(tmp_path / "in.txt")
