"""From lists of tokens to tensors: by packing whole sequences, and by padding each batch."""

import functools
import itertools
import time

import numpy as np

import shuffled
from bench import turns
from bench.training import sequences
from bench.training.sequences import IGNORED, MAX_TOKENS, PAD
from shuffled.base.units import GIB

SEQUENCES = 50_000
MEDIAN_TOKENS = 300
PACKINGS = (MEDIAN_TOKENS, 1000), (MEDIAN_TOKENS, 5000), (50, 10_000)  # the median; the group
BATCH_SIZES = 8, 32, 256
SHARDS = 16


def _timed(batches_of):
    began = time.perf_counter()
    for _ in batches_of():
        pass
    return time.perf_counter() - began


def _medians(ways, repeats):
    runs = (functools.partial(_timed, way) for way in ways)
    return np.median(list(itertools.islice(turns.rounds(*runs, warm_bytes=GIB), repeats)), axis=0)


def _padded(table, width=None):
    """Return the columns of PAD as matrices, and the mask of the cells that hold tokens."""
    columns = {name: table[name].combine_chunks() for name in PAD}
    lengths = np.diff(columns["input_ids"].offsets.to_numpy())
    mask = np.arange(width or lengths.max(), dtype=np.int32) < lengths[:, None]
    batch = {name: np.full(mask.shape, filler) for name, filler in PAD.items()}
    for name, matrix in batch.items():
        matrix[mask] = columns[name].flatten().to_numpy()
    return batch, mask


def _tensors(batch):
    import torch

    return {name: torch.from_numpy(matrix) for name, matrix in batch.items()}


def _our_packing(table, group):
    for start in range(0, len(table), group):
        some = table[start : start + group]
        yield _tensors(shuffled.pack(some, MAX_TOKENS, whole=True, positions=True, pad=PAD))


def _trl_lists(dataset, group):
    import trl

    packed = trl.pack_dataset(dataset, MAX_TOKENS, "bfd", {"batch_size": group})
    return packed.with_format("arrow").iter(32)


def _trl_tensors(dataset, group):
    """TRL packs into lists. NumPy then does its collator's work, in less time than the collator."""
    for table in _trl_lists(dataset, group):
        batch, mask = _padded(table, MAX_TOKENS)
        lengths = table["seq_lengths"].combine_chunks().flatten().to_numpy()
        batch["position_ids"] = positions = np.zeros(mask.shape, np.int64)
        positions[mask] = sequences.places(lengths)
        batch["labels"][positions == 0] = IGNORED
        yield _tensors(batch)


def packing(bench):
    """Both get the same groups of sequences. The smallest group is TRL's default."""
    import datasets

    datasets.disable_progress_bars()
    count = max(100, round(SEQUENCES * bench.size))
    yield f"{count:,} sequences with labels, into rows of {MAX_TOKENS:,} with positions"
    for median_tokens, group in PACKINGS:
        table = sequences.conversations(count, median_tokens)
        dataset = datasets.Dataset(table, fingerprint="conversations")
        ways = [functools.partial(_our_packing, table, group)]
        ways += [functools.partial(way, dataset, group) for way in (_trl_tensors, _trl_lists)]
        fills = [sequences.verify(table, way()) for way in ways[:2]]
        mine, theirs, lists = _medians(ways, bench.repeats)
        yield f"a median of {median_tokens} tokens, in groups of {group:,} sequences"
        yield f"  {'shuffled':<22}{mine:>10.3f} s  {fills[0]:.3%} full"
        yield f"  {'TRL':<22}{theirs:>10.3f} s  {fills[1]:.3%} full"
        yield f"  {'TRL, without tensors':<22}{lists:>10.3f} s"
        yield f"  {theirs / mine:.2f} times as fast as TRL, and {lists / mine:.2f} without tensors"


def _by_hand(table, batch_size):
    order = np.random.default_rng().permutation(len(table))
    for start in range(0, len(order), batch_size):
        batch, mask = _padded(table.take(order[start : start + batch_size]))
        yield _tensors(batch | {"attention_mask": mask.astype(np.int64)})


def padding(bench):
    """The rows are in place before the clock starts: on a node, and in one contiguous table."""
    table = sequences.conversations(max(1000, round(SEQUENCES * bench.size)), MEDIAN_TOKENS)
    yield f"an epoch of {len(table):,} sequences with labels"
    with shuffled.torch.init() as client:
        dataset = client.dataset("lists", shards=SHARDS)
        for shard in range(SHARDS):
            start, stop = (len(table) * bound // SHARDS for bound in (shard, shard + 1))
            dataset.write(shard, table[start:stop])
        for size in BATCH_SIZES:
            loader = shuffled.torch.DataLoader(dataset, size, seed=7, pad=PAD)
            ways = functools.partial(iter, loader), functools.partial(_by_hand, table, size)
            for way in ways:
                sequences.verify(table, way())
            mine, theirs = _medians(ways, bench.repeats)
            times = f"{mine:.3f} s, and {theirs:.3f} s by hand"
            yield f"batches of {size}: {times}, so {theirs / mine:.2f} times as fast"
