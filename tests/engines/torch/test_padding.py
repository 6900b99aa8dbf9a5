"""`DataLoader(pad=...)` against padding in plain Python."""

import random

import numpy as np
import pyarrow as pa
import pytest

import shuffled

torch = pytest.importorskip("torch")

PAD = {"input_ids": 0, "labels": -100}


def dataset_of(client, columns, name="rows"):
    (dataset := client.dataset(name, shards=1)).write(0, columns)
    return dataset


def batches_of(dataset, size=2, **options):
    loader = shuffled.torch.DataLoader(dataset, size, **{"seed": None, "pad": PAD} | options)
    return [
        {name: each.tolist() if torch.is_tensor(each) else each for name, each in batch.items()}
        for batch in loader
    ]


def filled(lists, filler):
    return [each + [filler] * (max(map(len, lists)) - len(each)) for each in lists]


@pytest.mark.parametrize("options", [{}, {"transform": dict}], ids=["stored", "transformed"])
@pytest.mark.parametrize("size", [1, 3, 64])
@pytest.mark.parametrize("kind", [pa.list_(pa.int32()), pa.large_list(pa.uint16())], ids=str)
def test_each_list_is_filled_up_to_the_longest_of_its_batch(client, kind, size, options):
    rng = random.Random(size)
    ids, labels = ([rng.sample(range(1, 99), rng.randrange(9)) for _ in range(200)] for _ in "ab")
    columns = {"labels": pa.array(labels), "input_ids": pa.array(ids, kind), "other": ids}
    dataset = dataset_of(client, pa.table(columns | {"n": range(200)}))
    place = {"seed": 3, "rank": 1, "world_size": 2}
    assert batches_of(dataset, size, **place, **options) == [
        rows
        | {name: filled(rows[name], filler) for name, filler in PAD.items()}
        | {"attention_mask": filled([[1] * len(each) for each in rows["input_ids"]], 0)}
        for rows in (table.to_pydict() for table in dataset.loader(size, **place))
    ]


def test_integers_become_int64_and_other_numbers_keep_their_type(client):
    kinds = {"input_ids": pa.int32(), "weight": pa.float32(), "flag": pa.bool_()}
    columns = {name: pa.array([[1], [1, 0]]).cast(pa.list_(kind)) for name, kind in kinds.items()}
    pad = {"weight": 0.5, "flag": True, "input_ids": -1}
    [batch] = shuffled.torch.DataLoader(
        dataset_of(client, pa.table(columns)), 2, seed=None, pad=pad
    )
    assert {name: (each.dtype, each[0].tolist()) for name, each in batch.items()} == {
        "input_ids": (torch.int64, [1, -1]),
        "weight": (torch.float32, [1, 0.5]),
        "flag": (torch.bool, [True, True]),
        "attention_mask": (torch.int64, [1, 0]),
    }


def test_a_stored_mask_is_padded_in_place_of_a_new_one(client):
    dataset = dataset_of(client, pa.table({"ids": [[1, 2], [3]], "attention_mask": [[0, 1], [1]]}))
    expected = [{"ids": [[1, 2], [3, 9]], "attention_mask": [[0, 1], [1, 0]]}]
    for options in ({"pad": {"ids": 9}}, {"pad": {"ids": 9, "attention_mask": 0}}):
        assert batches_of(dataset, **options) == expected
        assert batches_of(dataset, **options, transform=dict) == expected


@pytest.mark.parametrize("positions", [False, True])
def test_packed_rows_stay_as_they_are(client, positions):
    packed = shuffled.pack([[1, 2, 3], [4, 5]], 3, positions=positions)
    expected = [{name: rows.tolist() for name, rows in packed.items()}]
    assert batches_of(dataset_of(client, packed)) == expected


def test_rows_with_positions_get_a_mask_if_they_need_padding(client):
    dataset = dataset_of(client, pa.table({"ids": [[1, 2], [3]], "position_ids": [[0, 1], [0]]}))
    [batch] = batches_of(dataset, pad={"ids": 0, "position_ids": 0})
    assert batch["attention_mask"] == [[1, 1], [1, 0]]


def tokenize(row):
    return {"input_ids": torch.arange(len(row["text"])), "labels": np.ones(1, int), "n": 1}


def test_what_a_transform_returns_is_padded_in_the_workers(client):
    dataset = dataset_of(client, pa.table({"text": ["ab", "a"]}))
    [batch] = batches_of(dataset, transform=tokenize, num_workers=1, device="cpu")
    assert batch == {
        "input_ids": [[0, 1], [0, 0]],
        "labels": [[1], [1]],
        "attention_mask": [[1, 1], [1, 0]],
        "n": [1, 1],
    }


def test_empty_lists_and_an_empty_batch_have_no_width(client):
    dataset = dataset_of(client, pa.table({"input_ids": [[]], "labels": [[1]]}))
    assert batches_of(dataset) == [{"input_ids": [[]], "labels": [[1]], "attention_mask": [[]]}]
    [batch] = batches_of(dataset, rank=1, world_size=2, tail="keep")
    assert batch == {"input_ids": [], "labels": [], "attention_mask": []}


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        ([[1], None], {}, "'labels' has a null in row 1 of dataset 'rows'"),
        ([[1, 2], [3, None]], {}, "'labels' has a null in row 1 of"),
        ([1, 2], {}, "'labels' holds int64"),
        ([["a"], []], {}, "'labels' holds list<item: string>"),
        ([[[1]], []], {}, "'labels' holds list<item: list"),
        ([[1], None], {"transform": dict}, "'labels' holds None"),
        ([[1], [2]], {"transform": list}, "transform must return a dict, not list"),
        ([[1], [2]], {"columns": ["input_ids"]}, r"'labels', but .* only \['input_ids'\]"),
        ([[1], [2]], {"collate_fn": list}, "pass only one of them"),
        ([[1], [2]], {"pad": {"labels": 0.5}}, "0.5 cannot pad it"),
        ([[1], [2]], {"pad": {"labels": None}}, "must give 'labels' a number"),
        ([[1], [2]], {"pad": PAD | {"attention_mask": 1}}, "attends to the padding"),
        ([[1], [2]], {"pad": {}}, "must name a column"),
        ([[1], [2]], {"pad": True}, "must be a dict"),
    ],
)
def test_an_error_names_its_cause(client, column, options, message):
    dataset = dataset_of(client, pa.table({"input_ids": [[1], [2]], "labels": column}))
    with pytest.raises((TypeError, ValueError), match=message):
        batches_of(dataset, **options)
