"""The user's `prepare`, as it was when it was passed."""

import contextlib
import decimal
import inspect
import logging
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import pyarrow as pa

from shuffled.base.errors import ConflictError
from shuffled.rows.schemas.arrow import for_pickle
from shuffled.sources.contents import KnownFile
from shuffled.sources.preparing import files_read, shipping
from shuffled.sources.preparing.calls import Caller, Prepared, Trial
from shuffled.sources.preparing.hasher import digest_of
from shuffled.sources.preparing.pool import POLL_S, Check, Pool, Worker
from shuffled.sources.preparing.reach import Reach
from shuffled.sources.preparing.settings import Settings
from shuffled.sources.preparing.shipping import Shipment, UnshippableError

log = logging.getLogger("shuffled")

MAX_IMPORT_S = 300.0  # For so long, a worker that loads the function counts as making progress.

_one_at_a_time = threading.Lock()  # Several functions may share a tokenizer.


class Waiting(NamedTuple):
    """This says how a thread waits for a call."""

    pool: Pool | None  # With None, the call is made in this process.
    check: Check
    progress: Check  # It checks too, and tells those who wait that the work goes on.


class _Parcel:
    """This holds a shipment, so that the many sources of a mixture can share one."""

    def __init__(self, shipment: Shipment) -> None:
        self.shipment = shipment


_parcels = weakref.WeakValueDictionary[str, _Parcel]()


