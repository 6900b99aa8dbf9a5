"""Decides, for compression="auto", whether lz4 makes a link faster or slower. No I/O."""

import math

from shuffled.base.units import KIB, MIB

# A window is long enough that a socket's buffer, which hides the link's speed, is the lesser part.
_WINDOW_BYTES = 16 * MIB
_WINDOW_S = 0.05
_TRIAL_EVERY = 32  # windows
_MIN_CHUNK_BYTES = 64 * KIB  # the time of a smaller one says nothing of the link
_FAST_BYTES_PER_S = 800e6  # lz4 on one core hardly keeps up with this
_TIE = 1.05  # A tie goes to lz4, so that it is there when noise gives way to other data.


class AdaptiveCompression:
    """This class sends each window of chunks in the way that was faster when it was last used.

    It measures and does not predict, as a sender cannot see what lz4 costs its peer, or whether it
    is the link or the peer that holds it back. Now and then it tries the slower way again.
    """

    def __init__(self) -> None:
        self.should_try = False
        self._bytes_per_s = {False: 0.0, True: math.inf}  # without lz4, and with it
        self._windows_alike = 0
        self._doubt_after = 1  # windows
        self._start_window()

    def _start_window(self) -> None:
        self._size_bytes = 0
        self._lz4_s = self._send_s = 0.0

    def record(self, raw_bytes: int, lz4_s: float | None, send_s: float) -> None:
        """Note a chunk that was sent. `lz4_s` is None if compression was not tried."""
        if raw_bytes < _MIN_CHUNK_BYTES:
            return
        self._size_bytes += raw_bytes
        self._lz4_s += lz4_s or 0
        self._send_s += send_s
        busy_s = self._lz4_s + self._send_s
        if self._size_bytes >= _WINDOW_BYTES or busy_s >= _WINDOW_S:
            self._bytes_per_s[self.should_try] = self._size_bytes / busy_s if busy_s else math.inf
            self._windows_alike += 1
            if (choice := self._choose()) != self.should_try:
                self.should_try, self._windows_alike = choice, 0
            self._start_window()

    def _choose(self) -> bool:
        plain, packed = self._bytes_per_s[False], self._bytes_per_s[True]
        if plain >= _FAST_BYTES_PER_S:
            self._doubt_after = 1
            return False
        if self._lz4_s > self._send_s and self._windows_alike >= self._doubt_after:
            # The link waits for lz4. What made it look slow may have been a passing stall.
            self._doubt_after = min(4 * self._doubt_after, _TRIAL_EVERY)
            return False
        if self._windows_alike >= _TRIAL_EVERY:
            return not self.should_try
        return packed * _TIE > plain
