"""A prefiller and a decoder, each with vLLM's NixlConnector beside ours. NIXL moves the KV over TCP on loopback."""

import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from tests.docs.pages import examples
from tests.rig import BLOCK, Engine, Prompt, random_tokens, tiny_model, wait_until
from tests.rig.engine import generate, scheduler_of, to_vllm
from tests.rig.server import free_port
from tests.vllm_connector.support import FULL_HIT, PROMPT, needs_rig_kernels, outcome, packs, uncached

pytestmark = [pytest.mark.engine, needs_rig_kernels]

LOOPBACK = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo", "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}


def register_subclass():
    """As Dynamo's, it gives every member the handshake of NIXL alone."""
    import sys
    import types

    from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

    class PdConnector(MultiConnector):
        def get_handshake_metadata(self):
            (nixl,) = (it for it in self._connectors if "Nixl" in type(it).__name__)
            return nixl.get_handshake_metadata()

    sys.modules["pd_connector"] = types.SimpleNamespace(PdConnector=PdConnector)


SUBCLASS = {"kv_connector": "PdConnector", "kv_connector_module_path": "pd_connector"}


def engine_with(store, role, order=1, outer=None):
    """By the manual's recipe."""
    (recipe,) = examples("docs/deployments.md", "json", {"/var/cache/kv": store, "kv_producer": role})
    config = json.loads(recipe) | (outer or {})
    ours, nixl = members = config["kv_connector_extra_config"]["connectors"]
    ours["kv_connector_extra_config"]["load"], nixl["kv_buffer_device"] = "always", "cpu"
    members[:] = members[::order]
    env = LOOPBACK | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
    return Engine(tiny_model(), kv_transfer_config=config, env=env, companions=("nixl",), before=register_subclass)


def with_parameters(tokens, parameters):
    return Prompt(tokens, sampling={"extra_args": {"kv_transfer_params": parameters}})


def prefill(llm, tokens):
    inputs, sampling, _ = to_vllm(with_parameters(tokens, {"do_remote_decode": True}), 1)
    (output,) = llm.generate(inputs, sampling, use_tqdm=False)
    return output.num_cached_tokens, output.kv_transfer_params


def decode(llm, prompt):
    """A decoder's reply counts the prefiller's hit, so its own work is counted here."""
    scheduler = scheduler_of(llm)
    with mock.patch.object(scheduler, "update_from_output", wraps=scheduler.update_from_output) as steps:
        (answer,) = generate(llm, [prompt], 2 * BLOCK)
    return sum(call.args[0].total_num_scheduled_tokens for call in steps.call_args_list), answer.tokens


def ask_through(prefiller, decoder, tokens):
    """As a P/D proxy does. Return the prefiller's hit, and the tokens that the decoder computes and answers."""
    hit, parameters = prefiller.call(prefill, tokens)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(decoder.call, decode, with_parameters(tokens, parameters))
        while not answer.done():  # over TCP, the prefiller must step for its blocks to be read
            prefiller.call(lambda llm: llm.llm_engine.step())
    return hit, *answer.result()


def our_counts(llm):
    (ours,) = (it for it in scheduler_of(llm).connector._connectors if hasattr(it, "store"))
    return ours.store.counters.snapshot()


def blocks_in(store):
    return sum(header.blocks for header, _ in packs(store))


@pytest.mark.parametrize(
    ("order", "outer"), [(1, None), (-1, None), (1, SUBCLASS)], ids=["ours-first", "nixl-first", "subclass"]
)
def test_the_prefiller_hits_and_the_decoder_takes_all_of_its_kv(tmp_path, order, outer):
    stores, short = (tmp_path / "prefiller", tmp_path / "decoder"), PROMPT[: 2 * BLOCK + 1]
    (right,) = uncached(tiny_model(), [PROMPT], 2 * BLOCK)
    with (
        engine_with(stores[0], "kv_producer", order, outer) as prefiller,
        engine_with(stores[1], "kv_consumer", order, outer) as decoder,
    ):
        decoder.ask(short, 1)
        for hit in (0, FULL_HIT):
            decoder.forget()
            prefiller.call(lambda llm: [llm.llm_engine.step() for _ in range(5)])
            prefiller.forget()
            assert ask_through(prefiller, decoder, PROMPT) == (hit, 2 * BLOCK, right)
        counts = decoder.call(our_counts)
        assert (counts["bypass.remote_prefill"], counts["bypass.foreign_prefix"]) == (2, 2)

        # Nor is anything saved on top of received KV that the decoder's own cache still has.
        assert decoder.ask(PROMPT + random_tokens(2 * BLOCK, seed=1), 1).cached == FULL_HIT
        decoder.forget()
        assert decoder.ask(PROMPT, 1).cached == 2 * BLOCK  # and what it computes itself now is saved
    assert [blocks_in(store) for store in stores] == [10, 10]


def test_a_decoder_whose_prefiller_has_gone_loads_its_own_hit(tmp_path, right_tokens):
    with engine_with(tmp_path, "kv_producer") as prefiller:
        _, parameters = prefiller.call(prefill, PROMPT)
    with engine_with(tmp_path, "kv_consumer") as decoder:
        computed, tokens = decoder.call(decode, with_parameters(PROMPT, parameters))
    assert (computed, tokens[:8]) == (len(PROMPT) - FULL_HIT + 2 * BLOCK - 1, right_tokens)


def test_an_earlier_turn_that_a_decoder_offers_gives_way_to_a_longer_hit(tmp_path):
    def our_offer(llm, offered):
        parameters = {"do_remote_decode": True, "remote_block_ids": [[1]], "remote_num_tokens": offered}
        llm.llm_engine.add_request(str(offered), *to_vllm(with_parameters(PROMPT, parameters), 1)[:2])
        scheduler = scheduler_of(llm)
        (*_, request), ours = scheduler.requests.values(), scheduler.connector._connectors[0]
        return wait_until(lambda: (offer := ours.get_num_new_matched_tokens(request, 0))[0] is not None and offer)

    with engine_with(tmp_path, "kv_producer") as prefiller:
        prefiller.ask(PROMPT)
        wait_until(lambda: blocks_in(tmp_path) == 10)
        assert prefiller.call(our_offer, 4 * BLOCK) == (FULL_HIT, True)
        assert prefiller.call(our_offer, FULL_HIT + 5) == (0, False)


def test_alone_the_connector_serves_a_request_that_names_a_prefiller(warm_store, right_tokens):
    with Engine(tiny_model(), warm_store) as engine:
        assert outcome(engine.ask(with_parameters(PROMPT, {"do_remote_prefill": True}))) == (FULL_HIT, right_tokens)
