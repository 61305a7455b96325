import pytest

from tests.rig import Server, random_tokens, tiny_model, wait_until
from tests.vllm_connector.support import FULL_HIT, PROMPT, packs

pytestmark = pytest.mark.engine

OFF = {"kv_transfer_params": {"kvoffload": "off"}}


def test_a_beam_search_can_turn_the_cache_off(warm_store):
    def search(route, **body):
        beams = {"model": server.model, "use_beam_search": True, "n": 2, "max_tokens": 2, "temperature": 0}
        reply = server.client.post(f"/v1/{route}", json=beams | body)
        assert reply.is_success, reply.text
        return reply.json()["choices"]

    def hit_tokens():
        lines = server.client.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:kvoffload_hit_tokens_total"))

    before = packs(warm_store)
    with Server(tiny_model(), warm_store, shutdown_timeout=20) as server:
        computed = search("completions", prompt=PROMPT, cache_salt="a", **OFF)
        search("chat/completions", messages=[{"role": "user", "content": "a secret " * 20}], **OFF)
        search("completions", prompt=PROMPT[:70] + random_tokens(70, seed=1), **OFF)
        assert hit_tokens() == 0
        assert search("completions", prompt=PROMPT) == computed
        wait_until(lambda: hit_tokens() == FULL_HIT - 64)
    assert packs(warm_store) == before
