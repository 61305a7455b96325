"""A real engine through the production copy path, on the simulated GPU. Its pages have 64 KiB, as an 8B model's do."""

import pytest

from benchmarks.gpu_pace import BLOCK as PACED_BLOCK
from benchmarks.gpu_pace import paced_engine
from benchmarks.traffic import forget
from tests.rig import random_tokens, tiny_model
from tests.simulated_gpu.device import Traits
from tests.simulated_gpu.engine import device_counts, peer_config, simulated_engine
from tests.vllm_connector.fast_path import fallback_of
from tests.vllm_connector.support import needs_rig_kernels, outcome, settle, uncached

pytestmark = [pytest.mark.engine, needs_rig_kernels]

BLOCK, LAYERS, BLOCK_BYTES = 128, 4, 4 * 65536
PROMPTS = [random_tokens(7 * BLOCK + 5, seed) for seed in range(3)]
# A block crosses the bus in 20 ms, so that a step which did not wait for a copy would get ahead of it.
SLOW = {"traits": Traits(scale=4096, pin_rate=1e15), "block_size": BLOCK, "max_model_len": 8 * BLOCK}
SMALL = {"ram_size": "16MiB", "staging_size": "16MiB"}


@pytest.fixture(scope="module")
def right():
    return uncached(tiny_model(), PROMPTS, block_size=BLOCK)


def tighten():
    """Staging holds two blocks, and a load is reported as soon as its copies are queued."""
    import functools

    from kvoffload.transfer.copier import Copier
    from kvoffload_vllm.worker import loading

    Copier.__init__ = functools.partialmethod(Copier.__init__, staging_bytes=3 * BLOCK_BYTES)
    loading.EARLY_SECONDS = 10


def test_hits_after_a_restart_come_straight_into_the_pages_and_give_the_same_tokens(tmp_path, right):
    # The pool holds one prompt, so each takes the blocks that the last one's save is still reading.
    arguments = SLOW | {"before": tighten, "num_gpu_blocks_override": 9, "settings": SMALL}
    with simulated_engine(tiny_model(), tmp_path, **arguments) as engine:
        assert [outcome(it) for it in engine.generate(PROMPTS, 1)] == [(0, tokens[:1]) for tokens in right]
        assert engine.call(device_counts)["compute_waited"], "the saves were not in the way"
    with simulated_engine(tiny_model(), tmp_path, **arguments) as engine:
        before = engine.call(device_counts)
        for _tier in ("disk, or RAM", "RAM"):
            assert [outcome(engine.ask(prompt)) for prompt in PROMPTS] == [(7 * BLOCK, tokens) for tokens in right]
            engine.call(forget)
        counts = engine.call(device_counts) - before
        assert fallback_of(engine) is None
    assert counts["to_device_bytes"] == counts["pieces"] * 65536 == 2 * 3 * 7 * BLOCK_BYTES
    assert counts["compute_waited"], "no load was reported early"
    assert not counts["refusals"] + counts["stray_calls"]


def test_vllms_own_offloading_runs_on_the_same_device(right):
    with simulated_engine(tiny_model(), kv_transfer_config=peer_config(16 << 20), **SLOW) as engine:
        engine.ask(PROMPTS[0])
        engine.call(forget)
        assert outcome(engine.ask(PROMPTS[0])) == (7 * BLOCK, right[0])
        counts = engine.call(device_counts)
    assert counts["to_device_bytes"] == counts["to_host_bytes"] == 7 * BLOCK_BYTES


def test_full_steps_of_an_8b_model_wait_for_no_save_and_do_not_make_ram_look_slow(tmp_path):
    """Each hit's copy waits 270 ms for the step in flight, and computing it would take 60."""

    def hits_behind_full_steps(llm):
        from tests.rig.engine import to_vllm

        engine, cached = llm.llm_engine, {}
        for number, prompt in enumerate(stored):
            engine.add_request(f"long {number}", *to_vllm(random_tokens(8000, 100 + number), 2)[:2])
            outputs = engine.step()
            engine.add_request(f"hit {number}", *to_vllm([*prompt, 1], 1)[:2])
            while engine.has_unfinished_requests():
                outputs += engine.step()
            cached |= {output.request_id: output.num_cached_tokens for output in outputs}
        return [cached[f"hit {number}"] for number in range(len(stored))]

    stored = [random_tokens(128 * PACED_BLOCK, seed) for seed in range(6)]
    with paced_engine(tmp_path, settings={"ram_size": "160MiB", "disk_size": 0, "audit": "0"}) as engine:
        before = engine.call(device_counts)
        engine.generate(stored, 8)
        engine.call(settle)
        counts = engine.call(device_counts) - before
        assert counts["to_host_bytes"] == 6 * 2048 * 2048 and not counts["compute_waited"]
        engine.call(forget)
        assert engine.call(hits_behind_full_steps) == [2048] * 6
