import itertools
import tarfile

import pytest

from tests.file_job.support import members_of, put, tar


def special(name, kind, target=""):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, target
    return member, b""


def test_members_that_share_a_key_stay_together_wherever_they_lay(shuffle):
    keys = [f"v1.0/{'é' * 60}{n}" for n in range(20)]
    members = [(f"{key}.{kind}", key.encode()) for kind in ("jpg", "seg.png") for key in keys]
    put("a.tar", tar([special("v1.0", tarfile.DIRTYPE), ("v1.0/._a.jpg", b"macOS"), *members]))
    found = [each for path in shuffle("in --partitions 3").files for each in members_of(path)]
    assert sorted(found) == sorted(members)
    assert [content for _, content in found[::2]] == [content for _, content in found[1::2]]


def test_a_hard_link_becomes_a_file_and_a_missing_member_is_null(shuffle):
    members = [("c.txt", b""), ("b.cls", b"1"), special("a.cls", tarfile.LNKTYPE, "b.cls")]
    put("a.tar", tar(members))
    [path] = shuffle("in --sort cls --sort __key__").files
    assert members_of(path) == [("a.cls", b"1"), ("b.cls", b"1"), ("c.txt", b"")]


WHOLE = tar([("a.txt", b"x" * 600), ("b.txt", b"y")])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (WHOLE[:2300], "cut short"),
        (WHOLE[:2560], "cut short"),
        (WHOLE * 2, "a second archive"),
        (b"text" * 200, "not a tar file"),
        (tar([special("a.txt", tarfile.SYMTYPE, "b.txt")]), "a.txt is not a regular file"),
    ],
    ids=["in a header", "between members", "joined", "no tar", "link"],
)
def test_an_archive_that_would_lose_rows_is_refused(refusal, data, message):
    put("a.tar", data)
    assert message in refusal()


def test_samples_with_one_key_are_kept_apart_or_refused(shuffle, refusal):
    for name in "abc":
        put(f"{name}.tar", tar([(f"{key}.{name}", b"") for key in range(9)]))
    for seed in (1, 2, 3):
        [path] = shuffle(f"in --seed {seed}", f"out{seed}").files
        names = [name for name, _ in members_of(path)]
        assert sorted(names) == [f"{key}.{name}" for key in range(9) for name in "abc"]
        assert all(a[0] != b[0] for a, b in itertools.pairwise(names))
    assert "several samples have the key '0'" in refusal("in --sort __key__")
