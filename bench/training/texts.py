"""JSON Lines files of English-looking text, and the tokens that they must give."""

import collections
import functools
import json
from pydoc_data.topics import topics

import numpy as np

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY, END, FILLER = 49_152, 2, 0  # The text itself never gives the last two.
LENGTH = 1024
MEDIAN_WORDS, PHRASE_WORDS, RARE_SHARE = 350, 12, 0.1


def download_tokenizer():
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download(TOKENIZER, name)


@functools.cache
def load_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(TOKENIZER)


def tokenize(tokenizer, texts):
    return tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"]


@functools.cache
def _words():
    """Return the prose of Python's manual, and the whole words that the tokenizer knows."""
    prose = [word for word in " ".join(topics.values()).split() if word.strip(",.").isalpha()]
    pieces = sorted(load_tokenizer().get_vocab())
    known = [each[1:] for each in pieces if each[0] == "Ġ" and each[1:].isascii()]
    return np.array(prose, object), np.array([word for word in known if word.isalpha()], object)


def documents(seed):
    """Yield documents of random phrases without end. Their lengths are spread as on the web.

    Some words are replaced by rare ones, because a tokenizer is faster on few distinct words.
    """
    rng, (prose, rare) = np.random.default_rng(seed), _words()
    while True:
        phrases = 1 + int(rng.lognormal(np.log(MEDIAN_WORDS / PHRASE_WORDS), 0.9))
        starts = rng.integers(len(prose) - PHRASE_WORDS, size=(phrases, 1))
        words = prose[(starts + np.arange(PHRASE_WORDS)).ravel()]
        is_rare = rng.random(len(words)) < RARE_SHARE
        words[is_rare] = rare[rng.integers(len(rare), size=is_rare.sum())]
        yield " ".join(words)


def _token_counts(texts):
    """Count the tokens of texts that each have an END.

    No token reaches across a space, so each distinct word is tokenized only once.
    """
    firsts, others = collections.Counter(), collections.Counter()
    for text in texts:
        first, *rest = text.split(" ")
        firsts[first] += 1
        others.update(rest)
    words = [*firsts, *(f" {word}" for word in others)]
    tokens = tokenize(load_tokenizer(), words)
    repeats = np.repeat([*firsts.values(), *others.values()], list(map(len, tokens)))
    counts = np.bincount(np.concatenate(tokens), repeats, VOCABULARY).astype(np.int64)
    counts[END] += firsts.total()
    return counts


def read(path):
    with path.open() as file:
        return [json.loads(line)["text"] for line in file]


def write(path, size_bytes, seed):
    """Write a file of at least `size_bytes`."""
    texts = documents(seed)
    with path.open("w") as file:
        while size_bytes > 0:
            size_bytes -= file.write(json.dumps({"text": next(texts)}) + "\n")


def write_folder(folder, files, file_bytes):
    folder.mkdir()
    for number in range(files):
        write(folder / f"{number:04}.jsonl", file_bytes, number)
    return sorted(folder.iterdir())


def token_counts(paths):
    """Return how often each token occurs in these files."""
    return _token_counts(text for path in paths for text in read(path))


def verify(counts, expected, name):
    """Check that a contender has delivered each token as often as it occurs, padding aside."""
    wrong = np.flatnonzero(counts != expected)
    assert set(wrong) <= {FILLER}, f"{name} gave other tokens"
