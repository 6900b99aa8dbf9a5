from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shuffled.sources.formats import lines
from shuffled.sources.formats.format import Context
from shuffled.sources.storage import File


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("lines") / "a.txt"


@given(
    st.lists(st.text("ab ", max_size=9).map(str.encode), max_size=12),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.booleans(),
    st.integers(1, 12),
    st.integers(1, 12),
)
def test_each_line_is_read_once_wherever_splits_and_batches_end(
    path, written, end, ends_last, split_bytes, batch_bytes
):
    path.write_bytes(end.join(written) + end * ends_last)
    text = lines.Lines(Context())
    file = File(str(path), path.stat().st_size)
    with mock.patch.object(lines, "BATCH_BYTES", batch_bytes):
        batches = [batch for split in text.splits(file, split_bytes) for batch in text.read(split)]
    expected = [line + b"\n" for line in written if line.strip()]
    assert b"".join(batch.data.tobytes() for batch in batches) == b"".join(expected)
    assert [n for batch in batches for n in batch.lengths] == list(map(len, expected))
