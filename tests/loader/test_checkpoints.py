"""Which rows a checkpoint belongs to, and the checkpoints that each release has written."""

import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import xxhash

import shuffled
from shuffled.rows.schemas.schema import pack
from tests.loader.corpora import flat, ids, numbered, take, write_jsonl, write_parquet

pytestmark = pytest.mark.usefixtures("small_shards")

FIXTURES = Path(__file__).parents[1] / "fixtures"
SIZES = [40, 0, 25, 61, 33, 7, 50, 48, 19, 30, 44, 43]


def state_after(loader, steps):
    take(loader, steps)
    return json.loads(json.dumps(loader.state_dict()))


def resumed(source, state, size=4, seed=7, **options):
    (loader := source.loader(size, seed=seed, **options)).load_state_dict(state)
    return loader


def written(client, name, *parts, **options):
    dataset = client.dataset(name, shards=len(parts), **options)
    for shard, part in enumerate(parts):
        dataset.write(shard, numbered(*part))
    return dataset


def test_a_dataset_is_known_by_its_rows_and_needs_no_fingerprint(client, caplog):
    state = state_after(loader := written(client, "a", (0, 20)).loader(4, seed=7), 2)
    rest = ids(loader)
    assert ids(resumed(written(client, "b", (0, 20), fingerprint="v1"), state)) == rest
    with pytest.raises(ValueError, match="other rows than dataset 'c'"):
        resumed(written(client, "c", (1, 21)), state)
    with pytest.raises(ValueError, match="'digest' to None"):
        resumed(in_two := written(client, "d", (0, 5), (5, 20)), state)
    assert ids(resumed(in_two, state | {"digest": None})) == rest
    assert not caplog.text


@pytest.mark.parametrize("kind", ["dataset", "stream"])
def test_files_may_be_copied_and_renamed_but_prepare_may_not_change(client, tmp_path, kind):
    def open_files(name, **options):
        folder = write_parquet(tmp_path / name, SIZES)
        for file in list(folder.iterdir()):
            file.rename(folder / f"{name}-{file.name}")
        window = {"window": 3500} if kind == "stream" else {}
        return getattr(client, f"{kind}_from_files")(name, folder, **window, **options)

    state = state_after(loader := open_files("first", fingerprint="v1").loader(4, seed=7), 5)
    assert ids(resumed(open_files("copy"), state)) == ids(loader)
    with pytest.raises(ValueError, match="fingerprint='v1', not 'v2'"):
        resumed(open_files("named", fingerprint="v2"), state)
    with pytest.raises(ValueError, match="other rows"):
        take(resumed(open_files("edited", prepare=lambda table: table[::-1]), state), 1)


def test_a_stream_that_is_read_in_another_way_is_refused_at_once(client, tmp_path):
    folder = write_parquet(tmp_path, SIZES)
    state = state_after(client.stream_from_files("s", folder, window=3500).loader(4, seed=7), 20)
    files = sorted(folder.iterdir())
    others = [
        ("window=3500", {"window": 4000}),
        ("columns", {"columns": ["id"]}),
        ("other files", {"paths": files[::-1]}),
        ("other files", {"paths": files[:-1]}),
    ]
    for number, (message, change) in enumerate(others):
        options = {"paths": folder, "window": 3500} | change
        with pytest.raises(ValueError, match=message):
            resumed(client.stream_from_files(str(number), **options), state)
    with pytest.raises(ValueError, match="of a stream"):
        resumed(client.dataset_from_files("d", folder), state)


def write_lines(folder, first):
    for number in range(4):
        write_jsonl(folder / f"{number}.jsonl", [{"id": first + 4 * number + n} for n in range(4)])
    return folder


