"""The blocking client and its handles. Each call is the asyncio one, run through the portal."""

import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Mapping
from typing import Any, Concatenate, Generic, NoReturn, ParamSpec, Self, TypeVar, cast

from shuffled.client import client, dataset, loader, portal, shuffle

P = ParamSpec("P")
T = TypeVar("T")
Inner = TypeVar("Inner")
Inner_co = TypeVar("Inner_co", covariant=True)


class _Wrapper(Generic[Inner_co]):
    def __init__(self, inner: Inner_co) -> None:
        self._inner = inner

    def __repr__(self) -> str:
        return repr(self._inner)


def _like(original: Callable[..., Any]) -> Callable[[T], T]:
    """Lends a wrapper the name, signature and docstring of what it wraps."""
    return cast(Callable[[T], T], functools.wraps(original, assigned=("__name__", "__doc__")))


def _blocking(
    method: Callable[Concatenate[Inner, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[_Wrapper[Inner], P], T]:
    @_like(method)
    def call(self: _Wrapper[Inner], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return portal.run(method(self._inner, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[Inner, P], AsyncGenerator[T]],
) -> Callable[Concatenate[_Wrapper[Inner], P], Generator[T]]:
    @_like(method)
    def call(self: _Wrapper[Inner], /, *args: P.args, **kwargs: P.kwargs) -> Generator[T]:
        return portal.iterate(method(self._inner, *args, **kwargs))

    return call


def _wrapping(function: Callable[P, Inner], wrapper: Callable[[Inner], T]) -> Callable[P, T]:
    @_like(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return wrapper(function(*args, **kwargs))

    return call


def _run(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @_like(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return portal.run(function(*args, **kwargs))

    return call


class Shuffle(_Wrapper[shuffle.Shuffle]):
    """Made by `Client.shuffle`. The data stays for as long as a connected client has a handle."""

    write = _blocking(shuffle.Shuffle.write)
    write_blocks = _blocking(shuffle.Shuffle.write_blocks)
    read = _iterating(shuffle.Shuffle.read)
    read_all = _blocking(shuffle.Shuffle.read_all)
    read_many = _iterating(shuffle.Shuffle.read_many)
    read_blocks = _iterating(shuffle.Shuffle.read_blocks)
    sizes = _blocking(shuffle.Shuffle.sizes)
    missing = _blocking(shuffle.Shuffle.missing)
    abort = _blocking(shuffle.Shuffle.abort)
    release = _blocking(shuffle.Shuffle.release)

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def maps(self) -> int:
        return self._inner.maps

    @property
    def partitions(self) -> int:
        return self._inner.partitions


class Epoch(_Wrapper[loader.Epoch]):
    """An iterator over batches, whose length is the steps that remain."""

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        epoch = self._inner
        try:
            while epoch._is_short:
                portal.run(epoch._refill())
            if not epoch._has_ended():
                return epoch._hand_out(epoch._next_job()())
        except BaseException:
            epoch._start_over()
            raise
        raise StopIteration


class Loader(_Wrapper[loader.Loader]):
    """Made by `Dataset.loader`."""

    def __iter__(self) -> NoReturn:
        raise TypeError("a loader has an order for each epoch: iterate over loader.epoch(e)")

    @property
    def current_epoch(self) -> int:
        """The epoch of the next batch."""
        return self._inner.current_epoch

    @_like(loader.Loader.epoch)
    def epoch(self, epoch: int) -> Epoch:
        return Epoch(self._inner.epoch(epoch))

    @_like(loader.Loader.state_dict)
    def state_dict(self) -> dict[str, Any]:
        return self._inner.state_dict()

    @_like(loader.Loader.load_state_dict)
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._inner.load_state_dict(state)


class Dataset(_Wrapper[dataset.Dataset]):
    """Made by `Client.dataset`. The data stays for as long as a connected client has a handle."""

    write = _blocking(dataset.Dataset.write)
    count = _blocking(dataset.Dataset.count)
    sizes = _blocking(dataset.Dataset.sizes)
    take = _blocking(dataset.Dataset.take)
    read = _iterating(dataset.Dataset.read)
    loader = _wrapping(_blocking(dataset.Dataset.loader), Loader)
    missing = _blocking(dataset.Dataset.missing)
    abort = _blocking(dataset.Dataset.abort)
    release = _blocking(dataset.Dataset.release)

    def __len__(self) -> int:
        return self.count()

    def __bool__(self) -> bool:
        return True  # else `if dataset` would wait for all shards

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def shards(self) -> int:
        return self._inner.shards

    @property
    def fingerprint(self) -> str | None:
        return self._inner.fingerprint


class Client(_Wrapper[client.Client]):
    """Made by `connect`. It works from any thread, and beside a running event loop."""

    close = _blocking(client.Client.close)
    nodes = _blocking(client.Client.nodes)
    wait_for_nodes = _blocking(client.Client.wait_for_nodes)
    shuffle = _wrapping(_blocking(client.Client.shuffle), Shuffle)
    dataset = _wrapping(_blocking(client.Client.dataset), Dataset)
    put = _blocking(client.Client.put)
    get = _blocking(client.Client.get)
    latest = _blocking(client.Client.latest)
    put_file = _blocking(client.Client.put_file)
    get_file = _blocking(client.Client.get_file)
    list = _blocking(client.Client.list)
    delete = _blocking(client.Client.delete)
    stats = _blocking(client.Client.stats)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        portal.run(self._inner.__aexit__(kind))


connect = _wrapping(_run(client.connect), Client)
