"""Weights as torch's tensors and DTensors, and the example that publishes them."""

from pathlib import Path

import numpy as np
import pytest

import shuffled
from tests.engines.torch import launch
from tests.engines.torch.launch import ROOT, on_daemons

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.timeout(300)

RANKS = Path(__file__).with_name("weight_ranks.py")
IMPORTS = [
    "torch._dynamo",  # as every optimizer does
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
]
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def torchrun(*arguments, **options):
    pytest.importorskip("torch", "2.7", "FSDP2 needs torch 2.7 to train on the CPU")
    return launch.torchrun(*arguments, imports=IMPORTS, **options)


@pytest.mark.parametrize("source", DEVICES)
@pytest.mark.parametrize("target", DEVICES)
def test_tensors_of_any_type_and_layout_are_filled_in_place(client, set_limits, source, target):
    set_limits(PIECE_BYTES=4096, _SLAB_BYTES=1000, SLAB_BYTES=3000)
    grid = torch.randn(50, 70, device=source)
    state = {
        "bfloat16": grid.bfloat16(),
        "turned": grid.T,
        "parameter": torch.nn.Parameter(grid),
        "conjugate": torch.complex(grid, grid).conj(),
        "broadcast": grid[0].expand(30, 70),
        "scalar": torch.tensor(True, device=source),
    }
    (policy := client.weights("policy")).publish(1, state)
    with torch.inference_mode():
        into = {name: torch.zeros_like(each, device=target) for name, each in state.items()}
    for found in (policy.load()[1], policy.load(into)[1]):
        torch.testing.assert_close(found, state, rtol=0, atol=0, check_device=False)
    assert found["turned"] is into["turned"]
    wider = {
        "bfloat16": torch.nn.Parameter(torch.zeros(50, 70, device=target)),
        "turned": np.zeros((70, 50)),
    }
    policy.load(wider, cast=True)
    assert wider["bfloat16"].cpu().equal(state["bfloat16"].float().cpu())
    assert wider["turned"].tolist() == grid.T.tolist()


def test_shards_of_any_layout_join_and_load_into_any_other():
    torchrun(4, RANKS, "sharding")


def test_a_job_that_loses_a_node_and_its_trainers_goes_on_with_other_ranks():
    with shuffled.LocalCluster(3) as cluster, cluster.connect() as client:
        env = on_daemons(cluster, "default")
        torchrun(2, RANKS, "checkpoints", "broken", 7, env=env, check=False)
        assert client.weights("broken").versions() == [5, 6]
        cluster.nodes[0].kill()
        torchrun(3, RANKS, "checkpoints", "broken", env=env)
        torchrun(1, RANKS, "checkpoints", "unbroken", env=env)
        (step, resumed), (_, expected) = (client.weights(n).load() for n in ("broken", "unbroken"))
    assert (step, resumed["loader"]) == (12, expected["loader"])
    torch.testing.assert_close(resumed["model"], expected["model"])


def test_the_examples_readers_end_with_the_trainers_last_version():
    lines = torchrun(4, ROOT / "examples" / "publish_weights.py").stdout.splitlines()
    last = [float(line.split()[-1]) for line in lines if "version 200" in line]
    assert len(last) == 2
    assert last[0] == last[1] < 0.1
