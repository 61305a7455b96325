"""Under `load_policy=range_aware`, a `MultiConnector` takes one part of a prompt from the store and one from a peer."""

import sys
import types

import pytest

from tests.rig import BLOCK, Engine, connector_config, tiny_model
from tests.vllm_connector.support import FULL_HIT, PROMPT, needs_036, outcome, with_parameters

pytestmark = [pytest.mark.engine, needs_036]


def register_peer(tokens):
    """For an engine in one process. It keeps the first request's pages, and offers so many tokens of them."""
    from vllm.distributed.kv_transfer.kv_connector.v1 import base

    shared = types.SimpleNamespace(layers=[], pages=None, loaded=set(), ranges=[])

    class Peer(base.KVConnectorBase_V1, base.SupportsHMA):
        supports_load_range = True
        start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = lambda *args, **kwargs: None

        def register_kv_caches(self, caches):
            shared.layers = list(caches.values())

        def request_finished_all_groups(self, request, tables):
            shared.pages = shared.pages or [layer[tables[0]] for layer in shared.layers]
            return False, None

        def get_num_new_matched_tokens(self, request, computed):
            return (tokens, True) if shared.pages else (0, False)

        def update_state_after_alloc(self, request, blocks, tokens):
            assert not tokens, "it is given ranges alone"

        def update_state_after_alloc_for_range(self, request, blocks, assigned):
            own = slice(assigned.start_token // BLOCK, assigned.end_token // BLOCK)
            for layer, pages in zip(shared.layers, shared.pages, strict=True):
                layer[blocks.get_block_ids()[0][own]] = pages[own]
            shared.ranges.append((own.start, own.stop))
            shared.loaded.add(request.request_id)

        def build_connector_meta(self, output):
            return type("Empty", (base.KVConnectorMetadata,), {})()

        def get_finished(self, finished):
            loaded, shared.loaded = shared.loaded, set()
            return None, loaded

    sys.modules["peer"] = types.SimpleNamespace(Peer=Peer, shared=shared)


@pytest.mark.parametrize(
    ("order", "stored", "peer_has", "its_range"),
    [(1, 4, 10, (4, 10)), (-1, 10, 3, (0, 3))],
    ids=["the store has the front", "the store has the back"],
)
def test_each_loads_its_range(tmp_path, right_tokens, order, stored, peer_has, its_range):
    peer = {"kv_connector": "Peer", "kv_connector_module_path": "peer", "kv_role": "kv_both"}
    members = {"connectors": [connector_config(tmp_path, audit=0), peer][::order], "load_policy": "range_aware"}
    config = {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": members}
    with Engine(tiny_model(), kv_transfer_config=config, before=lambda: register_peer(peer_has * BLOCK)) as engine:
        engine.ask(with_parameters(PROMPT, max_offload_tokens=stored * BLOCK))
        engine.call(lambda llm: [llm.llm_engine.step() for _ in range(3)])
        engine.forget()
        answer = engine.ask(with_parameters(PROMPT, do_remote_prefill=True))
        assert outcome(answer) == (FULL_HIT, right_tokens)
        assert engine.call(lambda llm: sys.modules["peer"].shared.ranges) == [its_range]
