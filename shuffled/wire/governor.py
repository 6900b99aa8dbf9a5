"""Decides, for compression="auto", whether lz4 makes a link faster or slower. No I/O."""

from shuffled.config import MIB

_WINDOW_BYTES = 16 * MIB  # well over a socket's buffer, which hides the link's speed
_LINK_BOUND_SHARE = 0.1


class Governor:
    """Compares, window by window, the time that lz4 costs with the link time that it saves.

    The first chunk of a window is always tried, to follow data that changes.
    """

    def __init__(self) -> None:
        self._pays = True
        self._start_window()

    def _start_window(self) -> None:
        self._raw_bytes = self._wire_bytes = self._tried_bytes = 0
        self._lz4_s = self._send_s = 0.0

    @property
    def should_try(self) -> bool:
        return self._pays or not self._tried_bytes

    def record(self, raw_bytes: int, wire_bytes: int, lz4_s: float | None, send_s: float) -> None:
        """Note a chunk that was sent. `lz4_s` is None if compression was not tried."""
        self._raw_bytes += raw_bytes
        self._wire_bytes += wire_bytes
        self._send_s += send_s
        if lz4_s is not None:
            self._tried_bytes += raw_bytes
            self._lz4_s += lz4_s
        if self._raw_bytes >= _WINDOW_BYTES:
            self._pays = self._judge()
            self._start_window()

    def _judge(self) -> bool:
        total_s = self._lz4_s + self._send_s
        if self._send_s < _LINK_BOUND_SHARE * total_s:
            return False  # the link waits for lz4
        if self._pays:
            # The link works while lz4 does, so it was busy for the whole window.
            return self._wire_bytes < 0.9 * self._raw_bytes and self._send_s > self._lz4_s / 4
        saved_s = (self._raw_bytes - self._wire_bytes) * total_s / self._wire_bytes
        return saved_s > self._lz4_s
