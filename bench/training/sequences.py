"""Made-up conversations as lists of tokens, and a check that each comes out whole."""

import numpy as np
import pyarrow as pa

from bench.training.texts import FILLER, VOCABULARY

IGNORED = -100
PAD = {"input_ids": FILLER, "labels": IGNORED}
MAX_TOKENS = 4096


def conversations(count, median_tokens, seed=0):
    """Return a table of `input_ids` and `labels`. The first third of each row is its prompt."""
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(np.log(median_tokens), 0.8, count).clip(3, MAX_TOKENS).astype(np.int32)
    offsets = np.append(0, lengths.cumsum()).astype(np.int32)
    tokens = rng.integers(1, VOCABULARY, offsets[-1])
    is_prompt = places(lengths) < np.repeat(lengths // 3, lengths)
    columns = {"input_ids": tokens, "labels": np.where(is_prompt, IGNORED, tokens)}
    return pa.table({name: pa.ListArray.from_arrays(offsets, v) for name, v in columns.items()})


def places(lengths):
    """Return each token's place in its sequence."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def _digests(tokens, labels, positions):
    """Return a number for each sequence, which depends on its tokens, labels and their order."""
    mixed = (tokens * (1 << 20) + labels) * (positions + 1)
    return np.add.reduceat(mixed, np.flatnonzero(positions == 0))


def verify(table, batches):
    """Check that the batches hold each sequence once and whole. Return the share that is tokens.

    A batch either has `position_ids`, or one sequence in each row and an `attention_mask`.
    """
    came, cells = [], 0
    for batch in batches:
        batch = {name: np.asarray(tensor) for name, tensor in batch.items()}
        tokens, labels = batch["input_ids"], batch["labels"]
        is_token = tokens != FILLER
        assert tokens.dtype == labels.dtype == np.int64, "the tensors have another type"
        assert (labels[~is_token] == IGNORED).all(), "padding has labels"
        if (positions := batch.get("position_ids")) is None:
            assert np.array_equal(batch["attention_mask"], is_token), "the mask is wrong"
            positions = np.indices(tokens.shape)[1]
        came.append(_digests(tokens[is_token], labels[is_token], positions[is_token]))
        cells += tokens.size
    tokens, labels = (table[name].combine_chunks() for name in PAD)
    positions = places(tokens.value_lengths().to_numpy())
    expected = _digests(tokens.flatten().to_numpy(), labels.flatten().to_numpy(), positions)
    assert np.array_equal(np.sort(np.concatenate(came)), np.sort(expected)), "other sequences came"
    return len(positions) / cells
