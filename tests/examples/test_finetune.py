"""`examples/finetune.py` on two ranks under each framework, resumed in an epoch and after it."""

from tests.engines.support import need

need("torch", "tokenizers")

import subprocess
from importlib.util import find_spec

import pytest
from tokenizers import Tokenizer

if not all(map(find_spec, ["accelerate", "lightning", "torch", "transformers"])):
    pytest.skip("needs Accelerate, Lightning and Transformers", allow_module_level=True)

import shuffled
from tests.engines.torch.launch import reports
from tests.examples.support import TOKENIZER, WORDS, python, torchrun
from tests.loader.corpora import write_jsonl

pytestmark = [pytest.mark.timeout(400), pytest.mark.filterwarnings("ignore")]

STEPS = 4  # of an epoch
CHECKPOINTS = {  # with the steps before each
    "trainer": {"checkpoint-6": 6, "checkpoint-4": 4},
    "lightning": {"step=6.ckpt": 6, "step=4.ckpt": 4, "epoch=0.ckpt": 4},
    "accelerate": {"step-6": 6, "step-4": 4},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    subprocess.run(**python("-m", "tests.examples.tiny_model", folder), check=True)
    return folder


@pytest.fixture
def rows(client, model, tmp_path):
    """A corpus and a tiny model in `tmp_path`, and a dataset of the rows that the corpus gives."""
    (tmp_path / "model").symlink_to(model)
    plain = Tokenizer.from_pretrained(TOKENIZER)
    texts = [f"{first} {word} sees the small red house" for first in "AI" for word in WORDS[:9]]
    write_jsonl(tmp_path / "corpus" / "a.jsonl", [{"text": text} for text in texts])
    tokens = [[*plain.encode(text).ids, plain.token_to_id("<|endoftext|>")] for text in texts]
    (dataset := client.dataset("expected", shards=1)).write(0, shuffled.pack(tokens, 10))
    return dataset


@pytest.mark.parametrize("framework", CHECKPOINTS)
def test_each_rank_gets_its_rows_also_after_each_resume(rows, tmp_path, framework):
    arguments = "tests/examples/finetune_ranks.py", framework, tmp_path, *CHECKPOINTS[framework]
    done = subprocess.run(**torchrun(2, *arguments), capture_output=True)
    assert done.returncode == 0, done.stderr[-5000:]
    found = reports(tmp_path, "runs")
    assert len(found) == 2
    for rank, runs in enumerate(found):
        loader = rows.loader(2, seed=7, rank=rank, world_size=2)
        expected = [batch["input_ids"].tolist() for _ in range(3) for batch in loader]
        assert len(expected) == 3 * STEPS
        assert runs == [expected[before:] for before in (0, *CHECKPOINTS[framework].values())]
