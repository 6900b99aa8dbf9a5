"""Values that the first rows did not foretell, in datasets and in streams."""

import datetime
import json
import pickle
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest

import shuffled
from shuffled.sources.loading import opening
from shuffled.sources.loading.corpus import Corpus
from tests.loader.corpora import a_shard_for_each_file, take, write_jsonl

FIXTURE = Path(__file__).parents[1] / "fixtures" / "stream-types-1.json"


@pytest.fixture(autouse=True)
def opened(stack, monkeypatch):
    """Counts how often each file is read. The sample is the first file."""

    def counting(piece, **options):
        counts[piece.file.below] += 1
        return real(piece, **options)

    real, counts = opening.opened, Counter()
    monkeypatch.setattr(opening, "opened", counting)
    stack.enter_context(a_shard_for_each_file())
    return counts


def write(folder, suffix, files):
    """Each file is the values of a column `v`. With `...`, an object lacks the field."""
    for number, values in enumerate(files):
        path = folder / f"{number}.{suffix}"
        if suffix == "csv":
            path.write_text("id,v\n" + "".join(f"{number},{value}\n" for value in values))
        else:
            write_jsonl(path, [{"id": number} | ({} if v is ... else {"v": v}) for v in values])
    return folder


def values_of(batches):
    return [row.get("v") for batch in batches for row in batch.to_pylist()]


DAY, NOON = datetime.datetime(2024, 1, 2), datetime.datetime(2024, 1, 2, 12, 0, 0, 500_000)
WIDER = {
    "a late field": ("jsonl", [[...], [3], [...]], [None, 3, None]),
    "a fraction": ("jsonl", [[1], [0.5]], [1.0, 0.5]),
    "text after nulls": ("jsonl", [[None], ["a"]], [None, "a"]),
    "64 bits": ("jsonl", [[1], [2**64 - 1]], [1, 2**64 - 1]),
    "empty lists": (
        "jsonl",
        [[[]], [[{"a": None}]], [[{"a": 1}]]],
        [[], [{"a": None}], [{"a": 1}]],
    ),
    "numbers after NA": ("csv", [["NA"], [""], [2]], [None, None, 2]),
    "text after NA": ("csv", [["NA"], ["DE"]], ["NA", "DE"]),
    "times after days": ("csv", [["2024-01-02"], [NOON]], [DAY, NOON]),
}
AS_JSON = {
    "other keys": ("jsonl", [[{"a": 1}], [{"b": 2}]], [{"a": 1}, {"b": 2}]),
    "other keys after nulls": ("jsonl", [[None], [{"a": 1}], [{}]], [None, {"a": 1}, {}]),
    "a list after text": ("jsonl", [['"a"\n'], [["b"]]], ['"a"\n', ["b"]]),
    "a long integer": ("jsonl", [[None], [[0.5]], [[2**60 + 1]]], [None, [0.5], [2**60 + 1]]),
    "65 bits": ("jsonl", [[None], [-1], [2**63]], [None, -1, 2**63]),
}
AS_TEXT = {
    "a code": ("csv", [["7.0", "NA"], ["5", "02134"]], ["7.0", "NA", "5", "02134"]),
    "a word after nulls": ("csv", [[""], [" 7"], ["5", "x"]], [None, " 7", "5", "x"]),
    "a word in JSON": ("jsonl", [[1], [2, "x"]], [1, 2, "x"]),
    "a word after nulls in JSON": ("jsonl", [[None], [1], [None, "x"]], [None, 1, None, "x"]),
}
ALL = WIDER | AS_JSON | AS_TEXT


@pytest.mark.parametrize("name", ALL)
def test_a_dataset_and_its_prepare_get_the_types_of_all_rows(client, tmp_path, opened, name):
    suffix, files, expected = ALL[name]
    dataset = client.dataset_from_files("d", write(tmp_path, suffix, files))
    table = dataset.take(range(len(dataset)))
    assert values_of([table]) == expected
    assert all(
        isinstance(*pair) for pair in zip(values_of([table]), map(type, expected), strict=True)
    )
    assert name not in WIDER or opened[f"1.{suffix}"] == 1
    assert all(dataset.take([row]).schema == table.schema for row in range(len(table)))
    options = {"prepare": lambda table: {"s": [str(table.schema)]}, "prepare_workers": 0}
    given = client.dataset_from_files("p", tmp_path, **options)
    assert set(given.take(range(len(given)))["s"].to_pylist()) == {str(table.schema)}


def test_prepare_and_columns_may_name_a_late_field(client, tmp_path, opened):
    write(tmp_path, "jsonl", [[...], [3]])
    assert client.dataset_from_files("c", tmp_path, columns=["v"]).take([1])["v"].to_pylist() == [3]
    assert opened["1.jsonl"] == 1
    prepared = client.dataset_from_files("p", tmp_path, prepare=lambda table: table.select(["v"]))
    assert values_of([prepared.take([0, 1])]) == [None, 3]
    with pytest.raises(ValueError, match=r"no column 'w'; they have \['id'\]"):
        client.dataset_from_files("typo", tmp_path, columns=["v", "w"])
    with pytest.raises(KeyError, match="w"):
        client.dataset_from_files("typo", tmp_path, prepare=lambda table: table.select(["w"]))


def test_a_later_file_settles_how_the_first_spells_its_dates(client, tmp_path):
    write(tmp_path, "csv", [["01/02/2024"], ["13/02/2024"]])
    days = values_of([client.dataset_from_files("d", tmp_path).take([0, 1])])
    assert days == [datetime.date(2024, 2, 1), datetime.date(2024, 2, 13)]
    with pytest.raises(shuffled.SchemaError, match="'v' is ambiguous"):
        take(client.stream_from_files("s", tmp_path).loader(1, seed=None), 1)


