"""A real engine loads, declines and prefetches as the cost model says. Slow reads here are far slower than any step."""

import time

import pytest

from tests.rig import BLOCK, Engine, random_tokens, tiny_model, wait_until
from tests.rig.engine import scheduler_of, to_vllm
from tests.rig.service import this_service
from tests.tiers.kit import cli_json, entries, run_cli
from tests.vllm_connector.support import (
    clear_ram,
    counters,
    from_store,
    held_blocks,
    held_calls,
    hold_up,
    in_its_service,
    let_go,
    outcome,
    settle,
    uncached,
)

pytestmark = pytest.mark.engine

HIT = 30 * BLOCK
PROMPTS = [random_tokens(HIT + 9, seed) for seed in range(8)]
AUTO = {"load": "auto", "ram_size": 0, "compression": "off", "load_timeout": "1h"}
SLOW_SECONDS = 1.0


@pytest.fixture(scope="module")
def right():
    return uncached(tiny_model(), PROMPTS, max_tokens=2)


def stored(folder, prompts=PROMPTS, **settings):
    with Engine(tiny_model(), folder, settings=settings) as engine:
        for prompt in prompts:
            engine.ask(prompt, 2)
    return folder


def model_of(llm):
    return scheduler_of(llm).connector.scheduler._model


def believe(llm, **seconds):
    """Make the model hold that a hit takes this long from each tier, and computing it a second."""
    model = model_of(llm)
    for _ in range(6):
        model.prefill.add(0, 0, 0.01)
        model.prefill.add(HIT, HIT**2 / 2, 1.0)
        for tier, each in seconds.items():
            model.tiers[tier].add(HIT * 2048, each)
    model.prefill.add = lambda *step: None


def test_a_slow_disk_is_declined_and_measured_by_reads_that_nobody_waits_for_until_it_recovers(tmp_path, right):
    with Engine(tiny_model(), stored(tmp_path), settings=AUTO) as engine:
        engine.call(hold_up, "os.preadv", seconds=SLOW_SECONDS)
        answers = [outcome(from_store(engine, prompt, 2)) for prompt in PROMPTS[:5]]
        assert answers == list(zip([HIT] * 3 + [0] * 2, right, strict=False))
        counts = engine.call(counters)
        assert counts["miss.slow_tier"] == counts["declined_loads.disk"] == 2
        engine.call(let_go)
        wait_until(lambda: outcome(from_store(engine, PROMPTS[5], 2)) == (HIT, right[5]))


def test_load_always_overrides_the_model(tmp_path, right):
    with Engine(tiny_model(), stored(tmp_path, PROMPTS[:1]), settings=AUTO | {"load": "always"}) as engine:
        engine.call(believe, disk=100)
        assert outcome(engine.ask(PROMPTS[0], 2)) == (HIT, right[0])


def test_a_load_from_a_disk_that_has_just_hung_is_given_up_long_before_its_timeout(tmp_path, right):
    with Engine(tiny_model(), stored(tmp_path, PROMPTS[:2]), settings=AUTO) as engine:
        engine.call(believe, disk=0.01)
        engine.call(hold_up, "os.preadv")
        assert [outcome(engine.ask(prompt, 2)) for prompt in PROMPTS[:2]] == [(0, right[0]), (0, right[1])]
        assert (engine.call(counters)["miss.slow_tier"], engine.call(held_blocks)) == (2, 0)
        engine.call(let_go)


def test_the_part_in_ram_is_loaded_and_the_declined_rest_joins_it_there(tmp_path, right):
    with Engine(tiny_model(), stored(tmp_path, PROMPTS[:1]), settings=AUTO | {"ram_size": "64MiB"}) as engine:
        wait_until(lambda: engine.call(counters)["bytes.preloaded"])
        engine.call(clear_ram)
        assert engine.ask(PROMPTS[0][: 20 * BLOCK + 1], 1).cached == 20 * BLOCK
        engine.call(believe, disk=100)
        assert [outcome(from_store(engine, PROMPTS[0], 2)) for _ in range(2)] == [
            (20 * BLOCK, right[0]),
            (HIT, right[0]),
        ]
        assert engine.call(counters)["declined_loads.disk"] == 1


def test_a_declined_hit_in_the_shared_tier_is_saved_on_this_node(tmp_path, right):
    (tmp_path / "shared").mkdir()
    shared = {"shared": f"file://{tmp_path}/shared"}
    stored(tmp_path / "first", PROMPTS[:1], **shared)
    with Engine(tiny_model(), tmp_path / "second", settings=AUTO | shared) as engine:
        engine.call(believe, shared=100)
        engine.call(lambda llm: setattr(model_of(llm), "take_trial", lambda tier: False))
        assert [outcome(from_store(engine, PROMPTS[0], 2)) for _ in range(2)] == [(0, right[0]), (HIT, right[0])]
        counts = engine.call(counters)
    assert (counts["declined_loads.shared"], counts["hit_tokens.disk"]) == (1, HIT)
    assert sum(entry.blocks for entry in entries(tmp_path / "second")) == HIT // BLOCK


