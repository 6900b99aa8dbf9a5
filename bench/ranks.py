"""Worker processes that run one timed job together, again and again."""

import contextlib
import time

from bench.contenders import WORKERS, _process, _receive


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


@contextlib.contextmanager
def on_ranks(job, verify, *arguments, ranks=WORKERS):
    """`job(rank, *arguments)` is a context that gives a function to time and one to sum it up.

    A run's result is its seconds, unless `verify` makes another figure of the summaries.
    """
    with contextlib.ExitStack() as stack:
        pipes = [stack.enter_context(_process(_serve, job, n, *arguments)) for n in range(ranks)]

        def ask():
            for pipe in pipes:
                pipe.send(True)
            return [_receive(pipe) for pipe in pipes]

        def run():
            began = time.perf_counter()
            ask()
            seconds = time.perf_counter() - began
            figure = verify(ask())
            return seconds if figure is None else figure

        for pipe in pipes:
            _receive(pipe)
        yield run
