import errno

from shuffled.base.watched import Watched


def test_a_failed_read_is_logged_once_and_tried_again(tmp_path, caplog):
    failures = []

    def read():
        if failures:
            raise failures.pop()
        return path.read_text()

    (path := tmp_path / "token").write_text("old")
    watched = Watched(read, path)
    path.write_text("newer")
    failures += [OSError(errno.EMFILE, "Too many open files")] * 2
    assert [watched.get() for _ in range(3)] == ["old", "old", "newer"]
    assert caplog.text.count("Too many open files") == 1
