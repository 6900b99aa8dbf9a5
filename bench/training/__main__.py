"""Runs the loader in turns with each peer, and prints medians and their ratio."""

from bench import isolation
from bench.arguments import cases_and_repeats
from bench.peers import ray
from bench.training import accuracy, ours, peers
from bench.turns import compare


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
    "memory": (
        _pair(lambda: ours.peak_memory(1 << 22), lambda: ours.peak_memory(1 << 19)),
        "MiB with 4 GiB of rows; with an eighth",
    ),
    "accuracy": (lambda _: accuracy.compare(), "right; a buffer of 1,000 rows"),
}


def main():
    names, repeats = cases_and_repeats("bench-training", __doc__, CASES)
    isolation.enter()
    print(f"{'case':<14}{'ours':>9}{'baseline':>10}{'ratio':>8}  the unit; the baseline")
    for name in names:
        measure, legend = CASES[name]
        mine, theirs = measure(repeats)
        print(f"{name:<14}{mine:>9.3f}{theirs:>10.3f}{mine / theirs:>8.3f}  {legend}", flush=True)


if __name__ == "__main__":
    main()
