"""`prepare` with real tokenizers, which are not safe on threads, and whose files users edit."""

from tests.engines.support import need

need("torch", "tokenizers")

import pytest

transformers = pytest.importorskip("transformers")

from tokenizers import Tokenizer

from tests.examples.support import CHAT_MODEL, texts
from tests.loader.corpora import Gate, a_shard_for_each_file, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore")

TEXTS = [*texts(399, 0), "the zyxwv"]


@pytest.fixture
def folder(tmp_path):
    for number in range(20):
        rows = [{"id": n, "text": TEXTS[n]} for n in range(20 * number, 20 * (number + 1))]
        write_jsonl(tmp_path / f"data/{number:02}.jsonl", rows)
    with a_shard_for_each_file():
        yield tmp_path / "data"


def rows_of(dataset):
    return dataset.take(range(len(dataset))).to_pydict()


def test_two_lengths_give_the_rows_of_a_plain_loop_and_a_call_changes_no_tokenizer(
    client, folder, tmp_path
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
    gate = Gate(tmp_path / "gate").open()

    def encode(texts):
        options = {"text": texts, "truncation": True}
        return {f"up to {n}": tokenizer(**options, max_length=n)["input_ids"] for n in (4, 20)}

    def prepare(table):
        return encode(gate(table)["text"].to_pylist())

    for _ in range(2):
        assert rows_of(client.dataset_from_files("d", folder, prepare=prepare)) == encode(TEXTS)
    assert len(gate.calls()) == 20


@pytest.mark.parametrize("is_loaded_in_prepare", [False, True])
def test_a_token_that_is_added_to_the_files_reaches_the_last_row(
    client, folder, tmp_path, is_loaded_in_prepare
):
    path, last_rows = tmp_path / "tokenizer.json", []
    for added in [], ["zyxwv"]:
        (tokenizer := Tokenizer.from_pretrained(CHAT_MODEL)).add_tokens(added)
        tokenizer.save(str(path))

        def prepare(table, given=None if is_loaded_in_prepare else tokenizer):
            encoded = (given or Tokenizer.from_file(str(tmp_path / "tokenizer.json"))).encode_batch
            return {"ids": [each.ids for each in encoded(table["text"].to_pylist())]}

        dataset = client.dataset_from_files("d", folder, prepare=prepare, cache=tmp_path / "cache")
        last_rows.append(rows_of(dataset)["ids"][-1])
        assert last_rows[-1] == tokenizer.encode(TEXTS[-1]).ids
    assert last_rows[0] != last_rows[1]
