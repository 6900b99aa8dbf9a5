"""What the tests of the examples share. Run as a program, it downloads their tokenizers."""

import os
from importlib.util import find_spec

import numpy as np

from tests.engines.torch import launch

TOKENIZER = "distilbert/distilgpt2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_FILES = "config.json", "tokenizer.json", "tokenizer_config.json"
WORDS = ["the", "a", "cat", "dog", "sees", "likes", "red", "small", "house", "river", "and", "café"]
_SLOW_IMPORTS = [
    "accelerate",
    "lightning",
    "pyarrow.json",
    "s3fs",
    "torch._dynamo",
    "torch.distributed.tensor.parallel",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
]


def texts(count, seed):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.integers(5, 40))) for _ in range(count)]


def _imports():
    return [name for name in _SLOW_IMPORTS if find_spec(name.partition(".")[0])]


def _job(command):
    """The arguments of `subprocess.run`. All programs share one import of the frameworks."""
    return {"args": command, "env": os.environ | launch.ENVIRONMENT, "text": True}


def python(*arguments):
    return _job([*launch.python(*_imports()), *map(str, arguments)])


def torchrun(ranks, program, *arguments):
    flags = [*launch.LOOPBACK, "--nproc-per-node", ranks]
    return _job(launch.agent(flags, [launch.ROOT / program, *arguments], _imports()))


if __name__ == "__main__":
    from huggingface_hub import hf_hub_download

    hf_hub_download(TOKENIZER, "tokenizer.json")
    for name in CHAT_FILES:
        hf_hub_download(CHAT_MODEL, name)
