"""Turns off a safeguard, to show that the harnesses notice.

Run as a program, it is `shuffled` without that safeguard, on a disk that the test can stall.
"""

import functools
import os
import sys
import time
from pathlib import Path

from shuffled.base.units import KIB
from shuffled.cli import main
from shuffled.net import connection
from shuffled.protocol.frames import FrameKind, Prefix
from shuffled.protocol.registry import Heartbeat
from shuffled.registry.collections import Collections
from shuffled.registry.journals import election
from shuffled.registry.journals.sqlite import JournalFile
from shuffled.registry.kinds.queue.history import Receipts
from shuffled.registry.service import RegistryService
from shuffled.rows.checksums import StoredSegments
from shuffled.server.service import NodeService
from shuffled.server.store import chunks
from shuffled.server.store.disk import SpillFile
from shuffled.transfer import arenas, download, routes

SAFEGUARDS = ("incarnation", "checksum", "rollback", "liveness", "lease", "fallback", "receipt")


def command(stalls, without=None):
    """Writes to the disk wait while the folder `stalls` has a file named for the daemon's pid."""
    return [sys.executable, "-m", __name__, str(stalls), without or ""]


def treat_as_bulk():
    """Small transfers then take the paths of large ones: threads, `sendfile` and stripes."""
    connection.BULK_BYTES = arenas.BULK_BYTES = chunks._SENDFILE_BYTES = 32 * KIB
    routes.MIN_STRIPE_BYTES = download.MIN_STRIPE_BYTES = 96 * KIB


def turn_off(safeguard):
    if safeguard == "incarnation":
        NodeService._check_incarnation = lambda self, request: None
    elif safeguard == "checksum":  # of data only, so that what is caught is a wrong row
        verify = Prefix.verify
        Prefix.verify = lambda self, *args: self.kind == FrameKind.MESSAGE and verify(self, *args)
        StoredSegments.copy = lambda self, extents, into: self._read(extents, into)[0]
    elif safeguard == "rollback":  # a journal that is full ends the registry

        def end(self, records, fault):
            raise fault

        RegistryService._roll_back = end
    elif safeguard == "liveness":  # the answer to a heartbeat waits for the journal
        Heartbeat.shows_journal = True
    elif safeguard == "fallback":  # a version goes as soon as it is replaced
        Collections.keep_as_fallback = lambda self, old: None
    elif safeguard == "receipt":  # a queue takes a put as often as it is sent
        Receipts.find = lambda self, ticket: None
    elif safeguard == "lease":  # a leader goes on until it hears that it was replaced
        election.LEADER_LEASE_S = 1000


def _stalling(write, flag):
    @functools.wraps(write)
    def write_later(*arguments):
        while flag.exists():
            time.sleep(0.02)
        return write(*arguments)

    return write_later


if __name__ == "__main__":
    flag = Path(sys.argv.pop(1), str(os.getpid()))
    turn_off(sys.argv.pop(1))
    treat_as_bulk()
    for kind in (JournalFile, SpillFile):
        kind.write = _stalling(kind.write, flag)
    main()
