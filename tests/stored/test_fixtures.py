"""This code opens the folders that released daemons left. `writer.py` made them."""

import shutil
from pathlib import Path

import pytest

import shuffled
from tests.stored import checks, writer
from tests.support import free_port

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def start_on(daemons, tmp_path):
    def start(folder):
        shutil.copytree(folder / "dir", tmp_path / "dir")
        [journal] = (tmp_path / "dir").glob("*.sqlite")
        journal.rename(journal.with_name(f"registry-{(port := free_port())}.sqlite"))
        return daemons.start("--persist", "--listen", f"127.0.0.1:{port}", "--name", "a")

    return start


def test_all_that_0_2_0_stored_opens(daemons, start_on):
    daemon = start_on(folder := FIXTURES / "stored-0.2.0")

    def restart():
        daemon.process.terminate()
        assert daemon.process.wait() == 0
        daemon.restart()

    checks.check_everything(daemons, daemon, folder, restart)


def test_the_journal_and_the_checkpoints_of_0_1_0_open(daemons, start_on):
    """That release kept no copies, so the rows are written again, and must be the same rows."""
    client = daemons.connect(start_on(folder := FIXTURES / "stored-0.1.0"))
    expected = checks.read_expected(folder)
    assert client.list() == expected["names"]
    checks.check_ended(client)
    with pytest.raises(shuffled.ConflictError):
        client.shuffle("keyed", maps=2, partitions=3, by="id")
    with pytest.raises(shuffled.ConflictError):
        writer.open_unfinished(client).write(0, writer.arrays(1))
    writer.write_outputs(client)
    assert writer.read_outputs(client) == expected["outputs"]
    checks.check_checkpoints(writer.open_written(client), folder)
    assert client.put("overwritten", b"third", overwrite=True) == 3
    assert client.put("deleted", b"again") == 2
