"""The journal: the registry's records in a SQLite file, which one process has at a time."""

import contextlib
import logging
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from shuffled.errors import ConflictError, CorruptionError, OutOfSpaceError, ProtocolError
from shuffled.registry.records import RECORD_KINDS, Change, Record
from shuffled.wire import messages

log = logging.getLogger("shuffled")

FORMAT_VERSION = 1

_APPLICATION_ID = int.from_bytes(b"SHUF")
_KIND_NAMES = {kind: name for name, kind in RECORD_KINDS.items()}
_CREATE = f"""
    BEGIN;
    CREATE TABLE records (
        sequence INTEGER PRIMARY KEY,
        kind TEXT NOT NULL,
        key BLOB NOT NULL,
        value BLOB NOT NULL,
        UNIQUE (kind, key)
    );
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""
_SAVE = """
    INSERT INTO records (kind, key, value) VALUES (?, ?, ?)
    ON CONFLICT (kind, key) DO UPDATE SET value = excluded.value
"""


class Journal:
    """Its calls block, and may come from any thread, but from one at a time."""

    def __init__(self, path: Path, wait_s: float = 0) -> None:
        """Raises `ConflictError` if another registry has the file open."""
        self.path = path
        with self._explained():
            self._db = sqlite3.connect(path, timeout=wait_s, check_same_thread=False)
            try:
                self._prepare()
            except BaseException:
                self._db.close()
                raise

    def _prepare(self) -> None:
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
        self._db.executescript("BEGIN EXCLUSIVE; COMMIT;")
        application, version, tables = (
            self._db.execute(query).fetchone()[0]
            for query in (
                "PRAGMA application_id",
                "PRAGMA user_version",
                "SELECT count(*) FROM sqlite_master",
            )
        )
        if tables and application != _APPLICATION_ID:
            raise CorruptionError(f"{self.path} is not a journal of shuffled: use another --dir")
        if version > FORMAT_VERSION:
            raise CorruptionError(
                f"{self.path} has journal format {version}, and this release reads up to "
                f"{FORMAT_VERSION}: upgrade shuffled"
            )
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = FULL")
        if not tables:
            self._db.executescript(_CREATE)

    def read(self) -> list[Record]:
        """All records, in the order in which they were first saved."""
        with self._explained():
            rows = self._db.execute("SELECT kind, value FROM records ORDER BY sequence")
            return [messages.unpack(RECORD_KINDS[kind], value) for kind, value in rows]

    def write(self, changes: Sequence[Change]) -> None:
        """All of the changes or none. On return they are on the disk."""
        with self._explained(), self._db:
            for record, saved in changes:
                key = _KIND_NAMES[type(record)], record.key
                if saved:
                    self._db.execute(_SAVE, (*key, messages.pack(record)))
                else:
                    self._db.execute("DELETE FROM records WHERE kind = ? AND key = ?", key)

    def close(self) -> None:
        self._db.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, ProtocolError, KeyError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_BUSY:
                raise ConflictError(f"another registry is using {self.path}") from error
            if code == sqlite3.SQLITE_FULL:
                raise OutOfSpaceError(f"the disk of the journal {self.path} is full") from error
            raise CorruptionError(
                f"the journal {self.path} cannot be used ({error}): mend its disk, "
                "or move the file away to start with an empty cluster"
            ) from error


def open_for_port(folder: Path, port: int) -> Journal:
    """Registries may share a folder, so each port has its own file.

    One that has none yet may have changed its port. It starts from a copy of the newest journal
    that is not in use, which stays as it is in case its owner comes back.
    """
    path, records = folder / f"registry-{port}.sqlite", []
    others: Iterable[Path] = [] if path.exists() else folder.glob("registry-*.sqlite")
    for other in sorted(others, key=lambda each: each.stat().st_mtime, reverse=True):
        with contextlib.suppress(ConflictError), contextlib.closing(Journal(other)) as idle:
            records = idle.read()
            log.warning("port %d has no journal yet, and starts from a copy of %s", port, other)
            break
    journal = Journal(path, wait_s=2)  # another may be copying it
    journal.write([(record, True) for record in records])
    return journal
