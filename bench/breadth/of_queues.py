"""The cases of a queue, beside the queues of `multiprocessing`.

A manager's queue is the peer of `put`, because it too has the item once the call returns. The peers
of `put_many` may also hand over whole lists.
"""

import itertools
import multiprocessing

from bench.breadth import values
from bench.breadth.cases import TOOL, Contest, add

_BATCH = 64


def _peers(setting, items, *, in_lists):
    context = multiprocessing.get_context("spawn")

    def through(queue, parts):
        for part in parts:
            queue.put(part)
        return [queue.get() for _ in parts]

    def through_lists(queue):
        lists = [items[at : at + _BATCH] for at in range(0, len(items), _BATCH)]
        return list(itertools.chain.from_iterable(through(queue, lists)))

    managed = setting.stack.enter_context(context.Manager()).Queue()
    if not in_lists:
        return {"a manager's queue": lambda: through(managed, items)}
    piped = context.Queue()
    return {
        "lists in a manager's queue": lambda: through_lists(managed),
        "lists in `multiprocessing.Queue`": lambda: through_lists(piped),
    }


def _queue(setting, make, count, *arguments, many=True, has_keys=False):
    items, client = make(setting.scaled(count), *arguments), setting.client()
    names = map(str, itertools.count())

    def ours():
        queue = client.queue(next(names), capacity=max(len(items), _BATCH))
        if many:
            queue.put_many(items, keys=range(len(items)) if has_keys else None)
        else:
            for item in items:
                queue.put(item)
        queue.finish()
        found = [item.value for step in queue.loader(_BATCH) for item in step]
        queue.release()
        return found

    peers = _peers(setting, items, in_lists=many)
    return Contest(ours, peers, lambda found: values.check_same(found, items))


def _queue_async(setting):
    items, names = values.rollouts(setting.scaled(4000), 1400), map(str, itertools.count())
    client, run = values.async_client(setting)

    async def ours():
        queue = await client.queue(next(names), capacity=max(len(items), _BATCH))
        await queue.put_many(items)
        await queue.finish()
        steps = await queue.loader(_BATCH)
        found = [item.value async for step in steps for item in step]
        await queue.release()
        return found

    peers = _peers(setting, items, in_lists=True)
    return Contest(lambda: run(ours()), peers, lambda found: values.check_same(found, items))


def _batches_of_dicts(count):
    return [values.small_dicts(500)] * count


for _what, *_input in [
    ("300 rollouts of 16 KB", values.rollouts, 300, 1400),
    ("100 rollouts of 1 MB", values.rollouts, 100, 87_000),
    ("100 lists of 500 dicts", _batches_of_dicts, 100),
]:
    add(f"`Queue.put` and `loader`: {_what}", TOOL, _queue, *_input, many=False)
for _what, *_input in [
    ("10,000 small dicts", values.small_dicts, 10_000),
    ("5,000 lists of tokens", values.token_lists, 5000),
    ("4,000 rollouts of 16 KB", values.rollouts, 4000, 1400),
    ("100 rollouts of 1 MB", values.rollouts, 100, 87_000),
]:
    add(f"`put_many` and `loader`: {_what}", TOOL, _queue, *_input)
add("`put_many(keys=)`: 5,000 small rollouts", TOOL, _queue, values.rollouts, 5000, has_keys=True)
add("`put_many` and `loader` under asyncio: 4,000 rollouts of 16 KB", TOOL, _queue_async)
