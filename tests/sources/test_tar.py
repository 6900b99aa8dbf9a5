"""The reader of usual tar headers must agree with `tarfile`, or leave the archive to it."""

import io
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shuffled.sources.formats import tar

FORMATS = tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT
NAMES = "a.jpg", "é/b.cls", "x" * 96 + ".txt", "d" * 90 + "/" + "e" * 90 + ".png", "folder"


def archive_of(format, members):
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w", format=format) as archive:
        for name, size, mtime in members:
            info = tarfile.TarInfo(name)
            info.mtime, info.size = mtime, size
            if name == "folder":
                info.type, info.size = tarfile.DIRTYPE, 0
            archive.addfile(info, io.BytesIO(bytes(range(256)) * 4))
    return sink.getvalue()


def listed_by_tarfile(data):
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:", encoding="utf-8") as archive:
        files = [each for each in archive if not each.isdir()]
        return [(f.name, f.offset, f.offset_data, f.size, None) for f in files], archive.offset


members = st.tuples(*map(st.sampled_from, (NAMES, [0, 1, 512, 700], [0, 1.5])))


@given(st.sampled_from(FORMATS), st.lists(members, max_size=5))
def test_members_are_those_of_tarfile_also_after_a_copy(format, some):
    archive = tar.Archive(io.BytesIO(data := archive_of(format, some)))
    assert (archive.members, archive.end) == listed_by_tarfile(data)
    copy = b"".join(part for each in archive.members for part in archive.copy(each, 700))
    assert tar.members_in(memoryview(copy)) == listed_by_tarfile(copy + tar.END)[0]


@pytest.mark.parametrize("format", FORMATS)
def test_usual_headers_need_no_tarfile(format, monkeypatch):
    data = archive_of(format, [("folder", 0, 1.5), ("a.jpg", 700, 1.5), ("a.cls", 1, 0)])
    monkeypatch.delattr(tarfile, "TarFile")
    assert [each.name for each in tar.Archive(io.BytesIO(data)).members] == ["a.jpg", "a.cls"]


@pytest.mark.parametrize("place", [0, 130, 150, 156])
def test_a_damaged_header_ends_the_members(place):
    data = bytearray(archive_of(tarfile.GNU_FORMAT, [("a.x", 1, 0), ("b.x", 1, 0)]))
    data[1024 + place] ^= 1
    archive = tar.Archive(io.BytesIO(data))
    assert ([each.name for each in archive.members], archive.end) == (["a.x"], 1024)


@pytest.mark.parametrize(("place", "field"), [(100, b"1 2\0"), (136, b"1 2\0"), (329, b"garbage")])
def test_a_header_that_tarfile_refuses_is_not_taken_for_its_sound_checksum(place, field):
    data = bytearray(archive_of(tarfile.GNU_FORMAT, [("a.x", 1, 0), ("b.x", 1, 0)]))
    data[1024 + place : 1024 + place + len(field)] = field
    data[1024 + 148 : 1024 + 156] = b" " * 8
    data[1024 + 148 : 1024 + 155] = b"%06o\0" % sum(data[1024:1536])
    assert [each.name for each in tar.Archive(io.BytesIO(data)).members] == ["a.x"]
    with pytest.raises(ValueError, match="damaged header"):
        tar.members_in(memoryview(data[:2048]))
