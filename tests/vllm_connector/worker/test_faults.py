"""A tier that is damaged, full, slow or hung costs a recompute and nothing else."""

import errno
import operator
import os
import shutil

import pytest

from tests.rig import BLOCK, Engine, random_tokens, tiny_model, wait_until
from tests.rig.engine import scheduler_of, to_vllm
from tests.tiers.faults import route_through_os
from tests.vllm_connector.support import (
    FULL_HIT,
    PROMPT,
    counters,
    flip_block,
    from_store,
    held_blocks,
    held_calls,
    hold_up,
    in_its_service,
    let_go,
    look_up_in_step,
    needs_rig_kernels,
    outcome,
    packs,
    uncached,
    worker_connector,
)

pytestmark = pytest.mark.engine

NO_RAM = {"ram_size": 0, "compression": "off"}


def shorten_shutdown(llm):
    from kvoffload_vllm import connector

    connector.SHUTDOWN_SECONDS = 0.5


def pack_at(store, depth):
    return next(path for header, path in packs(store) if header.depth == depth)


def cut_short(store):
    path = pack_at(store, 3)
    path.write_bytes(path.read_bytes()[:-1])


def swap(store):
    shutil.copyfile(pack_at(store, 6), pack_at(store, 3))


@pytest.mark.parametrize(
    ("damage", "sound"),
    [
        pytest.param(lambda store: flip_block(store, 4), 4, id="flipped"),
        pytest.param(lambda store: flip_block(store, 0), 0, id="the first flipped"),
        pytest.param(cut_short, 5, id="cut short"),
        pytest.param(lambda store: pack_at(store, 6).unlink(), 6, id="deleted"),
        pytest.param(swap, 3, id="swapped"),
    ],
)
def test_only_the_sound_head_is_served_and_the_next_save_heals(warm_store, right_tokens, damage, sound):
    with Engine(tiny_model(), warm_store, settings=NO_RAM) as engine:
        assert engine.ask(PROMPT).cached == FULL_HIT
        damage(warm_store)
        assert outcome(from_store(engine, PROMPT)) == (sound * BLOCK, right_tokens)
        assert outcome(from_store(engine, PROMPT)) == (FULL_HIT, right_tokens)
        assert engine.call(counters)["miss.damaged"] == 1


def test_a_failed_load_in_a_pool_with_no_room_for_a_second_does_not_stall(warm_store, right_tokens):
    flip_block(warm_store, 7)
    with Engine(tiny_model(), warm_store, num_gpu_blocks_override=14, max_model_len=400) as engine:
        answer, gave_up = engine.ask(PROMPT), engine.call(counters)["miss.gave_up"]
    assert outcome(answer) == (0 if gave_up else 7 * BLOCK, right_tokens)  # older releases find the room


def test_damage_in_a_store_that_cannot_be_repaired_does_not_loop(warm_store, right_tokens):
    flip_block(warm_store, 7)
    with Engine(tiny_model(), warm_store, settings={"mode": "read_only"}) as engine:
        assert [outcome(from_store(engine, PROMPT)) for _ in range(2)] == [(7 * BLOCK, right_tokens)] * 2


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(b"\xa5" * 9000)])
def test_hits_return_from_the_packs_when_the_index_is_lost(warm_store, right_tokens, harm):
    files = [path for path in (warm_store / "index").rglob("*") if path.is_file()]
    assert files
    for path in files:
        harm(path)
    with Engine(tiny_model(), warm_store) as engine:
        assert outcome(engine.ask(PROMPT)) == (FULL_HIT, right_tokens)


def test_a_full_disk_drops_the_save_and_serves_on(warm_store, right_tokens):
    def fill_disk():
        def write(*args):
            raise OSError(errno.ENOSPC, "No space left on device")

        route_through_os()
        os.pwritev = write

    other = random_tokens(100, seed=1)
    with Engine(tiny_model(), warm_store) as engine:
        engine.call(lambda llm: in_its_service(fill_disk))
        first = engine.ask(other)
        assert outcome(from_store(engine, other)) == (3 * BLOCK, first.tokens)  # from RAM
        assert outcome(engine.ask(PROMPT)) == (FULL_HIT, right_tokens)
        assert engine.call(counters)["dropped_saves.disk_full"] >= 1


def test_a_hung_read_is_a_miss_and_lands_nowhere_when_it_wakes(warm_store, right_tokens):
    other = random_tokens(len(PROMPT), seed=1)
    arguments = {"num_gpu_blocks_override": 14, "max_model_len": 400, "settings": NO_RAM | {"load_timeout": 0.5}}
    with Engine(tiny_model(), warm_store, **arguments) as engine:
        engine.call(hold_up, "os.preadv")
        assert outcome(engine.ask(PROMPT)) == (0, right_tokens)
        assert engine.call(counters)["miss.timeout"] == 1
        first = engine.ask(other)  # into the blocks that the load was given
        engine.call(let_go)
        assert outcome(engine.ask(other)) == (FULL_HIT, first.tokens)
        assert engine.call(held_blocks) == 0


def test_a_hung_index_is_a_miss_and_ram_serves_on(tmp_path, right_tokens):
    with Engine(tiny_model(), tmp_path) as engine:
        engine.call(hold_up, "kvoffload.tiers.disk.catalog.Catalog.read")
        assert outcome(engine.ask(PROMPT)) == (0, right_tokens)
        assert engine.call(counters)["miss.lookup_timeout"] >= 1
        engine.forget()
        assert engine.ask([*PROMPT, *random_tokens(3 * BLOCK, seed=1)]).cached == FULL_HIT
        engine.call(let_go)


