import itertools
import os

import pyarrow as pa
import pytest

import shuffled
from tests.support import fill_dataset

torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),  # more workers than cores
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def decode(row):
    return {**row, "pid": os.getpid()}


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_persistent_workers_see_a_new_order_each_epoch_and_no_row_twice(client, start):
    dataset = fill_dataset(client, sizes=[100, 100])
    sampler = shuffled.torch.BatchSampler(dataset, 10, seed=3)
    workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": start}
    batches = DataLoader(
        shuffled.torch.RowDataset(dataset, decode), batch_sampler=sampler, **workers
    )
    loader = dataset.loader(10, seed=3)
    for epoch in range(2):
        assert ids(got := list(batches)) == ids(loader.epoch(epoch))
        assert len({int(batch["pid"][0]) for batch in got} - {os.getpid()}) == 2
    with pytest.raises(shuffled.ShuffledError, match=r"iterate over sampler.epoch"):
        sampler.state_dict()
    assert ids(itertools.islice(sampler.epoch(7, batches), 3)) == ids(loader.epoch(7))[:3]
    loader.load_state_dict(sampler.state_dict())
    sampler.load_state_dict(sampler.state_dict())
    assert len(resumed := sampler.epoch(7, batches)) == len(loader.epoch(7)) == 17
    assert ids(resumed) == ids(loader.epoch(7))
    assert sampler.state_dict() == loader.state_dict()
    assert sampler.current_epoch == 8


def test_the_samplers_epoch_goes_on_after_an_error_and_plain_passes_follow_it(client):
    dataset, faults = fill_dataset(client, sizes=[40]), [OSError()]

    def flaky(row):
        if row["id"] == 7 and faults:
            raise faults.pop()
        return row

    sampler, loader = shuffled.torch.BatchSampler(dataset, 4, seed=1), dataset.loader(4, seed=1)
    batches = DataLoader(shuffled.torch.RowDataset(dataset, flaky), batch_sampler=sampler)
    epoch, seen = sampler.epoch(3, batches), []
    with pytest.raises(OSError):  # noqa: PT011
        seen.extend(epoch)
    assert ids([*seen, *epoch]) == ids(loader.epoch(3))
    next(abandoned := sampler.epoch(4, batches))
    assert ids(batches) == ids(loader.epoch(5))
    assert len(abandoned) == 9


def test_a_stock_sampler_and_plain_indexing_work_on_arrow_rows(client):
    dataset = client.dataset("d", shards=1)
    dataset.write(0, table := pa.table({"id": [0, 1, 2], "jpeg": [b"a", b"", b"ccc"]}))
    rows = shuffled.torch.RowDataset(dataset)
    assert list(rows) == table.to_pylist()
    assert rows[-1] == {"id": 2, "jpeg": b"ccc"}
    [batch] = DataLoader(rows, batch_size=3, shuffle=True)
    assert sorted(batch["jpeg"]) == [b"", b"a", b"ccc"]


def test_the_samplers_padding_is_marked_and_an_empty_batch_is_refused(client):
    rows = shuffled.torch.RowDataset(fill_dataset(client, sizes=[5]))

    def batches(tail):
        sampler = shuffled.torch.BatchSampler(rows, 2, seed=None, rank=1, world_size=2, tail=tail)
        return list(DataLoader(rows, batch_sampler=sampler, num_workers=tail == "pad"))

    assert [batch["_pad"].tolist() for batch in batches("pad")] == [[False, False], [True, True]]
    with pytest.raises(ValueError, match="pass tail='pad'"):
        batches("keep")


def test_a_loader_refuses_to_run_in_a_worker(client):
    loader = fill_dataset(client).loader(10, seed=0)

    class Wrapped(torch.utils.data.IterableDataset):
        def __iter__(self):
            with pytest.raises(shuffled.ShuffledError) as caught:
                loader.epoch(0)
            yield str(caught.value)

    [[message]] = DataLoader(Wrapped(), num_workers=1, multiprocessing_context="fork")
    assert "inside a DataLoader worker" in message
