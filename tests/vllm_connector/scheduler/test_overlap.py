"""A real engine computes a prompt's front while its back is read, and answers as an engine with no cache does.

The engine is told where to meet the tier, and the tier gets there first, so that no test depends on timing.
"""

import functools
import time
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from kvoffload.connector.meeting import Meeting, best_meeting
from kvoffload.policy.speeds import PrefillSpeed, TierSpeed
from kvoffload.service import protocol
from tests.rig import BLOCK, Engine, Prompt, random_tokens, tiny_adapter, tiny_model, variations, wait_until
from tests.rig.engine import scheduler_of, to_answer, to_vllm
from tests.rig.service import in_service, this_service
from tests.simulated_gpu.engine import simulated_engine
from tests.tiers.kit import entries, purge_tenant
from tests.vllm_connector.support import (
    counters,
    flip_block,
    held_blocks,
    hold_up,
    let_go,
    needs_036,
    needs_rig_kernels,
    outcome,
    uncached,
)

pytestmark = [pytest.mark.engine, needs_036, needs_rig_kernels]

BLOCKS, FRONT_BLOCKS = 20, 7
HIT, FRONT = BLOCKS * BLOCK, FRONT_BLOCKS * BLOCK
BACK = HIT - FRONT
TOKENS = [random_tokens(HIT + 9, seed) for seed in range(3)]
AUTO = {"load": "auto", "ram_size": "64MiB", "compression": "off", "load_timeout": "1h", "audit": 0}
STEPS = {"max_num_batched_tokens": 160, "disable_log_stats": False}  # so that the front takes two


def as_on_a_gpu():
    variations.async_scheduling()
    variations.gpu_connector_calls()


def side_of(llm):
    return scheduler_of(llm).connector.scheduler


def counts(llm):
    return scheduler_of(llm).connector.store.counters.snapshot()


def leave_only_on_disk(llm):
    while scheduler_of(llm).has_requests():
        llm.llm_engine.step()
    store = scheduler_of(llm).connector.store
    store._membership.connection.ask(lambda number: protocol.ListNamespaces(number, "none"), 10)
    in_service(store.service.pid, _empty_ram)
    assert llm.reset_prefix_cache()
    store.counters.before = counts(llm)


def _empty_ram():
    core = this_service().core
    core.preload.wait(60)
    core.flush(60)
    wait_until(lambda: not core.fetcher._queues)
    core.ram.clear()


def new_counts(llm):
    return counts(llm) - scheduler_of(llm).connector.store.counters.before


def believe_in_a_tier_as_fast_as_prefill(llm, seconds=10.0):
    model = side_of(llm)._model
    model.prefill, model.tiers = PrefillSpeed(), {tier: TierSpeed(HIT * 2048) for tier in model.tiers}
    for _ in range(6):
        model.prefill.add(0, 0, seconds / 1000)
        model.prefill.add(HIT, HIT**2 / 2, seconds)
        for tier in ("disk", "shared"):
            model.tiers[tier].add(HIT * 2048, seconds)
    model.prefill.add = model.add_sample = model.note_late = lambda *measured: None
    model.take_trial = lambda tier: False


def meet_at(llm, block, *, awaits_tier=True):
    """With None, the cost model decides."""
    from kvoffload_vllm.scheduler import choosing

    def fixed(model, race):
        meeting = max(block, race.position)
        if awaits_tier and race.pace != 1:  # the request runs, so its prefetch has been ordered
            wait_until(lambda: race.back(meeting).tier == "ram")
        return Meeting(meeting if meeting < race.stop - 1 else race.stop, 0.0)

    choosing.best_meeting = best_meeting if block is None else fixed


def prepare(llm, block=FRONT_BLOCKS, **options):
    if "add_sample" not in vars(side_of(llm)._model):
        believe_in_a_tier_as_fast_as_prefill(llm)
    meet_at(llm, block, **options)
    leave_only_on_disk(llm)


def add(llm, name, prompt, max_tokens=8):
    inputs, sampling, adapter = to_vllm(prompt, max_tokens)
    llm.llm_engine.add_request(name, inputs, sampling, lora_request=adapter)
    return next(it for it in scheduler_of(llm).requests.values() if it.request_id.startswith(name))


def step_until(llm, condition):
    """Return the answers that were finished on the way."""
    answers, deadline = {}, time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        answers |= {it.request_id: to_answer(it) for it in llm.llm_engine.step() if it.finished}
    return answers