@pytest.mark.parametrize("steps", [1, 2], ids=["within a window", "between two"])
def test_a_window_with_other_rows_of_the_same_size_is_refused_when_due(client, tmp_path, steps):
    first, other = (
        client.stream_from_files(str(n), write_lines(tmp_path / str(n), n), window=1)
        for n in (100, 200)
    )
    loader = resumed(other, state := state_after(first.loader(2, seed=7), steps))
    assert state["position"] == 2 * steps % 4
    for _ in range(2):
        with pytest.raises(ValueError, match="stream '200' has other rows") as caught:
            take(loader, 1)
        assert isinstance(caught.value, shuffled.ConflictError)
    loader.set_epoch(1)
    assert sorted(flat(loader)) == list(range(200, 216))
    assert len(flat(resumed(other, state_after(first.loader(2, seed=7), 8)))) == 16


def test_a_file_that_the_epoch_has_not_reached_may_be_mended(client, tmp_path):
    (write_lines(tmp_path, 100) / "3.jsonl").write_text('{"id": 112}\nnot json\n')
    loader, before = client.stream_from_files("s", tmp_path, window=1).loader(1, seed=None), []
    with pytest.raises(ValueError, match=r"3\.jsonl"):
        before.extend(loader)
    mended = client.stream_from_files("mended", write_lines(tmp_path, 100), window=1)
    rest = flat(resumed(mended, loader.state_dict(), seed=None))
    assert flat(before) + rest == list(range(100, 116))


def test_after_another_schema_a_checkpoint_can_be_saved_again_at_once(client, tmp_path):
    stream = client.stream_from_files("s", write_lines(tmp_path, 100), window=1)
    state = state_after(loader := stream.loader(1, seed=7), 5)
    wider = client.stream_from_files("w", tmp_path, window=1, schema=pa.schema({"id": pa.string()}))
    assert flat(resumed(wider, resumed(wider, state).state_dict())) == list(map(str, flat(loader)))


def test_another_schema_does_not_hide_another_prepare(client, tmp_path):
    def stream(name, step, **options):
        folder, prepare = write_lines(tmp_path, 100), lambda table: table[::step]
        return client.stream_from_files(name, folder, window=1, prepare=prepare, **options)

    state = state_after(loader := stream("first", 1).loader(1, seed=7), 5)
    rest, schema = list(map(str, flat(loader))), pa.schema({"id": pa.string()})
    assert flat(resumed(stream("wider", 1, schema=schema), state)) == rest
    edited = stream("edited", -1, schema=schema)
    for saved in state, resumed(edited, state).state_dict():
        with pytest.raises(ValueError, match="'digest' to None"):
            take(resumed(edited, saved), 1)
    assert len(flat(resumed(edited, state | {"digest": None}))) == len(rest)


def golden_sources(client, folder, **window):
    for number in range(9):
        records = [{"id": 100 * number + n} for n in range(5 + number)]
        write_jsonl(folder / f"{number}.jsonl", records)
    stream = client.stream_from_files("stream", folder, **window)
    dataset = client.dataset_from_files("dataset", folder / "[0-2].jsonl", fingerprint="v1")
    return {"stream": stream, "dataset": dataset, "mixture": shuffled.mix({stream: 7, dataset: 3})}


def test_checkpoints_of_format_2_go_on_with_the_same_rows(client, tmp_path):
    saved = json.loads((FIXTURES / "checkpoints-2.json").read_text())
    for name, source in golden_sources(client, tmp_path, window=300).items():
        loader = source.loader(4, seed=7)
        assert flat(take(loader, 3)) == saved[name]["first rows"]
        assert loader.state_dict().keys() == saved[name]["state"].keys()
        loader = resumed(source, saved[name]["state"], 3, rank=1, world_size=2)
        assert flat(take(loader, 20) + take(loader, 20)) == saved[name]["next rows"]


