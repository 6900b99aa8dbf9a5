"""Every setting and limit, with its unit, and the parsers for their written forms."""

import functools
import ipaddress
import math
import operator
import os
import re
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

VERSION = "0.1.0"

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

FilePath = str | os.PathLike[str]
Compression = Literal["auto", "lz4", "none"]
LogFormat = Literal["text", "json"]

# Defaults that users can change.
DEFAULT_PORT = 7733
DEFAULT_NAMESPACE = "default"
DEFAULT_TIMEOUT_S = 300.0
DEFAULT_TTL_S = 3600.0
DEFAULT_LEASE_S = 30.0
DEFAULT_GRACE_S = 25.0
DEFAULT_MEMORY_BYTES = 2 * GIB

# What a user may ask for.
MAX_NAME_CHARS = 1024
MAX_REASON_CHARS = 8192
MAX_MAPS = 1 << 20
MAX_PARTITIONS = 1 << 20
MAX_REPLICAS = 16
MAX_LOADER_WORKERS = 256
MAX_NESTING = 64
MAX_SCHEMA_BYTES = 1536 * KIB
MAX_CATEGORY_BYTES = 512 * KIB  # in one map
MAX_SHUFFLE_CATEGORY_BYTES = 64 * MIB
MAX_SHUFFLE_SCHEMA_BYTES = 192 * MIB
MAX_FOOTER_BYTES = 64 * MIB
MAX_ITEMS = (1 << 32) - 1  # bytes of one string, items of one list, and of each in one run
MAX_ARROW_OFFSET = (1 << 31) - 1

# The form of an output. Digests depend on it, so it is part of the journal's format.
RUN_BYTES = 16 * MIB
MIN_ROW_BYTES = 16  # what a narrower row counts as, which bounds the rows of a run

# The wire.
CHUNK_BYTES = 1 * MIB
MAX_HANDSHAKE_BYTES = 512
MAX_HTTP_REQUEST_BYTES = 32 * KIB
MAX_REQUEST_BYTES = 2 * MIB
MAX_REPLY_BYTES = 256 * MIB
MAX_SEGMENT_BYTES = 32 * MIB
MAX_EXTENTS = 32768
# Past so many pieces, a copy of the chunk is cheaper than handing the system each of them.
MAX_RECEIVE_VIEWS = 32
MAX_SEND_VIEWS = 256
PAGE_ENTRIES = 4096  # of an inventory or of drop orders, per message

# Clients.
READ_STEP_BYTES = 16 * MIB
READ_AHEAD_BYTES = 48 * MIB
READ_STEP_EXTENTS = 1 << 18
READ_STEP_ROWS = 1 << 16  # of a dataset
READ_INDEX_ENTRIES = 1 << 20
MAX_FETCHES = 32
MAX_IDLE_CONNECTIONS = 64
NODE_LIST_AGE_S = 1.0
MAX_RESTARTS = 4  # of one write, after losing all that it had sent
MAX_RECOMPUTES = 3  # of one map, by one read

# Nodes and the registry.
DISK_PAGE_BYTES = 8 * KIB
MAX_CHUNKS_IN_TRANSIT = 16  # each way
MAX_CONNECTIONS = 8192
MAX_STRANGERS = 1024  # connections that have not proved the token
MAX_CALLS = 4096  # unanswered, per connection to the registry
MAX_TOMBSTONES = 16384
MAX_PULLS = 4  # copies that one node fetches at once
MAX_FAN_OUT = 3  # copies that one holder sends of a block that many hosts read
MIN_BROADCAST_BYTES = 256 * KIB  # a smaller block is read as one chunk
PULL_STEP_BYTES = 4 * MIB
MAX_TUNNELS = 2048  # two connections each, which leaves half of all for heartbeats and clients
RELAY_BUFFERS = 32
RELAY_BUFFER_BYTES = 1 * MIB
MAX_DOWNLOADS = 64  # over HTTP, with a chunk each
PROCESS_BYTES = 150 * MIB  # what a node needs beside its --memory

# The status page.
MAX_TALLY_BINS = 1024  # past so many partitions, neighbours are counted together
MAX_DEPARTED = 4096  # nodes that are remembered, to know a restart from a new node
SHOWN_NAMES = 50
SHOWN_WAITS = 20
SHOWN_EVENTS = 20
SHOWN_BARS = 64

