"""The scheduler's lookups across two real stores, with the messages of each step passed by hand."""

import pytest

from tests.rig import run_forked
from tests.tiers.kit import chain, namespace, open_store, part, save, wait_for

pytestmark = pytest.mark.engine

FULL = [part(rank=rank, group=0) for rank in (0, 1)]
HYBRID = namespace(parts=[*FULL, *(part(rank=rank, group=1, window=1) for rank in (0, 1))])


def hit_and_questions(stores, prompt):
    from kvoffload.client.engine import EngineId, SchedulerStore, WorkerStore
    from kvoffload_vllm.messages import Rank
    from kvoffload_vllm.scheduler.hosts import OtherHosts
    from kvoffload_vllm.worker.hosts import RemoteLookups

    hosts = OtherHosts(SchedulerStore({"store": stores[0]}, EngineId("one")), prompt.namespace, [[1]], lambda: None)
    worker = RemoteLookups(
        WorkerStore({"store": stores[1], "staging_size": "1MiB"}, EngineId("one"), 1, 0), Rank(0, 1, 2, 1)
    )
    questions = []

    def step():
        if orders := hosts.take_orders():
            questions.extend(map(len, orders.questions.values()))
            worker.follow(orders)
        hosts.apply(worker.take_updates())
        return hosts.probe(prompt)

    return wait_for(step)[0], questions


@pytest.mark.parametrize(
    ("checkpoints", "hit", "questions"),
    [
        (((2, 9), (2, 9)), 9, [9]),
        (((2, 5, 9), (2, 4, 7)), 2, [9, 5, 2]),
        (((9,), (7,)), 0, [9]),
        (((), (9,)), 0, []),
    ],
)
def test_a_hit_ends_at_a_checkpoint_that_every_host_has(tmp_path, checkpoints, hit, questions):
    prompt, stores = chain((1, 10), ns=HYBRID), (tmp_path / "first", tmp_path / "second")
    for rank, path in enumerate(stores):
        with open_store(path) as store:
            save(store, prompt, part=rank)
            for end in checkpoints[rank]:
                save(store, prompt.head(end), part=2 + rank, start=end - 1)
    assert run_forked(hit_and_questions, stores, prompt) == (hit, questions)
