"""The queue to the disk is bounded in bytes, also where its items carry no blocks."""

import pickle

from kvoffload.service.write_queue import Item, WriteQueue
from kvoffload.tiers.disk.commit import Use
from kvoffload.units import MIB
from tests.tiers.kit import chain


def test_uses_of_long_prompts_fill_the_queue_until_they_are_committed():
    queue, long = WriteQueue(lambda: MIB), chain((1, 8192))
    for _ in range(100):
        queue.put(Item(Use(long, len(long), 1)))
    assert not queue.is_full()
    copies = 0
    while not queue.is_full():
        queue.put(Item(Use(pickle.loads(pickle.dumps(long)), len(long), 1)))
        copies += 1
    assert 5 < copies < 15
    queue.hurry()
    group = queue.take()
    assert len(group) == 100 + copies and queue.is_full()
    queue.finish(len(group))
    assert not queue.is_full()
