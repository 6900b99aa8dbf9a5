"""How a request finds the method that answers it. No I/O.

A handler takes the request, the peer that sent it, and the time. The handler of a `Wait` may return
`Blocked` while the request's `wait_s` is above 0. It is then called again whenever there is news,
and a last time with a `wait_s` of 0.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from shuffled.protocol.codec import Request
from shuffled.registry.model import Peer

Handler = Callable[[Any, Peer, float], object]
Method = TypeVar("Method", bound=Callable[..., object])

_REQUEST_TYPES: dict[object, type[Request[Any]]] = {}


class Blocked(NamedTuple):
    """This class stands in for an answer that would have no news yet."""

    topic: Hashable  # which `Effects.wake` is given when there may be news
    awaited: Callable[[], str] | None  # says for the status page what is waited for


def handler(method: Method) -> Method:
    """Mark a method as the one that answers the type of its argument `request`."""
    _REQUEST_TYPES[method] = method.__annotations__["request"]
    return method


def handlers_of(*owners: object) -> dict[type[Request[Any]], Handler]:
    return {
        _REQUEST_TYPES[member]: getattr(owner, name)
        for owner in owners
        for name, member in vars(type(owner)).items()
        if callable(member) and member in _REQUEST_TYPES
    }