@pytest.mark.parametrize("window", [{"window": 300}, {}])
@pytest.mark.parametrize(("name", "count"), [("stream", 69), ("dataset", 6), ("mixture", 102)])
def test_one_of_format_1_keeps_its_windows_until_its_epoch_ends(
    client, tmp_path, window, name, count
):
    """So many rows follow before the stream, or else the dataset, begins another epoch."""
    saved = json.loads((FIXTURES / "streams-1.json").read_text())[name]
    sources = golden_sources(client, tmp_path, **window)
    state, rows = saved["state"], []
    while len(rows) < count:
        rows += flat(take(loader := resumed(sources[name], state, 3), 1))
        state = json.loads(json.dumps(loader.state_dict()))
    assert rows == saved["next rows"][:count]
    assert "legacy_window" not in str(state_after(loader, 2))
    if name == "stream":
        assert flat(resumed(sources[name], state)) == flat(sources[name].loader(4, seed=7).epoch(1))


def former_state(files, *, window=None, **fields):
    """Return what release 0.2.0 saved for text files with these names and sizes."""
    digest = xxhash.xxh3_128_hexdigest(pack([[name, size_bytes, ()] for name, size_bytes in files]))
    origin = {"cutting": 1, "files": digest, "format": "text", "columns": None, "window": window}
    state = {"format": 1, "seed": None, "rows": None, "fingerprint": None, "epoch": 0}
    state |= {"kind": "stream", "window": 0} if window else {}
    return state | {"origin": origin} | fields


@pytest.mark.parametrize("kind", ["dataset", "stream"])
def test_one_of_format_1_names_the_tail_that_pack_had(client, tmp_path, kind):
    (path := tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"abcde\nfghijk\n"))
    fields = {"rows": 3} if kind == "dataset" else {"window": 1 << 30, "window_rows": 3}
    state = former_state([(path.name, path.stat().st_size)], position=1, **fields)

    def rest(name, **options):
        def prepare(table):
            return shuffled.pack([list(t.encode()) for t in table[0].to_pylist()], 3, **options)

        source = getattr(client, f"{kind}_from_files")(name, path, prepare=prepare)
        batches = resumed(source, state, 1, seed=None)
        return [bytes(np.asarray(batch["input_ids"])[0].tolist()) for batch in batches]

    with pytest.raises(ValueError, match='tail="drop"'):
        rest("padded")
    assert rest("dropped", tail="drop") == [b"def", b"ghi"]


@pytest.mark.parametrize(
    "place",
    [{"window": 1}, {"position": 1, "window_rows": 2}, {"epoch": 1, "window": 1}],
    ids=["between two windows", "in a window without padding", "in a later epoch"],
)
def test_one_of_format_1_names_that_tail_wherever_a_stream_stood(client, tmp_path, place):
    for name, text in ("a", "abcdef"), ("b", "ghijklm"):
        (tmp_path / f"{name}.txt").write_text(text)
    state = former_state([("a.txt", 6), ("b.txt", 7)], window=1, position=0, window_rows=0) | place

    def loader(**options):
        def prepare(table):
            return shuffled.pack([list(t.encode()) for t in table[0].to_pylist()], 3, **options)

        return resumed(client.stream_from_files("s", tmp_path, prepare=prepare), state, 1, None)

    def rest(**options):
        return [bytes(np.asarray(b["input_ids"])[0].tolist()) for b in loader(**options)]

    with pytest.raises(ValueError, match='tail="drop"'):
        loader()
    assert rest(tail="drop") == [b"def"] * state["position"] + [b"ghi", b"jkl"]
    assert rest(tail="pad")[-1] == b"m\0\0"


def test_one_of_format_1_goes_on_once_the_files_that_it_read_are_named(client, tmp_path):
    for name in ("_new_/a.txt", "test/b.txt", "train/c.txt"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(f"{name[-5]}\n")
    state = former_state([("test/b.txt", 2), ("train/c.txt", 2)], rows=2, position=1)
    with pytest.raises(ValueError, match="name the files that it read"):
        resumed(client.dataset_from_files("all", sorted(tmp_path.iterdir())), state, seed=None)
    named = client.dataset_from_files("named", [tmp_path / "test/b.txt", tmp_path / "train"])
    assert [batch[0].to_pylist() for batch in resumed(named, state, seed=None)] == [["c"]]