def test_a_busy_engine_takes_a_load_that_an_idle_one_declines(tmp_path, right):
    with Engine(tiny_model(), stored(tmp_path, PROMPTS[:2]), settings=AUTO) as engine:
        engine.call(believe, disk=2)
        engine.call(lambda llm: setattr(model_of(llm), "add_sample", lambda sample: None))
        assert outcome(engine.ask(PROMPTS[0], 2)) == (0, right[0])
        assert outcome(engine.generate([*PROMPTS[2:5], PROMPTS[1], *PROMPTS[5:]], 2)[3]) == (HIT, right[1])


def test_an_engine_that_only_ever_hits_computes_a_little_to_learn_its_speed(tmp_path, right):
    (stored(tmp_path) / "speeds.json").unlink()
    with Engine(tiny_model(), tmp_path, settings=AUTO) as engine:
        engine.call(hold_up, "os.preadv", seconds=SLOW_SECONDS)
        assert [from_store(engine, prompt, 2).tokens for prompt in PROMPTS[:7]] == right[:7]
        assert engine.call(lambda llm: model_of(llm).prefill.is_own) and engine.call(counters)["miss.slow_tier"]
        engine.call(let_go)


def queue_behind_a_long_answer(llm, prompt):
    wait_until(lambda: counters(llm)["bytes.preloaded"])
    clear_ram(llm)
    llm.llm_engine.add_request("first", *to_vllm([1, 2, 3], 2000)[:2])
    llm.llm_engine.add_request("second", *to_vllm(prompt, 2)[:2])


def test_a_queued_request_is_prefetched_while_it_holds_no_blocks(tmp_path, right):
    def run(llm):
        queue_behind_a_long_answer(llm, PROMPTS[0])
        wait_until(lambda: (llm.llm_engine.step(), counters(llm)["bytes.prefetched"] == HIT * 2048)[1])
        held, read = held_blocks(llm), counters(llm)["bytes.read"]
        llm.llm_engine.abort_request(["first"])
        while not (outputs := [output for output in llm.llm_engine.step() if output.finished]):
            pass
        return held, counters(llm)["bytes.read"] - read, outputs[0].num_cached_tokens, outputs[0].outputs[0].token_ids

    with Engine(tiny_model(), stored(tmp_path, PROMPTS[:1]), max_num_seqs=1) as engine:
        held, *rest = engine.call(run)
        assert held < 10 and rest == [0, HIT, right[0]]
        assert engine.call(counters)["prefill_saved_us.disk"] > 0, "the disk is what saved the time"


def test_an_abort_stops_the_prefetch(tmp_path):
    def run(llm):
        wait_until(lambda: counters(llm)["bytes.preloaded"])
        hold_up(llm, "os.preadv")
        queue_behind_a_long_answer(llm, PROMPTS[0])
        wait_until(lambda: (llm.llm_engine.step(), held_calls())[1])
        llm.llm_engine.abort_request(["second"])
        llm.llm_engine.step()
        wait_until(lambda: not in_its_service(lambda: len(this_service().core.fetcher._queues)))
        let_go(llm)
        llm.llm_engine.abort_request(["first"])
        settle(llm)
        time.sleep(0.1)
        return counters(llm)["bytes.prefetched"], scheduler_of(llm).connector.scheduler._loading.prefetching._held_bytes

    with Engine(tiny_model(), stored(tmp_path, PROMPTS[:1]), max_num_seqs=1) as engine:
        assert engine.call(run) == (0, 0)


def test_the_time_saved_and_the_speeds_reach_stats_after_a_restart(tmp_path):
    with Engine(tiny_model(), stored(tmp_path, PROMPTS[:3]), settings={"ram_size": 0}) as engine:
        engine.call(believe)
        assert engine.ask(PROMPTS[0]).cached == HIT
    stats = cli_json("stats", "--store", tmp_path)
    assert 0 < stats["time_saved_seconds"]["disk"] < 1 and stats["time_saved_seconds"]["ram"] == 0
    assert stats["speeds"][0]["break_even"] == pytest.approx(HIT, rel=0.2) and stats["speeds"][0]["tiers"]["disk"] > 0
    table, text = (run_cli("stats", "--store", tmp_path, *flags).stdout for flags in ([], ["--prometheus"]))
    assert "Time saved" in table and "break-even" in table and "_us" not in table
    assert f'tier="disk"}} {stats["time_saved_seconds"]["disk"]}' in text
