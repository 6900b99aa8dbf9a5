from concurrent.futures import Executor, Future
from functools import partial
from operator import length_hint

import pytest

from shuffled.sources import workers
from tests.support import python


class AtOnce(Executor):
    def submit(self, task):
        (future := Future()).set_result(task())
        return future


def test_tasks_are_submitted_a_few_at_a_time_and_all_results_come_in_order(monkeypatch):
    def task(number):
        begun.append(number)
        return number

    monkeypatch.setattr(workers, "_SUBMITTED", 3)
    begun = []
    results = workers.results(AtOnce(), [partial(task, n) for n in range(10)])
    assert next(results) == 0
    assert len(begun) <= 4
    assert list(results) == list(range(1, 10))


@pytest.mark.parametrize("threads", [0, 3])
def test_work_ahead_is_bounded_and_comes_in_order_up_to_its_error(threads):
    numbers = iter(range(9, -9, -1))
    results = workers.ahead(lambda number: 72 // number, numbers, threads)
    assert next(results) == 8
    assert length_hint(numbers) == 17 - threads
    assert [next(results) for _ in range(8)] == [9, 10, 12, 14, 18, 24, 36, 72]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_pool_that_cannot_take_a_task_says_so():
    with workers.pool(1) as pool:
        pool.shutdown()
        with pytest.raises(RuntimeError, match="after shutdown"):
            next(workers.results(pool, [int]))


def test_a_pool_ends_wherever_ctrl_c_strikes(monkeypatch, pytestconfig):
    monkeypatch.chdir(pytestconfig.rootpath)
    program = """
import contextlib, time
from shuffled.sources import workers
from tests.interrupts import interrupts

for interrupted in interrupts():
    # `Thread.start` can turn Ctrl-C into a RuntimeError.
    with workers.pool(2) as pool, contextlib.suppress(RuntimeError), interrupted:
        found = list(workers.results(pool, [lambda: time.sleep(0.001)] * 3))
print(found)
"""
    assert python(program) == "[None, None, None]"