class Prepare:
    """This runs a function in workers or in this process, and knows it from any other.

    `source` and `values` are the digests of its `Reach`. With `is_vouched`, the user has given a
    fingerprint, which stands for the state of objects that show none.
    """

    def __init__(self, function: Callable[[pa.Table], Any], *, is_vouched: bool) -> None:
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise TypeError(f"prepare must be a plain function of a table, not {function!r}")
        reach = Reach(function)
        self.name = getattr(function, "__qualname__", type(function).__qualname__)
        self.source, self.values = digest_of([self.name, reach.source]), reach.values
        self._settings = settings = Settings.current()
        if settings != Settings():
            self.values = digest_of([self.values, repr(settings)])
        self.program = digest_of([self.name, reach.program])
        self.opaque = [] if is_vouched else sorted(reach.opaque)
        if self.opaque:
            self.values = secrets.token_hex(16)
        self._key = digest_of([self.source, self.values, secrets.token_hex() * bool(reach.opaque)])
        self._here: Caller | None = Caller(function, reach)
        self._live: tuple[Callable[..., Any], Reach] | None = function, reach
        self._digests = reach.source, reach.values
        self._named = files_read.named_files(reach.texts)
        self._source_files = reach.source_files
        self._unloaded = {path: KnownFile.of(path) for path in reach.unloaded_files}
        self._files: dict[str, KnownFile] = {}
        self._logged: set[str] = set()
        self._obstacle = ""  # This says why it cannot run in a worker.
        self._parcel = _parcels.get(self._key)
        if self._parcel is None:
            try:
                self._parcel = _parcels[self._key] = _Parcel(
                    shipping.pack(function, reach, settings)
                )
            except UnshippableError as error:
                self._obstacle = str(error)
        self._has_shipped = False

    @property
    def can_be_pickled(self) -> bool:
        return not self._obstacle

    def __getstate__(self) -> dict[str, Any]:
        if self._obstacle:
            raise TypeError(f"prepare cannot go to another process, as {self._obstacle}")
        return vars(self) | {"_here": None, "_live": None}

    def tried(self, table: pa.Table, waiting: Waiting) -> bytes | None:
        """Return the digest of the result for a few rows, or None if the function raises."""
        if waiting.pool:
            waiting.pool.refresh()
        trial: Trial = self._call("trial", table, waiting)
        self._named -= trial.files.written
        if waiting.pool:
            waiting.pool.note_read(trial.files.read | self._named)
        read = (trial.files.read | self._named) - self._source_files
        self._files |= {path: KnownFile.of(path) for path in read - self._files.keys()}
        return trial.digest

    @property
    def files(self) -> str:
        """This is a digest of the files that it names, or has read when it was tried."""
        return digest_of(sorted((Path(path).name, f.digest) for path, f in self._files.items()))

    def run(self, table: pa.Table, waiting: Waiting) -> Prepared:
        """Rows that another version has made are refused, or the cache would keep them for this."""
        prepared: Prepared = self._call("run", table, waiting)
        for record in prepared.records:
            self._log(*record)
        self._named = self._named - prepared.files.written
        known = self._files | self._unloaded
        for path in (prepared.files.read | self._named) & known.keys():
            if known[path].has_changed():
                raise _changed(f"{path}, which it reads, is not what it was")
        return prepared

    def _call(self, method: str, table: pa.Table, waiting: Waiting) -> Any:
        if waiting.pool and not self._obstacle:
            try:
                return self._call_worker(method, table, waiting)
            except UnshippableError as error:
                if self._has_shipped:
                    raise _changed(error) from None
                self._obstacle = str(error)
        if waiting.pool:
            template = "prepare runs in this process, one call at a time, as %s"
            self._log(logging.WARNING, template, template % self._obstacle)
        while not _one_at_a_time.acquire(timeout=POLL_S):
            waiting.check()
        try:
            self._check_variables()
            with decimal.localcontext(decimal.Context(*self._settings.decimals)):
                result = getattr(self._caller(), method)(table)
            self._check_variables()
            return result
        finally:
            _one_at_a_time.release()

    def _call_worker(self, method: str, table: pa.Table, waiting: Waiting) -> Any:
        data = cloudpickle.dumps(for_pickle(table))  # Unlike IPC, this brings extension types.
        with self._worker(waiting) as worker:
            return worker.call(method, self._key, data, waiting.check)

    @contextlib.contextmanager
    def _worker(self, waiting: Waiting) -> Iterator[Worker]:
        """Borrow a worker, and give it the function unless it has that."""
        pool, check, progress = waiting
        assert pool is not None
        assert self._parcel is not None
        with pool.lend(self._key, check) as worker:
            until = time.monotonic() + MAX_IMPORT_S

            def importing() -> None:
                (progress if time.monotonic() < until else check)()

            if not worker.has(self._key):
                pool.note_read(worker.load(self._key, self._parcel.shipment, importing))
            self._has_shipped = True
            yield worker

    def load_ahead(self, pool: Pool, workers: int) -> None:
        """Have further workers make their imports while the first is given the trial."""

        def load() -> None:
            with (
                contextlib.suppress(Exception),
                self._worker(Waiting(pool, lambda: None, lambda: None)),
            ):
                pass  # The trial meets the same errors, and the pool's end kills a stuck worker.

        for _ in range(0 if self._obstacle else min(workers, pool.size) - 1):
            threading.Thread(target=load, name="shuffled-prepare", daemon=True).start()

    def _check_variables(self) -> None:
        """In this process there is no copy, so the program may have changed the function since."""
        if self._live and self._live[1].is_rebound:
            reach = Reach(function := self._live[0])
            if (reach.source, reach.values) != self._digests:
                raise _changed("a variable that it uses has another value")
            self._live = function, reach

    def _caller(self) -> Caller:
        if self._here is None:
            assert self._parcel is not None
            try:
                self._here = Caller(*self._parcel.shipment.unpack())
            except UnshippableError as error:
                raise _changed(error) from None
        return self._here

    def _log(self, level: int, template: str, message: str) -> None:
        """Log a message, unless another worker or call has given its like."""
        if template not in self._logged:
            self._logged.add(template)
            log.log(level, "%s", message)


def _changed(how: object) -> ConflictError:
    return ConflictError(
        f"prepare has changed since it was passed, as {how}: undo that, or open the files again"
    )
