"""Worker processes that run one timed job together, again and again."""

import contextlib
import multiprocessing
import time

WORKERS = 2
PATIENCE_S = 900
STOP_S = 30

_spawn = multiprocessing.get_context("spawn")


@contextlib.contextmanager
def process(target, *arguments):
    """Gives a pipe to `target(pipe, *arguments)`, which is killed at the end."""
    ours, theirs = _spawn.Pipe()
    child = _spawn.Process(target=target, args=(theirs, *arguments))
    child.start()
    theirs.close()
    try:
        yield ours
    finally:
        child.kill()
        child.join()


def receive(pipe):
    if not pipe.poll(PATIENCE_S):
        raise TimeoutError("a worker of the benchmark is stuck")
    return pipe.recv()


def _reply(pipe, function, *arguments):
    pipe.send(function(*arguments))


def in_new_process(function, *arguments):
    """Return the result of a call in a process that has nothing from earlier runs."""
    with process(_reply, function, *arguments) as pipe:
        result = receive(pipe)
        pipe.poll(STOP_S)  # The process gets the time to end its own children.
    return result


def _serve(pipe, job, rank, *arguments):
    with job(rank, *arguments) as (run, summarise):
        pipe.send("ready")
        while pipe.recv():
            output = run()
            pipe.send("done")
            pipe.recv()  # checking must not take a core from a worker that is still on the clock
            summary = summarise(output)
            del output
            pipe.send(summary)
    pipe.send("stopped")


@contextlib.contextmanager
def on_ranks(job, verify, *arguments, ranks=WORKERS):
    """`job(rank, *arguments)` is a context that gives a function to time and one to sum it up.

    A run's result is its seconds, unless `verify` makes another figure of the summaries. A run
    can be given a context to be in for as long as it is on the clock.
    """
    with contextlib.ExitStack() as stack:
        pipes = [stack.enter_context(process(_serve, job, n, *arguments)) for n in range(ranks)]

        def ask():
            for pipe in pipes:
                pipe.send(True)
            return [receive(pipe) for pipe in pipes]

        def run(watch=None):
            with watch or contextlib.nullcontext():
                began = time.perf_counter()
                ask()
                seconds = time.perf_counter() - began
            figure = verify(ask())
            return seconds if figure is None else figure

        for pipe in pipes:
            receive(pipe)
        yield run
        for pipe in pipes:
            pipe.send(False)
            pipe.poll(STOP_S)
