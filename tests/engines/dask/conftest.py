import pytest

from tests.support import eventually


@pytest.fixture(scope="package")
def dask_cluster(tmp_path_factory):
    import dask
    import distributed

    settings = {
        "temporary-directory": str(tmp_path_factory.mktemp("dask")),
        # A worker that is down this long after its death, if only from the next, stays down.
        "distributed.deploy.lost-worker-timeout": "1h",
    }
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        dask.config.set(settings),
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture(autouse=True)
def dask_client(dask_cluster):
    """With both workers, whichever the last test killed."""
    dask_cluster.wait_for_workers(2, timeout=100)
    return dask_cluster


@pytest.fixture
def new_cluster(new_cluster, dask_client, stack):
    """It outlives Dask's tasks, which would wait for it on the threads of the next test."""

    def is_idle():
        running = dask_client.run(lambda dask_worker: len(dask_worker.state.all_running_tasks))
        return not any([*running.values(), *dask_client.processing().values()])

    def start(*arguments, **options):
        started = new_cluster(*arguments, **options)
        stack.callback(eventually, is_idle, 60)
        return started

    return start
