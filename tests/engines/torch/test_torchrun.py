import re

import numpy as np
import pytest
import xxhash

import shuffled
from shuffled.base.units import MIB
from tests.engines.torch.launch import RANKS, ROOT, agent, on_daemons, reports, torchrun
from tests.hosts import Network, finish, need_namespaces
from tests.support import TOKEN, Proxy, noise

torch = pytest.importorskip("torch")

from tests.engines.torch import ranks

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Four ranks, whose first attempt fails and is restarted by torchrun."""
    folder = tmp_path_factory.mktemp("job")
    torchrun(4, RANKS, "training_cases", folder, flags=["--max-restarts", 1])
    return folder


def test_a_ranks_exception_reaches_the_ranks_that_wait_for_it(job):
    failures = reports(job, "failure")
    assert failures.pop(2) == ["ImportError", "no such library"]
    aborted = "the job was aborted, as rank 2 raised ImportError('no such library')"
    assert failures == [["AbortedError", aborted]] * 3


def test_a_restarted_job_meets_nothing_of_its_earlier_attempt(job):
    assert [(found["stale"], found["nodes"]) for found in reports(job, "found")] == [([], 1)] * 4
    assert not [path for path in (job / "spill").rglob("*") if path.name != ".lock"]


def test_ranks_that_loaded_very_different_amounts_take_the_same_steps(job):
    steps = [found["uneven"] for found in reports(job, "found")]
    assert [[total for total, _ in rank] for rank in steps] == [[32] * 31 + [11]] * 4
    assert len({row for rank in steps for _, rows in rank for row in rows}) == 31 * 32 + 11


def test_validation_over_ten_rows_on_three_ranks_counts_each_row_once(job):
    assert [found["validation"] for found in reports(job, "found")[:3]] == [[1] * 10] * 3


def test_every_tenth_of_every_ranks_epoch_has_the_mix_of_an_input_sorted_by_label(job):
    counts = np.array([found["mix"] for found in reports(job, "found")])
    assert counts.shape == (4, 10, 4)
    assert (abs(counts - 250) < 5 * np.sqrt(1000 * 0.25 * 0.75)).all()


def test_slower_ranks_get_the_state_that_rank_0_put_before_it_finished(job):
    expected = ranks.describe(ranks.awkward_state())
    assert [found["state"] for found in reports(job, "found")[1:]] == [expected] * 3


def test_a_run_killed_twice_and_resumed_on_other_ranks_equals_an_unbroken_one(
    cluster, client, namespace, tmp_path
):
    def rows_by_step(die_at):
        logs = reports(tmp_path, f"seen-{die_at}")
        return {int(step): [row for log in logs for row in log[step]] for step in logs[0]}

    with shuffled.torch.init() as alone:
        expected_weights = ranks.train(alone, tmp_path)
    unbroken = rows_by_step(None)
    for world_size, die_at, steps in [(2, 13, (1, 13)), (3, 33, (11, 33)), (4, 0, (31, 60))]:
        arguments = [RANKS, "resumable", tmp_path, die_at]
        torchrun(world_size, *arguments, env=on_daemons(cluster, namespace), check=not die_at)
        assert rows_by_step(die_at) == {n: unbroken[n] for n in range(steps[0], steps[1] + 1)}
    torch.testing.assert_close(client.get("weights of rank 3"), expected_weights)
    assert all(reports(tmp_path, "loaded-from-0"))
    assert reports(tmp_path, "loaded-from-10") + reports(tmp_path, "loaded-from-30") == [0] * 7


def test_twelve_readers_of_one_block_cost_its_holder_three_copies(daemons, stack, tmp_path):
    registry, proxy = daemons.start("--registry-only"), stack.enter_context(Proxy())
    proxy.target = daemons.start("--join", registry.address, "--advertise", proxy.address).address
    daemons.connect(registry).put("weights", data := noise(8 * MIB))
    env = {"SHUFFLED_REGISTRY": registry.address, "SHUFFLED_TOKEN": TOKEN}
    torchrun(12, RANKS, "twelve_readers", tmp_path, env=env)
    assert reports(tmp_path, "digest") == [xxhash.xxh3_64_hexdigest(data)] * 12
    assert len(data) < proxy.passed["down"] < 3.01 * len(data)


def test_hosts_whose_names_resolve_to_loopback_start_a_node_each(stack, daemons, tmp_path):
    need_namespaces()
    network = Network(stack, daemons, tmp_path)
    hosts = [network.host(f"trainer-{n}", f"10.77.0.{n + 1}") for n in range(2)]
    for host in hosts:
        host.hosts_file.write_text(f"127.0.0.1 localhost\n127.0.1.1 {host.name}\n")
    hosts[1].hosts_file.write_text(hosts[1].hosts_file.read_text() + "10.77.0.1 trainer-0\n")
    flags = ["--nnodes", 2, "--nproc-per-node", 2, "--master-addr", "trainer-0", "--node-rank"]
    commands = [agent([*flags, n], [RANKS, "across_hosts", tmp_path]) for n in range(2)]
    for each in [h.start(c, PYTHONPATH=str(ROOT)) for h, c in zip(hosts, commands, strict=True)]:
        finish(each)
    ips, rows = zip(*reports(tmp_path, "hosts"), strict=True)
    assert all(len(each) == 2 and "10.77.0.2" in each for each in ips)
    assert sorted(np.concatenate(rows)) == list(range(40))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("page", ["README.md", "docs/guides/pytorch.md"])
@pytest.mark.usefixtures("among_samples")
def test_the_examples_in_the_docs_run(page):
    examples = re.findall(r"```py\n(.*?)```", (ROOT / page).read_text(), re.S)
    for code in examples:
        exec(code, {"__name__": "__main__"})
    assert examples


def test_the_example_trains_and_resumes_on_another_number_of_ranks(tmp_path):
    pytest.importorskip("sklearn")
    example = [ROOT / "examples" / "train_ddp.py", "--checkpoint", tmp_path / "digits.pt"]
    imports = "sklearn.datasets", "torch._dynamo"  # which the first optimizer would import
    lines = []
    for world_size, epochs in [(2, 2), (1, 5)]:
        done = torchrun(world_size, *example, "--epochs", epochs, imports=imports)
        lines += done.stdout.splitlines()
    assert [line.split(":")[0] for line in lines] == [f"epoch {n}" for n in range(5)]
    assert float(lines[-1].split()[-1]) > 0.9