def test_hung_writes_fill_a_bounded_queue_and_shutdown_returns(tmp_path):
    prompts = [random_tokens(len(PROMPT), seed) for seed in range(6)]
    right = uncached(tiny_model(), prompts)
    with Engine(tiny_model(), tmp_path, settings={"ram_size": 0, "staging_size": "2MiB"}) as engine:
        engine.call(hold_up, "os.pwritev")
        assert [answer.tokens for answer in engine.generate(prompts)] == right
        assert engine.call(counters)["dropped_saves.queue_full"] > 0
        assert engine.call(held_blocks) == 0
        engine.call(shorten_shutdown)
    assert packs(tmp_path) == []


def test_a_save_that_found_no_room_is_made_again_while_the_request_runs(tmp_path, right_tokens):
    def answer_slowly(llm):
        prompt, sampling, _ = to_vllm(PROMPT, 100)
        llm.llm_engine.add_request("0", prompt, sampling)
        llm.llm_engine.step()
        assert counters(llm)["dropped_saves.queue_full"] == 1
        let_go(llm)
        worker_connector().store.flush()
        assert counters(llm)["saved.blocks"] < 10
        wait_until(
            lambda: (llm.llm_engine.step(), worker_connector().store.flush(), counters(llm)["saved.blocks"] == 10)[2]
        )
        llm.llm_engine.abort_request(["0"])

    with Engine(tiny_model(), tmp_path, settings={"ram_size": 0, "staging_size": "1MiB"}) as engine:
        engine.call(hold_up, "os.pwritev")
        engine.call(look_up_in_step)
        engine.call(answer_slowly)
        assert outcome(from_store(engine, PROMPT)) == (FULL_HIT, right_tokens)


def test_an_abort_during_a_hung_load_frees_its_blocks_at_once(warm_store, right_tokens):
    def abort_while_loading(llm):
        prompt, sampling, _ = to_vllm(PROMPT, 8)
        llm.llm_engine.add_request("0", prompt, sampling)
        wait_until(lambda: llm.llm_engine.step() or held_calls())
        held = held_blocks(llm)
        llm.llm_engine.abort_request(["0"])
        llm.llm_engine.step()
        return held, held_blocks(llm), scheduler_of(llm).has_requests()

    with Engine(tiny_model(), warm_store, settings=NO_RAM | {"load_timeout": "1h"}) as engine:
        engine.call(hold_up, "os.preadv")
        assert engine.call(abort_while_loading) == (10, 0, False)
        engine.call(let_go)
        assert outcome(engine.ask(PROMPT)) == (FULL_HIT, right_tokens)


def test_a_copy_that_raises_fails_no_request(warm_store, right_tokens):
    def break_copies(llm):
        from kvoffload.transfer.on_device import OnDevice
        from kvoffload.transfer.on_host import OnHost

        def fail(*args, **kwargs):
            raise RuntimeError("the device said no")

        OnHost.save = OnHost.load = OnDevice.save = OnDevice.load = fail

    with Engine(tiny_model(), warm_store) as engine:
        engine.call(break_copies)
        assert outcome(engine.ask(PROMPT)) == (0, right_tokens)
        assert engine.ask(random_tokens(100, seed=1)).cached == 0
        counts = engine.call(counters)
        assert counts["errors.load"] and counts["dropped_saves.error"]


@pytest.mark.parametrize(
    ("owner", "method", "hit"), [("_running._saving", "of_running", FULL_HIT), ("_loading", "begin", 0)]
)
def test_a_fault_in_the_scheduler_side_turns_the_cache_off_and_nothing_else(
    warm_store, right_tokens, owner, method, hit
):
    def break_planning(llm):
        setattr(operator.attrgetter(owner)(scheduler_of(llm).connector.scheduler), method, None)

    with Engine(tiny_model(), warm_store) as engine:
        engine.call(break_planning)
        assert [outcome(from_store(engine, PROMPT)) for _ in range(2)] == [(hit, right_tokens), (0, right_tokens)]
        assert engine.call(counters)["errors.scheduler"] == engine.log.count("serves uncached") == 1
        assert engine.call(lambda llm: scheduler_of(llm).connector._tap._gauges["stopped.error"]) == 1
        assert engine.call(held_blocks) == 0


@needs_rig_kernels
@pytest.mark.parametrize("saves_on_the_way_out", [False, True])
def test_nothing_is_saved_from_a_forward_pass_that_raised_or_on_top_of_it(tmp_path, saves_on_the_way_out):
    def fail_once(llm):
        from tests.rig import kernels

        def run_out_of_memory(*unused, **options):
            kernels.scaled_dot_product_attention = attend
            try:
                raise MemoryError
            finally:
                if saves_on_the_way_out:  # as the older model runner does by itself
                    worker_connector().wait_for_save()

        # A hook on the model would itself stop the cache.
        attend, kernels.scaled_dot_product_attention = kernels.scaled_dot_product_attention, run_out_of_memory
        look_up_in_step(llm)
        llm.llm_engine.add_request("0", *to_vllm(PROMPT, 1)[:2])
        with pytest.raises(MemoryError):
            llm.llm_engine.step()
        llm.llm_engine.abort_request(["0"])

    with Engine(tiny_model(), tmp_path) as engine:
        engine.ask(random_tokens(BLOCK + 1, seed=1))
        engine.call(fail_once)
        assert engine.ask(PROMPT + PROMPT).cached == FULL_HIT, "vLLM's own cache serves the blocks that it never filled"
        assert engine.call(counters)["bypass.step_failed"] > 0
    assert [header.blocks for header, _ in packs(tmp_path)] == [1]
