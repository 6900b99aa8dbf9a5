import asyncio

import pytest

from shuffled.client import event_loop
from tests.support import eventually


def test_iterating_ahead_makes_one_item_early_and_raises_its_error_in_turn():
    made = []

    async def items():
        for number in range(2):
            made.append(number)
            yield number
        raise KeyError("the third")

    numbers = event_loop.iterate_ahead(items())
    assert next(numbers) == 0
    eventually(lambda: made == [0, 1])
    assert next(numbers) == 1
    with pytest.raises(KeyError, match="the third"):
        next(numbers)


def test_dropping_the_iterator_ends_the_item_that_is_being_made():
    events = []

    async def items():
        try:
            yield 0
            events.append("waiting")
            await asyncio.Event().wait()
        finally:
            events.append("closed")

    numbers = event_loop.iterate_ahead(items())
    assert next(numbers) == 0
    eventually(lambda: events == ["waiting"])
    del numbers
    eventually(lambda: events == ["waiting", "closed"])
