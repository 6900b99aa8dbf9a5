"""`shuffled.torch.DataLoader` on its own: its batches, its loops and its transforms."""

import json
import random
import threading

import numpy as np
import pyarrow as pa
import pytest

import shuffled
from tests.loader.corpora import a_shard_for_each_file, flat, take, write_parquet

torch = pytest.importorskip("torch")

ROWS = 100


@pytest.fixture(params=["dataset", "stream", "mixture"])
def source(request, client, tmp_path):
    with a_shard_for_each_file():
        folder = write_parquet(tmp_path, [10] * 10)
        dataset = client.dataset_from_files("d", folder)
        stream = client.stream_from_files("s", folder, window=2500)
    mixture = shuffled.mix({dataset: 1, stream: 2})
    return {"dataset": dataset, "stream": stream, "mixture": mixture}[request.param]


@pytest.fixture
def dataset(client, tmp_path):
    return client.dataset_from_files("d", write_parquet(tmp_path, [ROWS]))


def loader_of(source, batch_size=8, **options):
    return shuffled.torch.DataLoader(source, batch_size, **{"seed": 7} | options)


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


def augment(row):
    return {"id": row["id"], "noise": [random.random(), np.random.rand(), torch.rand(()).item()]}


def fail_on_13(row):
    return {"id": row["id"] + 0 // (row["id"] - 13)}


def test_numbers_and_lists_of_a_fixed_size_are_tensors_and_the_rest_lists(client):
    values = {"n": [1, 2], "text": ["a", None], "ragged": [[1], [2]], "gaps": [1.5, None]}
    images = np.arange(8, dtype=np.uint8).reshape(2, 2, 2)
    table = pa.table(values | {"flag": [True, False]})
    table = table.append_column("pair", pa.array([[1, 2], [3, 4]], pa.list_(pa.int32(), 2)))
    table = table.append_column("image", pa.FixedShapeTensorArray.from_numpy_ndarray(images))
    (dataset := client.dataset("table", shards=1)).write(0, table)
    for transform in (None, dict):
        [batch] = loader_of(dataset, 2, seed=None, transform=transform)
        tensors = {name: each.tolist() for name, each in batch.items() if torch.is_tensor(each)}
        assert tensors == {
            "n": [1, 2],
            "flag": [True, False],
            "pair": [[1, 2], [3, 4]],
            "image": images.tolist(),
        }
        assert [batch[name] for name in list(values)[1:]] == list(values.values())[1:]
    arrays = {
        "x": np.ones((4, 3), ">f4"),
        "name": np.array(list("abcd")),
        "t": torch.arange(4).bfloat16(),
    }
    (dataset := client.dataset("arrays", shards=1)).write(0, arrays)
    _, batch = loader_of(dataset, 3, seed=None, tail="pad", device="cpu", pin_memory=True)
    assert (batch["x"].shape, batch["name"], batch["t"].dtype) == (
        (3, 3),
        list("dab"),
        torch.bfloat16,
    )
    assert batch["_pad"].tolist() == [False, True, True]


def test_loops_of_some_steps_run_on_through_the_epochs_and_resume_within_one(source):
    tail = {} if isinstance(source, shuffled.Mixture) else {"tail": "drop"}
    plain = source.loader(8, seed=7, **tail)
    order = flat([batch for _ in range(3) for batch in take(plain, 12)])
    loader = loader_of(source, steps=10, **tail)
    first = list(loader)
    loader.set_epoch(5)
    second = take(loader, 3)
    state = json.loads(json.dumps(loader.state_dict()))
    rest = list(loader)
    assert (len(loader), len(first), len(rest)) == (10, 10, 7)
    assert ids(first + second + rest + list(loader)) == order[:240]
    ranks = [loader_of(source, 4, steps=10, rank=n, world_size=2, **tail) for n in range(2)]
    for rank in ranks:
        rank.load_state_dict(state)
    steps = [sorted(ids(step)) for step in zip(*ranks, strict=True)]
    assert steps == [sorted(ids([batch])) for batch in rest]
    with pytest.raises(ValueError, match="at step 3, which is beyond steps=2"):
        loader_of(source, steps=2).load_state_dict(state)


def test_a_checkpoint_from_the_last_step_leaves_its_loop_nothing(source):
    loader = loader_of(source, steps=5)
    *_, in_last = (loader.state_dict() for _ in loader)
    after_loop, following = loader.state_dict(), ids(loader)
    resumed, longer = loader_of(source, steps=5), loader_of(source, steps=7)
    resumed.load_state_dict(in_last)
    assert resumed.state_dict() == in_last
    assert (ids(resumed), ids(resumed)) == ([], following)
    resumed.load_state_dict(after_loop)
    assert ids(resumed) == following
    longer.load_state_dict(in_last)
    assert ids(longer) == following[:16]


def test_a_loop_that_is_left_in_its_last_step_is_followed_by_a_whole_one(dataset):
    loader = loader_of(dataset, steps=3)
    assert (len(take(loader, 3)), len(list(loader))) == (3, 3)


@pytest.mark.parametrize(("size", "repeats"), [(1, 2), (11, 0)])
def test_every_row_comes_by_default_and_a_repeat_says_so(dataset, size, repeats):
    rows = shuffled.torch.RowDataset(dataset)
    seen, steps = [], set()
    for rank in range(3):
        loader = loader_of(dataset, size, rank=rank, world_size=3)
        own = [(batch["id"].tolist(), loader.repeated) for batch in loader]
        sampler = shuffled.torch.BatchSampler(rows, size, seed=7, rank=rank, world_size=3)
        batches = sampler.epoch(0, torch.utils.data.DataLoader(rows, batch_sampler=sampler))
        assert [(batch["id"].tolist(), sampler.repeated) for batch in batches] == own
        seen += own
        steps |= {len(own), len(loader), len(sampler)}
    assert sorted(n for batch, repeated in seen if not repeated for n in batch) == [*range(ROWS)]
    assert (len(steps), sum(repeated for _, repeated in seen)) == (1, repeats)


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": "1", "WORLD_SIZE": "2"},
        {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"},
        {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"},
    ],
    ids=["torchrun", "Slurm", "MPI"],
)
def test_no_rank_gets_the_rows_of_another(dataset, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert ids(loader_of(dataset)) == flat(dataset.loader(8, seed=7, rank=1, world_size=2))
    assert len(ids(loader_of(dataset, world_size=1))) == ROWS
    for partial in ({"rank": 0}, {"world_size": 4}):
        with pytest.raises(ValueError, match="rank 1 of 2: pass both rank and world_size"):
            len(loader_of(dataset, **partial))
    for partial in ({}, {"rank": 1}, {"world_size": 2}):
        with pytest.raises(ValueError, match="needs both rank and world_size"):
            shuffled.torch.BatchSampler(dataset, 8, seed=7, **partial)


def test_without_steps_a_loop_ends_with_its_epoch(dataset):
    loader, plain = loader_of(dataset), dataset.loader(8, seed=7)
    unstarted = iter(loader)
    loader.set_epoch(2)
    assert ids(take(unstarted, 5) + list(loader)) == flat(plain.epoch(2))
    assert (len(loader), loader.state_dict()) == (13, plain.state_dict())
    assert ids(loader) == flat(plain)


def test_a_loop_that_others_have_overtaken_leaves_the_position_alone(dataset):
    loader = loader_of(dataset)
    next(overtaken := iter(loader))
    list(loader)
    take(loader, 2)
    state = loader.state_dict()
    assert (list(overtaken), loader.state_dict()) == ([], state)


def test_without_resume_every_loop_begins_at_the_first_row(source):
    loader = loader_of(source, resume=False, steps=4)
    take(loader, 2)
    loader.set_epoch(1)
    assert ids(loader) == ids(loader) == flat(take(source.loader(8, seed=7), 4))


def test_random_augmentations_are_the_same_after_a_resume_and_in_workers(source):
    random.seed(1)
    loader = loader_of(source, 10, transform=augment, steps=20)
    head, state = take(loader, 9), loader.state_dict()
    noise = torch.cat([batch["noise"] for batch in loader])
    assert random.random() == random.Random(1).random()
    assert len(torch.cat([noise, head[0]["noise"]]).unique()) == (11 + 1) * 10 * 3
    resumed = loader_of(source, 10, transform=augment, steps=20, num_workers=2)
    resumed.load_state_dict(state)
    again = take(resumed, 3) + list(resumed)
    assert torch.cat([batch["noise"] for batch in again]).equal(noise)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_row_that_fails_is_named_or_else_replaced_and_counted(dataset, workers, caplog):
    options = {"seed": None, "transform": fail_on_13, "num_workers": workers}
    loader = loader_of(dataset, **options)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError, match=r"row 13 of dataset 'd'.*000\.parquet"):
            list(loader)
        assert loader.state_dict()["position"] == 8
    loader = loader_of(dataset, on_error="skip", **options)
    assert ids(loader) == [8 if number == 13 else number for number in range(ROWS)]
    assert loader.skipped == 1
    assert "skipping row 13" in caplog.text
    with pytest.raises(ZeroDivisionError):
        list(loader_of(dataset, 1, on_error="skip", **options))


def with_a_lock(row):
    return row | {"lock": threading.Lock() if row["id"] == 13 else None}


def test_a_batch_that_cannot_leave_its_worker_is_an_error(dataset):
    loader = loader_of(dataset, seed=None, transform=with_a_lock, num_workers=1)
    with pytest.raises(TypeError, match="cannot leave its worker.*lock.*num_workers=0"):
        list(loader)
    assert loader.state_dict()["position"] == 8


def of_all_kinds(rows):
    numbers = torch.arange(6.0).reshape(2, 3) + rows[0]["id"]
    small = [numbers.T, numbers.bfloat16(), numbers.clone().requires_grad_()]
    return [*small, numbers[0, 0], numbers[:0], numbers.repeat(300, 300)]


def test_tensors_of_any_size_and_kind_come_from_a_worker_unchanged(dataset):
    here, there = (loader_of(dataset, 50, collate_fn=of_all_kinds, num_workers=n) for n in (0, 1))
    for expected, found in zip(*take(here, 1), *take(there, 1), strict=True):
        torch.testing.assert_close(found, expected)
        assert found.requires_grad == expected.requires_grad


def test_collate_fn_is_given_the_rows_with_the_columns_asked_for(dataset):
    loader = loader_of(dataset, 2, seed=None, collate_fn=tuple, columns=["text"])
    assert take(loader, 1) == [({"text": "row 0"}, {"text": "row 1"})]


def test_an_epoch_of_a_sampler_from_before_a_load_does_not_restore_its_lost_count(dataset):
    sampler = shuffled.torch.BatchSampler(dataset, 8, seed=7)
    loader = torch.utils.data.DataLoader(shuffled.torch.RowDataset(dataset), batch_sampler=sampler)
    stale = sampler.epoch(0, loader)
    sampler.load_state_dict(sampler.state_dict())
    take(loader, 1)
    with pytest.raises(RuntimeError, match="call epoch again"):
        next(stale)
    with pytest.raises(shuffled.ShuffledError, match="cannot know how many batches"):
        sampler.state_dict()


def test_the_ranks_are_read_at_the_first_use_and_may_not_change(dataset, monkeypatch):
    loader = loader_of(dataset, seed=None)
    loader.load_state_dict(loader.state_dict())
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (len(loader), ids(take(loader, 1))) == (7, list(range(8, 16)))
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(shuffled.ShuffledError, match="rank 1 of 2.*now rank 1 of 3"):
        take(loader, 1)
