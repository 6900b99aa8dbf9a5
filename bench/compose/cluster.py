"""The composed cluster, with a worker in each node's container and one in the driver's."""

import contextlib
import multiprocessing
import secrets
import subprocess

from bench.compose import engine
from bench.compose.engine import BenchError

PATIENCE_S = 300
DAEMONS = ["registry", "node"]
FILES = ["--file", "docker/compose.yaml", "--file", "bench/compose/compose.yaml"]


class Worker:
    """Calls the functions of bench.compose.worker in a container, over `docker exec`."""

    def __init__(self, container):
        self.container = container
        self._start()

    def _start(self):
        self._pipe, theirs = multiprocessing.Pipe()
        command = ["docker", "exec", "--interactive", "--workdir", "/opt/bench", self.container]
        with theirs:
            self._process = subprocess.Popen(
                [*command, "python", "-m", "bench.compose.worker"],
                stdin=theirs,
                stdout=theirs,
                start_new_session=True,
            )

    def close(self):
        self._process.kill()
        self._process.wait()
        self._pipe.close()

    def send(self, function, *arguments, **options):
        with contextlib.suppress(ConnectionError):  # `receive` says so
            self._pipe.send((function, arguments, options))

    def receive(self):
        try:
            if self._pipe.poll(PATIENCE_S):
                return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise BenchError(f"the worker in container {self.container[:12]} has ended") from None
        raise BenchError(f"the worker in container {self.container[:12]} is stuck")

    def call(self, function, *arguments, **options):
        self.send(function, *arguments, **options)
        return self.receive()

    def kill_and_restart(self):
        """The whole container, with its node."""
        engine.run("docker", "kill", self.container)
        self.close()
        engine.run("docker", "start", self.container)
        self._start()


class Cluster:
    def __init__(self, stack, run, image, nodes):
        self._stack, self._run, self._image = stack, run, image
        self._variables = {"RUN": run.name, "IMAGE": image, "NODES": str(nodes), "PORT": ""}
        self._variables |= dict.fromkeys(("MEMORY", "JOURNAL", "REGISTRIES"), "")
        self._variables["SHUFFLED_TOKEN"] = secrets.token_hex(32)
        self._compose("up", "--detach")
        [self.driver], self.workers = self._workers_in("driver"), self._workers_in("node")
        self.driver.call("wait_for_nodes", nodes)

    def _compose(self, *arguments, persist=False):
        project = ["--project-name", self._run.name, *FILES]
        variables = self._variables | {"PERSIST": str(persist)}
        engine.run(*engine.compose_command(), *project, *arguments, env=variables)

    def _workers_in(self, service):
        labels = [f"{engine.LABEL}={self._run.name}", f"com.docker.compose.service={service}"]
        found = engine.run("docker", "ps", "--quiet", *(f"--filter=label={x}" for x in labels))
        return [self._stack.enter_context(contextlib.closing(Worker(c))) for c in found.split()]

    def stop(self):
        self._compose("stop", *DAEMONS)

    def recreate(self, *, persist):
        """New containers for the registry and all nodes, as an upgrade makes them."""
        self._compose("up", "--detach", "--force-recreate", *DAEMONS, persist=persist)
        self.workers[:] = self._workers_in("node")

    @contextlib.contextmanager
    def limited(self, bits_per_s):
        """Limit what each node's container sends. Traffic within a container is not limited."""
        bucket = ["tbf", "rate", f"{bits_per_s}bit", "burst", "512kb", "latency", "20ms"]
        self._queueing("add", *bucket)
        yield
        self._queueing("delete")

    def _queueing(self, verb, *discipline):
        for worker in self.workers:
            network = f"--network=container:{worker.container}"
            tc = ["--entrypoint=tc", self._image, "qdisc", verb, "dev", "eth0", "root", *discipline]
            engine.run("docker", "run", "--rm", "--user=root", "--cap-add=NET_ADMIN", network, *tc)


@contextlib.contextmanager
def composed(run, image, nodes):
    """The containers are the run's to remove."""
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, run, image, nodes)