def test_all_processes_load_again_together_and_repair_with_the_final_types(new_cluster, tmp_path):
    cluster, client = new_cluster()
    (folder := tmp_path / "data").mkdir()
    write(folder, "csv", [*([2 * n, 2 * n + 1] for n in range(9)), [18, 19, "007"]])
    ranks = [client, *(pickle.loads(pickle.dumps(client)) for _ in range(2))]
    with ThreadPoolExecutor(3) as pool:
        datasets = list(pool.map(lambda rank: rank.dataset_from_files("d", folder), ranks))
    expected = [*map(str, range(20)), "007"]
    assert [values_of([each.take(range(21))]) for each in datasets] == [expected] * 3
    cluster.nodes[0].kill()
    assert values_of([pickle.loads(pickle.dumps(datasets[0])).take(range(21))]) == expected


def batches_of(stream, state=None):
    loader = stream.loader(1, seed=None)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return [(batch, loader.state_dict()) for batch in loader]


@pytest.mark.parametrize("window", [1, "1GiB"])
@pytest.mark.parametrize("name", WIDER | AS_JSON)
def test_a_stream_widens_and_a_resume_gets_the_same_batches(client, tmp_path, name, window):
    suffix, files, expected = ALL[name]
    write(tmp_path, suffix, [*files, files[0]])
    stream = client.stream_from_files("s", tmp_path, window=window, prepare=lambda table: table)
    batches, states = zip(*batches_of(stream), strict=True)
    assert values_of(batches[-2:]) == [expected[-1], expected[0]]
    assert batches[-1].schema == batches[-2].schema
    for done, state in enumerate(states[:-1], 1):
        assert tuple(batch for batch, _ in batches_of(stream, state)) == batches[done:]


@pytest.mark.parametrize("window", [1, "1GiB"])
@pytest.mark.parametrize("name", AS_TEXT)
def test_a_stream_names_text_among_numbers_and_a_schema_that_works(client, tmp_path, name, window):
    suffix, files, expected = ALL[name]
    stream = client.stream_from_files("s", write(tmp_path, suffix, files), window=window)
    loader, before = stream.loader(1, seed=None), []
    line = f"line {2 + (suffix == 'csv')} of .*{len(files) - 1}.{suffix} has '.*' in column 'v'"
    with pytest.raises(shuffled.SchemaError, match=line) as caught:
        before.extend(loader)
    schema = eval(re.search("schema=(.*)", str(caught.value))[1])
    wider = client.stream_from_files("wider", tmp_path, window=window, schema=schema)
    rest = [batch for batch, _ in batches_of(wider, loader.state_dict())]
    assert values_of(rest) == [each and str(each) for each in expected[len(before) :]]


def test_a_mixture_takes_a_late_field_of_one_stream_but_no_other_columns(client, tmp_path):
    def stream(name, *files):
        for number, record in enumerate(files):
            write_jsonl(tmp_path / name / f"{number}.jsonl", [record])
        return client.stream_from_files(name, tmp_path / name, window=1)

    plain, late = stream("plain", {"id": 0}), stream("late", {"id": 1}, {"id": 2, "v": "x"})
    assert (
        values_of(take(shuffled.mix({plain: 1, late: 1}).loader(2, seed=None), 2)).count("x") == 1
    )
    with pytest.raises(shuffled.SchemaError, match="column 'id' is"):
        take(shuffled.mix({plain: 1, stream("other", {"key": 0}): 1}).loader(2, seed=1), 1)


def test_the_types_in_a_checkpoint_of_format_1_still_hold(client, tmp_path):
    write(tmp_path, "jsonl", [[...], [{"a": 1}], [{"b": 2}], [...]])
    stream = client.stream_from_files("s", tmp_path, window=1)
    [(batch, _)] = batches_of(stream, json.loads(FIXTURE.read_text()))
    assert batch.to_pylist() == [{"id": 3, "v": None}]
    assert batch.schema.field("v").type.extension_name == "shuffled.json"


def test_json_columns_reach_pandas_and_a_transform_as_values(client, tmp_path):
    calls = [{"city": "Oslo"}, {"angle": 90}, None]
    dataset = client.dataset_from_files("d", write(tmp_path, "jsonl", [calls]))
    [table] = dataset.loader(3, seed=None, transform=lambda batch: batch)
    assert [each.as_py() for each in table["v"]] == table.to_pandas()["v"].tolist() == calls
    copy = client.dataset("copy", shards=1)
    copy.write(0, table)
    assert values_of([pa.table(copy.take([1, 0]))]) == calls[1::-1]


def test_many_small_files_count_as_progress(tmp_path, monkeypatch):
    write(tmp_path, "jsonl", [[n] for n in range(5)])
    options = dict.fromkeys(["format", "format_options", "columns", "schema", "prepare", "options"])
    options |= dict.fromkeys(["workers", "cache", "fingerprint"])
    monkeypatch.setattr("shuffled.sources.loading.shards.GROUP_BYTES", (999, 999))
    corpus, calls = Corpus(tmp_path, is_stream=False, **options), []
    corpus.types.inferred = corpus.types.infer(lambda: calls.append("types"), of_all_rows=False)
    *_, [(table, _, _)] = corpus.tables(0, lambda: calls.append("rows"))
    assert len(table) == 5
    assert min(calls.count("types"), calls.count("rows")) >= 5
