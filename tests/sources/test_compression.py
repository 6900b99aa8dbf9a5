"""A file of several compressed streams is read whole, or refused."""

import numpy as np
import pytest

from shuffled.sources import compression
from shuffled.sources.storage import File

FIRST, SECOND = (np.random.default_rng(seed).bytes(50_000).hex().encode() for seed in (1, 2))


@pytest.fixture(params=[each.suffixes[0] for each in compression.COMPRESSIONS])
def pack(request, tmp_path):
    def pack(content):
        with compression.writer(path := tmp_path / f"stream{request.param}") as stream:
            stream.write(content)
        return path.read_bytes()

    return pack


@pytest.fixture
def unpack(tmp_path):
    def unpack(data):
        (path := tmp_path / "file").write_bytes(data)
        with compression.reader(File(str(path), len(data))) as (stream, _):
            return stream.read(10) + stream.read()

    return unpack


@pytest.mark.parametrize("zeros", [0, 4, 200_000])
def test_padding_and_empty_streams_end_nothing(pack, unpack, zeros):
    streams = [pack(FIRST), pack(b""), pack(SECOND), b""]
    assert unpack(bytes(zeros).join(streams)) == FIRST + SECOND


@pytest.mark.parametrize("at", [0, 1, 2, 100, -5])
def test_a_damaged_later_stream_is_refused(pack, unpack, at):
    second = bytearray(pack(SECOND))
    second[at] ^= 0x10
    with pytest.raises(ValueError, match="file is cut short, damaged or not"):
        unpack(pack(FIRST) + second)


@pytest.mark.parametrize("kept", [1, 3, 100, -1])
def test_a_later_stream_that_is_cut_short_is_refused(pack, unpack, kept):
    with pytest.raises(ValueError, match="file is cut short"):
        unpack(pack(FIRST) + pack(SECOND)[:kept])
