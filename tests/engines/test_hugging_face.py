"""Hugging Face datasets as batches."""

import numpy as np
import pytest

from shuffled import SchemaError
from shuffled.rows.schemas.batches import can_replay
from tests.rows.support import through

datasets = pytest.importorskip("datasets")

COLUMNS = {"tokens": [[1, 2, 3, 4], [5, 6, 7, 8]], "weight": [0.1, 0.2]}


@pytest.fixture
def dataset():
    return datasets.Dataset.from_dict(COLUMNS)


@pytest.mark.parametrize("format", [None, "numpy", "pandas", "arrow"])
def test_a_dataset_gives_its_rows_in_any_format(dataset, format):
    for data in (dataset, dataset.to_iterable_dataset()):
        assert through(data.with_format(format)).to_pydict() == COLUMNS
        assert through([data.with_format(format)]).to_pydict() == COLUMNS


def test_only_the_selected_rows_and_columns_are_written(dataset):
    chosen = dataset.select([1, 0, 1]).with_format("numpy", ["weight"])
    assert through(chosen).to_pydict() == {"weight": [0.2, 0.1, 0.2]}
    assert through(dataset.select([])).to_pydict() == {"tokens": [], "weight": []}


def test_a_transform_is_applied_and_not_repeated(dataset):
    summed = dataset.with_transform(lambda batch: {"sum": np.sum(batch["tokens"], axis=1)})
    assert through(summed)["sum"].tolist() == [10, 26]
    assert (can_replay(dataset), can_replay(summed)) == (True, False)


def test_a_schema_of_dtypes_makes_arrays_of_a_dataset(dataset):
    result = through(dataset, schema={"tokens": "int16", "weight": "float64"})
    assert {name: array.tolist() for name, array in result.items()} == COLUMNS


def labelled(*names):
    features = datasets.Features({"label": datasets.ClassLabel(names=list(names))})
    return datasets.Dataset.from_dict({"label": [0, 1]}, features)


def test_class_labels_reach_the_reader_if_all_maps_agree_on_them():
    result = datasets.Dataset(through(labelled("cat", "dog"), labelled("cat", "dog", "eel")))
    assert result.features["label"].names == ["cat", "dog", "eel"]
    with pytest.raises(SchemaError, match="column 'label'"):
        through(labelled("cat", "dog"), labelled("dog", "cat"))
