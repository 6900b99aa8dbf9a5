"""`init` under other launchers than torchrun, and on hosts that name rank 0 differently."""

import os
import socket
import subprocess

import pytest

import shuffled
from tests.engines.torch.launch import ENVIRONMENT, RANKS, ROOT, agent, python, reports
from tests.hosts import Network, finish, need_namespaces

pytest.importorskip("torch")

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def hosts(stack, daemons, tmp_path):
    need_namespaces()
    network = Network(stack, daemons, tmp_path)
    return [network.host(f"gpu0{n}", f"10.77.0.{n}") for n in (1, 2)]


@pytest.fixture
def start(stack):
    def start_rank(*arguments, **variables):
        process = subprocess.Popen(
            [*python(), RANKS, *map(str, arguments)],
            env=os.environ | ENVIRONMENT | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    return start_rank


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}


def srun(rank):
    """What srun sets for a task."""
    step = {"JOB_ID": "41", "STEP_ID": "0", "STEP_NODELIST": "gpu[01-02]", "STEP_NUM_TASKS": "2"}
    variables = {**step, "NTASKS": "2", "PROCID": str(rank)}
    return {f"SLURM_{name}": value for name, value in variables.items()}


def test_the_tasks_of_srun_share_one_cluster_without_any_setting(hosts, tmp_path):
    hosts[0].hosts_file.write_text("127.0.0.1 localhost\n127.0.1.1 gpu01\n")
    hosts[1].hosts_file.write_text("127.0.0.1 localhost\n10.77.0.1 gpu01\n")
    command = [*python(), RANKS, "without_a_group", tmp_path]
    for task in [h.start(command, PYTHONPATH=str(ROOT), **srun(n)) for n, h in enumerate(hosts)]:
        finish(task)
    assert reports(tmp_path, "shared") == [2, 2]


def test_the_tasks_of_srun_can_form_their_group_on_the_same_port_later(start, tmp_path):
    address = free_address()
    for task in [start("before_the_group", tmp_path, **srun(n), **address) for n in range(2)]:
        finish(task)
    assert reports(tmp_path, "shared") == [1, 1]


def test_the_first_host_may_call_itself_localhost(hosts, tmp_path):
    def command(number, master):
        flags = ["--nnodes", 2, "--node-rank", number, "--master-addr", master]
        return agent(flags, [RANKS, "without_a_group", tmp_path])

    commands = zip(hosts, [command(0, "localhost"), command(1, "10.77.0.1")], strict=True)
    for process in [host.start(each, PYTHONPATH=str(ROOT)) for host, each in commands]:
        finish(process)
    assert reports(tmp_path, "shared") == [2, 2]


def test_a_group_that_met_at_a_url_needs_no_variable(hosts, tmp_path):
    command = [*python(), RANKS, "in_a_group_by_url", tmp_path]
    for rank in [
        host.start([*command, n], PYTHONPATH=str(ROOT), GLOO_SOCKET_IFNAME=host.link)
        for n, host in enumerate(hosts)
    ]:
        finish(rank)
    assert reports(tmp_path, "shared") == [2, 2]


def test_pod_ip_leads_to_rank_0_where_no_name_does(hosts, tmp_path):
    command = [*python(), RANKS, "in_a_group_by_file", tmp_path]
    variables = {"PYTHONPATH": str(ROOT), "MASTER_ADDR": "localhost", "POD_IP": "10.77.0.1"}
    for rank in [
        host.start([*command, n], **variables, GLOO_SOCKET_IFNAME=host.link)
        for n, host in enumerate(hosts)
    ]:
        finish(rank)
    assert reports(tmp_path, "shared") == [2, 2]


def test_ranks_that_started_a_cluster_each_say_so_once_they_form_a_group(start, tmp_path):
    for rank in [start("late_group", tmp_path, n) for n in range(2)]:
        assert finish(rank)[1].count("call init after init_process_group") == 1


def test_a_rank_whose_peers_never_come_says_where_it_waited(monkeypatch):
    for name, value in (srun(0) | free_address()).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(shuffled.DeadlineError, match=r"rank 0 of 2 .* at 127.0.0.1:\d+"):
        shuffled.torch.init(timeout=0)


def test_a_rank_that_cannot_know_its_job_starts_no_cluster_but_may_use_daemons(
    cluster, monkeypatch, caplog
):
    monkeypatch.setenv("PMI_RANK", "1")
    monkeypatch.setenv("PMI_SIZE", "2")
    with pytest.raises(shuffled.ShuffledError, match="set MASTER_ADDR"):
        shuffled.torch.init()
    with shuffled.torch.init(address=cluster.address, token=cluster.token) as client:
        assert len(client.nodes()) == 2
    assert "will not wait for other ranks" in caplog.text