def finish(llm):
    answers = step_until(llm, lambda: not llm.llm_engine.has_unfinished_requests())
    step_until(llm, lambda: not scheduler_of(llm).has_requests())
    assert (held_blocks(llm), side_of(llm)._loading.prefetching._held_bytes, counts(llm)["errors.scheduler"]) == (
        0,
        0,
        0,
    )
    return {name: outcome(answer) for name, answer in answers.items()}


def is_parked(request):
    return request.status.name == "WAITING_FOR_REMOTE_KVS"


def vllm_counter(llm, name):
    return sum(it.value for it in llm.get_metrics() if it.name == f"vllm:{name}")


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    adapters = [(name, tiny_adapter(folder / name, seed)) for seed, name in enumerate(["foo", "bar"])]
    return {
        "plain": TOKENS[0],
        "foo": Prompt(TOKENS[0], lora=adapters[0]),
        "bar": Prompt(TOKENS[1][:40], lora=adapters[1]),
        "salted": Prompt(TOKENS[1], salt="acme"),
        "other": TOKENS[2],
    }


@pytest.fixture(scope="module")
def right(prompts):
    return dict(zip(prompts, uncached(tiny_model(), prompts.values(), enable_lora=True), strict=True))


@pytest.fixture(scope="module")
def shared_engine(tmp_path_factory, prompts):
    store, options = tmp_path_factory.mktemp("overlap"), {"enable_lora": True, "max_loras": 1, "max_num_seqs": 2}
    with Engine(tiny_model(), store, settings=AUTO, before=as_on_a_gpu, **STEPS, **options) as engine:
        for prompt in prompts.values():
            engine.ask(prompt, 1)
        engine.store = store
        yield engine


@pytest.fixture
def engine(shared_engine):
    shared_engine.call(prepare)
    return shared_engine


@pytest.mark.parametrize("name", ["plain", "foo"])
def test_the_front_is_computed_and_the_back_loaded_and_every_count_says_so(engine, prompts, right, name):
    names = ("num_preemptions", "prefix_cache_queries", "prefix_cache_hits", "external_prefix_cache_hits")

    def run(llm):
        before, read = [vllm_counter(llm, it) for it in names], counters(llm)["bytes.read"]
        request = add(llm, "a", prompts[name])
        answers = finish(llm)
        moved = [vllm_counter(llm, it) - earlier for it, earlier in zip(names, before, strict=True)]
        return answers, moved, request.num_preemptions, counters(llm)["bytes.read"] - read

    answers, moved, preemptions, read = engine.call(run)
    assert (answers, moved, preemptions) == ({"a": (BACK, right[name])}, [0, HIT + 9, 0, BACK], 0)
    assert BACK * 2048 <= read < HIT * 2048
    counted = engine.call(new_counts)
    assert [counted[it] for it in ("overlapped_loads.disk", "requests.hit", "requests.miss")] == [1, 1, 0]
    assert (counted["prompt_tokens.looked_up"], counted["miss.slow_tier"]) == (HIT, 0)
    assert counted["prefill_saved_us.disk"] == pytest.approx(10e6 * BACK / HIT, rel=0.2)
    assert not counted["prefill_saved_us.ram"]


def test_the_cost_model_meets_a_tier_as_fast_as_prefill_in_the_middle(engine, right):
    def run(llm):
        meet_at(llm, None)
        request = add(llm, "a", TOKENS[0])
        step_until(llm, lambda: request.num_computed_tokens)
        return side_of(llm)._requests[request.request_id].attempt.overlap.meets_at, finish(llm)["a"][1]

    assert engine.call(run) == (pytest.approx(HIT / 2, abs=2 * BLOCK), right["plain"])


def test_what_ram_has_is_loaded_before_the_front_is_computed(engine, right):
    def run(llm):
        meet_at(llm, BLOCKS)
        add(llm, "head", TOKENS[0][: 3 * BLOCK + 1], 1)
        finish(llm)
        assert llm.reset_prefix_cache()
        meet_at(llm, FRONT_BLOCKS)
        add(llm, "a", TOKENS[0])
        return finish(llm)["a"]

    assert engine.call(run) == (3 * BLOCK + BACK, right["plain"])


