"""Finding the load that a request can wait for, among thousands."""

from types import SimpleNamespace

from vllm.v1.request import RequestStatus

from kvoffload.connector.cost_model import CostModel, LoadPlan
from kvoffload.policy.speeds import PrefillSpeed
from kvoffload_vllm.scheduler.followers import Followers
from kvoffload_vllm.scheduler.queue import EngineQueue
from kvoffload_vllm.scheduler.request_state import Attempt, RequestState

BLOCK = 16


def waiting(document, question):
    """A request of two blocks of a system prompt that the engine has, four of a document, and one of its own."""
    hashes = [b"system 0", b"system 1", *(b"%d %d" % (document, at) for at in range(4)), b"asks %d" % question]
    request = SimpleNamespace(block_hashes=hashes, num_tokens=7 * BLOCK + 1, status=RequestStatus.WAITING)
    return RequestState(request, None, Attempt(0, local=2), mode="on")


def test_a_request_finds_its_leader_among_thousands_after_a_look_at_a_few(monkeypatch):
    config = SimpleNamespace(
        cache_config=SimpleNamespace(enable_prefix_caching=True),
        parallel_config=SimpleNamespace(pipeline_parallel_size=1),
    )
    model = CostModel(1 << 20, 2048, PrefillSpeed())
    queue = EngineQueue(config, SimpleNamespace(block_pool=SimpleNamespace(hash_block_size=BLOCK)), {}, model)
    followers, compared, common_tokens = Followers(queue, model, BLOCK, has_checkpoints=False), [], queue.common_tokens
    monkeypatch.setattr(queue, "common_tokens", lambda *both: compared.append(1) or common_tokens(*both))
    leaders = [waiting(document, 0) for document in range(2000)]
    for state in leaders:
        assert not followers.has_leader(state)
        state.attempt.way = LoadPlan(6 * BLOCK, {"disk": 1})
        followers.note_offer(state)
        state.request.status = RequestStatus.WAITING_FOR_REMOTE_KVS
    for state in leaders[::2]:
        state.request.status = RequestStatus.RUNNING
    for document, leader in enumerate(leaders):
        assert followers.has_leader(follower := waiting(document, 1)) == document % 2
        assert follower.leader is (leader if document % 2 else None)
    assert len(compared) < 20 * 2 * len(leaders)
