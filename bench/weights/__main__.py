"""Measures how weights get from trainers to inference engines.

loopback and gigabit time a version of a bfloat16 model, from the start of `publish` until both
readers have it, and memory shows what such a reader needs. The other parts have sizes of their
own: tensors has 10,000 small ones, pause is an engine's pause after `prefetch`, step counts the
bytes of one optimizer step, and stream shows the memory of `tensors` and `save`.
"""

import argparse
import statistics

from bench import isolation

GIGABIT = 10**9
OURS, PEERS = "shuffled", ("gloo", "checkpoint")
CHANGES = {"all new": 1, "2% changed": 0.02}
TARGETS = {
    "loopback": {"all new": 1.2, "2% changed": 1.3},
    "gigabit": {"all new": 1, "2% changed": 12},
}
BLOCKED_TARGET = 2
WARM_UPS = 4  # after which a node has used all the memory that it will use
PARTS = "loopback", "gigabit", "memory", "pause", "step", "stream", "tensors"


def _warm_up(hosts, peers):
    for contender in (*peers, *[OURS] * WARM_UPS):
        hosts.round(contender, 1)


def _measure(hosts, peers, repeats, peer_repeats):
    """Peers send everything, so their rounds change nothing, and count for both cases."""
    rounds = {name: [] for name in (*CHANGES, *peers)}
    for turn in range(repeats):
        for name, share in CHANGES.items():
            rounds[name].append(hosts.round(OURS, share))
        for peer in peers if turn < peer_repeats else ():
            rounds[peer].append(hosts.round(peer, 0))
    return rounds


def _report(part, rounds):
    medians = {n: list(map(statistics.median, zip(*r, strict=True))) for n, r in rounds.items()}
    for name, (seconds, blocked_s, wire_mib) in medians.items():
        who, times = f"{OURS}, {name}" if name in CHANGES else name, sorted(rounds[name])
        print(
            f"{part:<9}{who:<21}{seconds:6.2f} s ({times[0].seconds:.2f} to "
            f"{times[-1].seconds:.2f}), blocks for {blocked_s:5.2f} s, {wire_mib:.1f} MiB sent"
        )
    for name, target in TARGETS[part].items():
        whole, blocked = (min(medians[p][n] for p in PEERS) / medians[name][n] for n in (0, 1))
        print(
            f"{part:<9}best peer / ours, {name}: {whole:.2f} (target {target}), "
            f"blocked {blocked:.2f} (target {BLOCKED_TARGET})",
            flush=True,
        )


def _run(parts, size_mib, repeats):
    # These import torch, which waits until the namespaces have been entered.
    from bench.weights import inference, small_tensors
    from bench.weights.hosts import MIB, Hosts

    if "loopback" in parts:
        with Hosts(size_mib) as hosts:
            _warm_up(hosts, peers := (*PEERS, "async_save"))
            _report("loopback", _measure(hosts, peers, repeats, repeats))
    if "gigabit" in parts:
        with Hosts(size_mib, has_links=True) as hosts:
            _warm_up(hosts, PEERS)
            hosts.limit(GIGABIT)
            _report("gigabit", _measure(hosts, PEERS, repeats, 1))  # the link fixes a peer's time
    for each_mib in (size_mib, 4 * size_mib) if "memory" in parts else ():
        with Hosts(each_mib, readers=1) as hosts:
            private, mapped = hosts.call("extra_memory")[-1]
            hosts.verify()
        print(
            f"memory   a reader of {each_mib} MiB needs {private / MIB:.1f} MiB more of its own, "
            f"and maps {mapped / MIB:.0f} MiB of its node's",
            flush=True,
        )
    if "pause" in parts:
        inference.pause(GIGABIT, repeats)
    if "step" in parts:
        inference.step(GIGABIT, repeats)
    if "stream" in parts:
        inference.streaming()
    if "tensors" in parts:  # It comes last, since it starts threads, and the others fork.
        small_tensors.run(2 * repeats + 1)


def main():
    parser = argparse.ArgumentParser(prog="make bench-weights ARGS=", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--size", type=int, default=1024, metavar="MIB", help="a multiple of 16")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    if arguments.size < 16 or arguments.size % 16 or arguments.repeats < 1:
        parser.error("--size must be a multiple of 16, and --repeats at least 1")
    isolation.enter()
    _run(arguments.parts or PARTS, arguments.size, arguments.repeats)


if __name__ == "__main__":
    main()