@pytest.mark.parametrize("moment", ["front", "parked", "loaded"])
def test_an_abort_frees_all_that_the_request_held(engine, right, moment):
    def run(llm):
        request = add(llm, "a", TOKENS[0])
        step_until(llm, lambda: request.num_computed_tokens if moment == "front" else is_parked(request))
        if moment == "loaded":
            step_until(llm, lambda: not scheduler_of(llm)._kv_transfer_req_ids)
        llm.llm_engine.abort_request(["a"])
        finish(llm)
        add(llm, "b", TOKENS[0])
        return finish(llm)["b"][1]

    assert engine.call(run) == right["plain"]


def test_the_request_keeps_its_seat_and_its_adapters_and_goes_before_a_later_prompt(engine, prompts, right):
    def run(llm):
        first = add(llm, "a", prompts["foo"])
        step_until(llm, lambda: is_parked(first))
        later = [add(llm, "b", prompts["bar"]), *(add(llm, it, random_tokens(2000, it), 1) for it in "cd")]
        step_until(llm, lambda: first.num_output_tokens)
        return [it.num_computed_tokens for it in later], scheduler_of(llm).running[0] is first, finish(llm)

    (adapter, long, seatless), is_first, answers = engine.call(run)
    assert (adapter, seatless, is_first) == (0, 0, True) and long < 2000
    assert (answers["a"], answers["b"][1]) == ((BACK, right["foo"]), right["bar"])


def test_a_request_with_the_same_prompt_waits_and_reads_nothing(engine, right):
    def run(llm):
        add(llm, "a", TOKENS[0]), add(llm, "b", TOKENS[0])
        return finish(llm)

    assert engine.call(run) == {"a": (BACK, right["plain"]), "b": (HIT, right["plain"])}
    assert engine.call(new_counts)["overlapped_loads.disk"] == 1


def test_an_audit_compares_the_last_block_of_the_back(engine, right):
    def run(llm):
        auditor = side_of(llm)._auditing.auditor
        auditor._share, share = lambda: 1.0, auditor._share
        hand_overs = side_of(llm)._hand_overs
        with mock.patch.object(hand_overs, "has_room", wraps=hand_overs.has_room) as has_room:
            add(llm, "a", TOKENS[0])
            answer, auditor._share = finish(llm)["a"], share
        assert has_room.call_args.args[1] == HIT - BLOCK, "a load that ends earlier may need more of a window"
        return answer

    assert engine.call(run) == (BACK - BLOCK, right["plain"])
    assert engine.call(new_counts)["audits.passed"] == 1


def test_the_back_waits_for_late_copies_and_a_paused_engine_is_not_asked_for_its_weights(engine, right):
    def run(llm):
        from vllm.v1.core.sched.interface import PauseState

        overlapping, scheduler = side_of(llm)._overlapping, scheduler_of(llm)
        with mock.patch.object(overlapping, "_must_wait", return_value=True) as must_wait:
            request = add(llm, "a", TOKENS[0])
            step_until(llm, lambda: must_wait.call_count > 2)
        assert not is_parked(request) and must_wait.call_args.args[1:] == (FRONT, BACK)
        with mock.patch.object(overlapping, "_follow_model") as follow_model:
            scheduler.set_pause_state(PauseState.PAUSED_ALL)
            scheduler.schedule()
            scheduler.set_pause_state(PauseState.UNPAUSED)
        assert not follow_model.called
        return finish(llm)["a"]

    assert engine.call(run) == (BACK, right["plain"])


@pytest.mark.parametrize("moment", ["front", "loaded"])
def test_a_reset_that_preempts_the_request_changes_no_token(engine, right, moment):
    def run(llm):
        request = add(llm, "a", TOKENS[0])
        step_until(llm, lambda: request.num_computed_tokens if moment == "front" else request.num_output_tokens)
        assert llm.reset_prefix_cache(reset_running_requests=True)
        return finish(llm)["a"][1], request.num_preemptions

    assert engine.call(run) == (right["plain"], 1)
    assert engine.call(new_counts)["overlapped_loads.disk"]


def test_nothing_is_loaded_after_a_purge_amid_the_front(engine, prompts, right):
    def start(llm):
        request = add(llm, "a", prompts["salted"])
        step_until(llm, lambda: request.num_computed_tokens)

    engine.call(prepare, awaits_tier=False)
    engine.call(start)
    purge_tenant(engine.store, "acme")
    assert engine.call(finish) == {"a": (0, right["salted"])}


def test_after_damage_in_the_back_the_front_is_kept_and_counts_as_computed(engine, right):
    engine.call(prepare, awaits_tier=False)
    flip_block(engine.store, BLOCKS - 1)
    assert outcome(engine.ask(TOKENS[2])) == (BACK - BLOCK, right["other"])
    assert engine.call(new_counts)["overlapped_loads.disk"] >= 1 and engine.call(counters)["errors.damaged_packs"]


