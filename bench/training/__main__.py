"""Runs the loader in turns with each peer, and prints medians and their ratio."""

import argparse
import contextlib
import functools
import os
import tempfile
import time
from pathlib import Path

from bench import isolation
from bench.peers import ray
from bench.training import (
    accuracy,
    busy_trainer,
    from_files,
    many_sources,
    ours,
    peers,
    preparing,
    streams,
    texts,
    token_lists,
    tokenizing,
    topics,
)
from bench.training.corpora import Corpora, Shape
from bench.turns import compare
from tools import s3_server


def _pair(mine, theirs):
    return lambda repeats: compare(mine(), theirs(), repeats)


def _dropped():
    return ours.epoch(ours.sample)


CASES = {
    "epoch-kept": (
        _pair(lambda: ours.epoch(dict), lambda: peers.gloo(reuse=False)),
        "s; gloo, into fresh memory",
    ),
    "first-batch": (
        _pair(ours.first_batch, lambda: ray.shuffle(ours.EPOCH)),
        "s; Ray Data's shuffle",
    ),
    "waiting": (lambda _: ours.waiting(), "s; the whole loop"),
    "spill": (_pair(ours.from_spill, lambda: ours.from_a_file(1)), "s; direct reads, one by one"),
    "spill-8": (_pair(ours.from_spill, lambda: ours.from_a_file(8)), "s; eight at once"),
    "hugging-face": (_pair(_dropped, peers.hugging_face), "s; Hugging Face datasets"),
    "mosaic": (_pair(_dropped, peers.mosaic), "s; MosaicML Streaming"),
    "data-loader": (
        _pair(lambda: ours.epoch(ours.sample, as_tensors=True), _dropped),
        "s for shuffled.torch.DataLoader; the plain loader",
    ),
    "memory": (
        _pair(lambda: ours.peak_memory(1 << 22), lambda: ours.peak_memory(1 << 19)),
        "MiB with 4 GiB of rows; with an eighth",
    ),
    "accuracy": (lambda _: accuracy.compare(), "right; a buffer of 1,000 rows"),
}

TEXT, TINY_TEXT = Shape(16, 1 << 15), Shape(8, 1 << 11)
LONG = TEXT._replace(copies=5), TINY_TEXT._replace(copies=10)
MANY_ROWS = TEXT._replace(copies=100), TINY_TEXT._replace(copies=2)
MANY_FILES = Shape(10_000, 64), Shape(100, 64)
_IDS = functools.partial(streams.long_stream, columns=["id"])
_BUSY = functools.partial(streams.long_stream, step=streams.hold_the_gil)

# Each has a function that gives a report's lines, its files, those for --tiny, and whether on S3.
FROM_FILES = {
    "parquet": (from_files.epochs, TEXT, TINY_TEXT, False),
    "many-rows": (from_files.first_batch, *MANY_ROWS, False),
    "many-files": (from_files.first_batch, *MANY_FILES, False),
    "long-stream": (streams.long_stream, *LONG, False),
    "long-stream-ids": (_IDS, *LONG, False),
    "long-stream-gil": (_BUSY, *LONG, False),
    "parquet-s3": (from_files.epochs, TEXT, TINY_TEXT, True),
    "downloads-s3": (streams.downloads, TEXT, TINY_TEXT, True),
    "long-stream-s3": (streams.long_stream, *LONG, True),
    "many-files-s3": (from_files.first_batch, *MANY_FILES, True),
}

# Each is a function that gives a report's lines.
FROM_TEXT = {
    "prepare": functools.partial(preparing.epochs, starts=preparing.STARTS),
    "prepare-first": functools.partial(preparing.epochs, starts=[preparing.FIRST]),
    "prepare-restart": functools.partial(preparing.epochs, starts=[preparing.RESTART]),
    "prepare-change": functools.partial(preparing.epochs, starts=[preparing.CHANGE]),
    "packing": token_lists.packing,
    "padding": token_lists.padding,
    "busy-trainer": busy_trainer.waits,
    "many-sources": many_sources.mixture,
    "topics": topics.first_batch,
}
TINY_SIZE = 0.02


class Bench:
    """This holds what the cases from files and from text share."""

    def __init__(self, stack, arguments):
        self.repeats, self.contenders = arguments.repeats, arguments.contenders
        self.size = arguments.size or (TINY_SIZE if arguments.tiny else 1)
        self._stack, self.scratch = stack, Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.corpora = Corpora(stack, self.scratch)

    @functools.cached_property
    def ranks(self):
        return from_files.Ranks(self._stack, self.scratch, self.corpora)


def _arguments():
    parser = argparse.ArgumentParser(prog="make bench-training ARGS=", description=__doc__)
    groups = {name: [name] for name in CASES | FROM_FILES | FROM_TEXT}
    groups["from-files"] = [name for name in FROM_FILES if name != "many-files-s3"]  # a slow upload
    groups["from-text"] = [name for name in FROM_TEXT if not name.startswith("prepare-")]
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(groups))
    parser.add_argument("--repeats", type=int, default=5, help="after one warm-up")
    parser.add_argument("--tiny", action="store_true", help="few files, to check that all works")
    parser.add_argument("--size", type=float, help="scales the data of the cases in from-text")
    parser.add_argument(
        "--contenders",
        type=lambda names: names.split(","),
        default=list(tokenizing.USUAL),
        metavar="A,B",
        help=f"for the cases of prepare, some of {', '.join(tokenizing.CONTENDERS)}",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.contenders) - set(tokenizing.CONTENDERS):
        parser.error(f"there is no contender {min(unknown)!r}")
    if arguments.size is not None and not arguments.size >= 0.01:
        parser.error("--size must be at least 0.01")
    if unknown := set(arguments.cases) - set(groups):
        parser.error(f"there is no case {min(unknown)!r}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    names = [name for each in arguments.cases for name in groups[each]]
    return names or [*CASES, *FROM_FILES, *groups["from-text"]], arguments


def _show(title, report):
    began, lines = time.monotonic(), list(report)
    print("", f"{title}, in {time.monotonic() - began:.0f} s", *lines, sep="\n", flush=True)


def main():
    names, arguments = _arguments()
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "LITDATA_DISABLE_VERSION_CHECK": "1"}
    if FROM_TEXT.keys() & names:
        texts.download_tokenizer()  # Nothing can be reached from the namespace.
    isolation.enter()
    os.environ |= s3_server.variables()
    os.environ.pop("SHUFFLED_CACHE", None)  # Each case says what is cached.
    if pairs := [name for name in names if name in CASES]:
        print(f"{'case':<14}{'ours':>9}{'baseline':>10}{'ratio':>8}  the unit; the baseline")
    for name in pairs:
        measure, legend = CASES[name]
        mine, theirs = measure(arguments.repeats)
        print(f"{name:<14}{mine:>9.3f}{theirs:>10.3f}{mine / theirs:>8.3f}  {legend}", flush=True)
    with contextlib.ExitStack() as stack:
        bench = Bench(stack, arguments)
        for name in filter(FROM_FILES.__contains__, names):
            report, *shapes, on_s3 = FROM_FILES[name]
            shape = shapes[arguments.tiny]
            _show(f"{name}: {shape}", report(bench, shape, on_s3))
        for name in filter(FROM_TEXT.__contains__, names):
            _show(name, FROM_TEXT[name](bench))


if __name__ == "__main__":
    main()
