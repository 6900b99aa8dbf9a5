"""Settings that a process takes from its environment."""

import functools
import logging
import os
import socket
from pathlib import Path

from shuffled.base.checks import FilePath
from shuffled.base.watched import Watched

log = logging.getLogger("shuffled")

MAX_TOKENS = 2


def default_host_id() -> str:
    """Return an id that tells this machine from others, and is the same in all its containers."""
    if name := os.environ.get("SHUFFLED_HOST_ID") or os.environ.get("NODE_NAME"):
        return name
    return boot_id()


def boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def find_token(
    token_file: FilePath | None = None, variable: str = "SHUFFLED_TOKEN"
) -> Watched[str] | None:
    """Find the token in `token_file`, else in the variable, else in the file VARIABLE_FILE."""
    if token_file is None and (token := os.environ.get(variable, "").strip()):
        return Watched.constant(token)
    if not (path := token_file or os.environ.get(f"{variable}_FILE")):
        return None
    return Watched(functools.partial(_read_token, Path(path).absolute()), path)


def _read_token(path: Path) -> str:
    if not (token := path.read_text("utf-8-sig", "surrogateescape").strip()):
        raise ValueError(f"the token file {str(path)!r} is empty")
    if (count := len(token_lines(token))) > MAX_TOKENS:
        log.warning("the %d lines of %s count as one token, as it may hold only two", count, path)
    return token


def token_lines(text: str) -> list[str]:
    """Return the lines of a token file that are neither empty nor comments."""
    return [line for line in map(str.strip, text.split("\n")) if line[:1] not in ("", "#")]