def test_a_tier_that_hangs_is_overtaken(engine, right):
    """This comes last, since the service's reads stay routed through Python."""

    def run(llm):
        hold_up(llm, "os.preadv")
        meet_at(llm, None)
        believe_in_a_tier_as_fast_as_prefill(llm, 0.1)
        request = add(llm, "a", TOKENS[0])
        step_until(llm, lambda: request.num_computed_tokens)
        assert side_of(llm)._requests[request.request_id].attempt.overlap
        time.sleep(1)
        answers = finish(llm)
        let_go(llm)
        return answers

    assert engine.call(run) == {"a": (0, right["plain"])}
    counted = engine.call(new_counts)
    assert [counted[it] for it in ("declined_loads.disk", "miss.slow_tier", "requests.miss")] == [1, 1, 1]


def with_lookahead(llm):
    """The CPU's runner has no drafter, so the scheduler only allocates as for one."""
    scheduler = scheduler_of(llm)
    scheduler.num_lookahead_tokens, scheduler.num_prefill_lookahead = BLOCK + 3, 3


def with_images(tokens):
    """The first image lies across the meeting point, and the second in the back."""
    text, pixels = (
        "".join(chr(97 + it % 26) for it in tokens),
        np.random.default_rng(0).integers(0, 255, (2, 64, 64, 3)),
    )
    images = [Image.fromarray(it.astype("uint8")) for it in pixels]
    return Prompt(f"{text[: FRONT - 20]}<image>{text[:100]}<image>{text[: HIT - FRONT - 200]}", image=images)


def case(name, kind="llama", *, back=BACK, start=Engine, prompt=TOKENS[0], then=None, is_long=True, **arguments):
    return pytest.param(kind, back, start, prompt, then, arguments, id=name, marks=[pytest.mark.long] * is_long)


@pytest.mark.parametrize(
    ("kind", "back", "start", "prompt", "then", "arguments"),
    [
        case("sliding and full, async", "gemma3", before=as_on_a_gpu, is_long=False),
        case("sliding", "mistral"),
        case("chunked", "llama4", **variations.LLAMA4),
        case("images", "llava", prompt=with_images(TOKENS[0])),
        case(
            "whole images", "llava", prompt=with_images(TOKENS[0]), back=BACK - 2 * BLOCK, disable_chunked_mm_input=True
        ),
        case("lookahead", then=with_lookahead),
        case("no prefix caching", enable_prefix_caching=False),
        case("TP=2", tensor_parallel_size=2),
        case("PP=2", pipeline_parallel_size=2),
        case("simulated GPU", start=simulated_engine),
        case("recurrent, which chooses as before", "mamba", back=HIT, enable_prefix_caching=True, block_size=64),
    ],
)
def test_the_answer_is_the_uncached_one(tmp_path, kind, back, start, prompt, then, arguments):
    (right,) = uncached(tiny_model(kind), [prompt], **arguments)
    with start(tiny_model(kind), tmp_path, settings=AUTO, **STEPS | arguments) as engine:
        engine.ask(prompt, 1)
        engine.call(prepare)
        if then:
            engine.call(then)
        if back == HIT:
            engine.call(lambda llm: setattr(side_of(llm)._model, "can_judge", lambda way: False))
        assert outcome(engine.ask(prompt)) == (back, right)
        counted = engine.call(new_counts)
        assert (counted["overlapped_loads.disk"], counted["bypass.foreign_prefix"]) == (back < HIT, 0)
        engine.call(finish)


@pytest.mark.long
def test_a_back_from_the_shared_tier_is_kept_on_this_nodes_disk_with_its_front(tmp_path, right):
    (tmp_path / "shared").mkdir()
    start = functools.partial(Engine, tiny_model(), settings=AUTO | {"shared": f"file://{tmp_path}/shared"}, **STEPS)
    with start(tmp_path / "first") as engine:
        engine.ask(TOKENS[0], 1)
    with start(tmp_path / "second") as engine:
        engine.call(prepare)
        assert outcome(engine.ask(TOKENS[0])) == (BACK, right["plain"])
        assert engine.call(new_counts)["overlapped_loads.shared"] == 1
    assert sum(entry.blocks for entry in entries(tmp_path / "second")) == BLOCKS