# Time.
DIAL_S = 3.0
HANDSHAKE_S = 10.0
MIN_PATIENCE_S = 2.0  # what a peer gets to answer, however short the timeout
FIRST_PATIENCE_S = 2.5
MAX_PATIENCE_S = 30.0
REGISTRY_PATIENCE_S = 10.0
FIRST_BACKOFF_S = 0.02
MAX_BACKOFF_S = 1.0
POLL_S = 5.0
BETWEEN_POLLS_S = 2.0  # of one wait; longer than MAX_BACKOFF_S
FIRST_REPORT_S = 5.0
REPORT_EVERY_S = 30.0
HEARTBEAT_S = 1.0
SUSPECT_S = 3.0
NODE_RECONNECT_S = 2.0
CLIENT_RECONNECT_S = 1.0
UPLOAD_RECONNECT_S = 10.0
HEAD_START_S = 0.5  # of the preferred route over the other
FIRST_RELAY_S = 5.0  # before a direct dial is tried again
MAX_RELAY_S = 300.0
SHUN_S = 30.0  # other copies are preferred to those of a node that failed
PULL_TIMEOUT_S = 15.0
DOWNLOAD_TIMEOUT_S = 15.0  # shorter than MAX_PATIENCE_S, so that the error can still be sent
FIRST_REST_S = 3.0  # a node that failed to fetch a copy is given no other
MAX_REST_S = 30.0
DRAIN_SHORT_S = 4.0  # before a drain makes do with fewer replicas; longer than SUSPECT_S
REWRITE_S = 10.0  # a writer whose only copy is lost before its replicas has this long to resend
STAGED_S = 60.0  # a new version waits this long for its silent writer to publish it
RESTART_SETTLE_S = 3.0  # for nodes and clients to find a restarted registry
CLAIM_S = 15.0  # unless it is renewed
DRAIN_ALONE_S = 5.0  # a stopping node waits for somewhere to put its copies
STALL_S = 1.0  # a peer may keep a buffer idle while others wait for one
RANK_POLL_S = 0.2
RANK_LINGER_S = 3.0  # for the other ranks to hear how a job ended
DISCARD_S = 0.5
TICK_S = 0.1
CHILD_START_S = 60.0
CHILD_STOP_S = 10.0

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": KIB, "mi": MIB, "gi": GIB, "ti": TIB}


def parse_size(size: int | str, what: str) -> int:
    """Bytes, from a number or from text such as "256MiB", "2Gi" or "1.5GB"."""
    if not isinstance(size, str):
        return check_int(size, what, 0, 1 << 62)
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*([kmgt]i?)?b?", size.strip().lower())
    if match is None:
        raise ValueError(f"{what} must be a size such as 512MiB or 2GiB, not {size!r}")
    return check_int(int(float(match[1]) * _UNITS[match[2] or ""]), what, 0, 1 << 62)


def format_size(size_bytes: int) -> str:
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size_bytes >= unit:
            return f"{size_bytes / unit:.1f} {name}"
    return f"{size_bytes} B"


def _integer(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}")
    return operator.index(value)


def check_int(value: Any, what: str, least: int, most: int) -> int:
    number = _integer(value, what)
    if not least <= number <= most:
        raise ValueError(f"{what} must be from {least} to {most}, not {number}")
    return number


def check_id(value: Any, what: str, count: int) -> int:
    number = _integer(value, what)
    if not 0 <= number < count:
        allowed = f"it must be from 0 to {count - 1}" if count else "there are none"
        raise IndexError(f"{what} {number} is out of range: {allowed}")
    return number


def check_seconds(value: Any, what: str) -> float:
    if isinstance(value, bool | str) or not hasattr(value, "__float__"):
        raise TypeError(f"{what} must be a number of seconds, not {type(value).__name__}")
    if math.isnan(value) or value < 0:
        raise ValueError(f"{what} must be zero or more seconds, not {value}")
    return float(value)


def check_name(value: Any, what: str, least: int = 1) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be text, not {type(value).__name__}")
    if not least <= len(value) <= MAX_NAME_CHARS:
        raise ValueError(
            f"{what} must have {least} to {MAX_NAME_CHARS} characters, not {len(value)}"
        )
    return value


def check_seed(value: Any) -> int | None:
    return None if value is None else check_int(value, "seed", 0, 2**64 - 1)


def check_replicas(value: Any) -> int | None:
    return None if value is None else check_int(value, "replicas", 1, MAX_REPLICAS)


def check_compression(value: Compression) -> Compression:
    if value not in get_args(Compression):
        raise ValueError(f"compression must be 'auto', 'lz4' or 'none', not {value!r}")
    return value


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, what: str, default_port: int = DEFAULT_PORT) -> Self:
        """Read HOST, HOST:PORT, an IPv6 address, or [IPV6]:PORT."""
        if not isinstance(text, str):
            raise TypeError(f"{what} must be text such as 'host:7733', not {type(text).__name__}")
        if is_ip(text):
            return cls(text, default_port)
        match = re.fullmatch(r"(?:\[([^\]]+)\]|([\w.-]+))(?::(\d{1,5}))?", text.strip(), re.ASCII)
        if match is None or int(match[3] or 0) > 65535:
            raise ValueError(f"{what} must be HOST:PORT, not {text!r}")
        return cls(match[1] or match[2], int(match[3] or default_port))

    @property
    def is_loopback(self) -> bool:
        if is_ip(self.host):
            return ipaddress.ip_address(self.host).is_loopback
        return self.host == "localhost"

    @property
    def is_wildcard(self) -> bool:
        return is_ip(self.host) and ipaddress.ip_address(self.host).is_unspecified

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


