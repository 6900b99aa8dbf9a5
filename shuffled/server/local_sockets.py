"""The Unix sockets on which a node offers its memory to the clients on its host."""

import contextlib
import errno
import logging
import socket
from collections.abc import Iterator
from pathlib import Path

from shuffled.net import shared_memory
from shuffled.net.connection import MAX_UNAUTHENTICATED

log = logging.getLogger("shuffled")


@contextlib.contextmanager
def local_sockets(incarnation: str) -> Iterator[list[socket.socket]]:
    """One that cannot be made is left out, and clients then use TCP."""
    abstract, in_folder = shared_memory.socket_addresses(incarnation)
    path, sockets = Path(in_folder), []
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            sockets.append(stack.enter_context(_listen(abstract)))
        if path.parent.is_dir():
            try:
                _sweep(path.parent)
                # Under its real name it already listens, so no sibling takes it for a leftover.
                sockets.append(stack.enter_context(_listen(str(draft := path.with_suffix(".new")))))
                draft.chmod(0o666)  # as with the port, it is the token that admits a client
                stack.callback(draft.replace(path).unlink, missing_ok=True)
            except OSError as error:
                if error.errno != errno.EROFS:  # else nothing was mounted there
                    log.warning("other containers cannot share memory through %s: %s", path, error)
        yield sockets


def _listen(address: str) -> socket.socket:
    sock = socket.create_server(address, family=socket.AF_UNIX, backlog=MAX_UNAUTHENTICATED)
    sock.setblocking(False)
    return sock


def _sweep(folder: Path) -> None:
    """Remove the sockets of nodes that were killed."""
    for path in folder.glob("shuffled-*.sock"):
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
            probe.setblocking(False)
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()