_parse_ip = functools.lru_cache(maxsize=256)(ipaddress.ip_address)  # slow, and in many answers


def is_ip(text: str) -> bool:
    try:
        _parse_ip(text)
    except ValueError:
        return False
    return True


def default_host_id() -> str:
    """What tells this machine from others, and is the same in all of its containers."""
    if name := os.environ.get("SHUFFLED_HOST_ID") or os.environ.get("NODE_NAME"):
        return name
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def default_dir() -> Path:
    return Path(tempfile.gettempdir()) / f"shuffled-{os.getuid()}"


def find_token(token_file: FilePath | None = None) -> str | None:
    """The token in `token_file`, else in SHUFFLED_TOKEN, else in SHUFFLED_TOKEN_FILE."""
    if token_file is None and (token := os.environ.get("SHUFFLED_TOKEN", "").strip()):
        return token
    if not (path := token_file or os.environ.get("SHUFFLED_TOKEN_FILE")):
        return None
    if not (token := Path(path).read_text("utf-8-sig", "surrogateescape").strip()):
        raise ValueError(f"the token file {os.fspath(path)!r} is empty")
    return token


class TlsFiles(NamedTuple):
    cert: str
    key: str
    ca: str


@dataclass(frozen=True)
class ServeSettings:
    """The flags of `shuffled serve`, checked."""

    listen: Address
    join: Address | None
    registry_only: bool
    advertise: Address | None  # port 0 stands for the port that it listens on
    name: str | None
    host_id: str
    dir: Path | None
    memory_bytes: int
    disk_bytes: int | None
    lease_s: float
    grace_s: float
    tls: TlsFiles | None
    log_format: LogFormat

    @classmethod
    def from_flags(
        cls,
        *,
        listen: str | None = None,
        join: str | None = None,
        registry_only: bool = False,
        advertise: str | None = None,
        name: str | None = None,
        host_id: str | None = None,
        dir: FilePath | None = None,
        memory: int | str = DEFAULT_MEMORY_BYTES,
        disk: int | str | None = None,
        lease: float = DEFAULT_LEASE_S,
        grace: float = DEFAULT_GRACE_S,
        insecure: bool = False,
        tls_cert: FilePath | None = None,
        tls_key: FilePath | None = None,
        tls_ca: FilePath | None = None,
        log_format: LogFormat = "text",
        has_token: bool,
    ) -> Self:
        if join and registry_only:
            raise ValueError("--join starts only a node and --registry-only none: choose one")
        registry = Address.parse(join, "--join") if join else None
        if listen:
            address = Address.parse(listen, "--listen")
        elif registry is None:
            address = Address("127.0.0.1", DEFAULT_PORT)
        elif ":" in registry.host:
            address = Address("::1" if registry.is_loopback else "::", 0)
        else:
            address = Address("127.0.0.1" if registry.is_loopback else "0.0.0.0", 0)
        if not (address.is_loopback or has_token or insecure):
            raise ValueError(
                f"listening on {address.host} would open the data to the network: "
                "set SHUFFLED_TOKEN or --token-file, or pass --insecure"
            )
        advertised = Address.parse(advertise, "--advertise", 0) if advertise else None
        if advertised and (advertised.is_wildcard or not is_ip(advertised.host)):
            raise ValueError(
                f"--advertise must be an IP address that peers can dial, not {advertised.host!r}"
            )
        if (lease_s := check_seconds(lease, "--lease")) < 1:
            raise ValueError(f"--lease must be at least 1 second, not {lease}")
        tls = None
        if tls_cert and tls_key and tls_ca:
            tls = TlsFiles(*(str(Path(path).absolute()) for path in (tls_cert, tls_key, tls_ca)))
        elif tls_cert or tls_key or tls_ca:
            raise ValueError("TLS needs all three of --tls-cert, --tls-key and --tls-ca")
        if log_format not in get_args(LogFormat):
            raise ValueError(f"--log-format must be 'text' or 'json', not {log_format!r}")
        return cls(
            listen=address,
            join=registry,
            registry_only=registry_only,
            advertise=advertised,
            name=None if name is None else check_name(name, "--name"),
            host_id=check_name(host_id or default_host_id(), "--host-id"),
            dir=None if dir is None else Path(dir).absolute(),
            memory_bytes=parse_size(memory, "--memory"),
            disk_bytes=None if disk is None else parse_size(disk, "--disk"),
            lease_s=lease_s,
            grace_s=check_seconds(grace, "--grace"),
            tls=tls,
            log_format=log_format,
        )
