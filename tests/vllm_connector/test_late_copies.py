"""RAM as large as the engine's pool adds to it: it drops what the engine holds, and gets that back in time."""

import random
from dataclasses import replace

import pytest

from tests.rig import BLOCK, Engine, Prompt, random_tokens, tiny_adapter, tiny_model, variations, wait_until
from tests.rig.engine import generate, scheduler_of
from tests.rig.service import NodeService, this_service
from tests.service.test_held_blocks import shed_writes
from tests.simulated_gpu.device import Traits
from tests.simulated_gpu.engine import device_counts, simulated_engine
from tests.tiers.kit import chain, entries, purge_tenant
from tests.vllm_connector.identity.test_updates import train_all
from tests.vllm_connector.scheduler.test_overlap import add, finish
from tests.vllm_connector.support import (
    MAMBA,
    counters,
    held_blocks,
    ignore_purges,
    in_its_service,
    needs_036,
    needs_rig_kernels,
    outcome,
    settle,
    uncached,
    warnings_in,
    worker_connector,
)
from tests.vllm_connector.test_retention import send

pytestmark = [pytest.mark.engine, needs_rig_kernels]

POOL, LENGTH, BLOCK_BYTES = 48, 8, BLOCK * 2048  # blocks, in the pool and in RAM each, and in a prompt
HIT = LENGTH * BLOCK
PROMPTS = [random_tokens(HIT + 5, seed) for seed in range(9)]  # three quarters of the two together
SIZES = {"num_gpu_blocks_override": POOL + 1, "max_num_batched_tokens": 4 * BLOCK, "max_model_len": 12 * BLOCK}
TIGHT = {"disk_size": 0, "ram_size": POOL * BLOCK_BYTES, "staging_size": 32 * BLOCK_BYTES, "audit": 0}


def as_on_a_gpu():
    variations.async_scheduling()
    variations.gpu_connector_calls()


@pytest.fixture(scope="module")
def right():
    return uncached(tiny_model(), PROMPTS, **SIZES)


@pytest.fixture
def service(tmp_path):
    with NodeService(tmp_path, **{name: TIGHT[name] for name in ("disk_size", "ram_size", "staging_size")}) as it:
        yield it


def ask_in_turn(llm, prompts):
    for prompt in prompts:
        generate(llm, [prompt], 1)
        settle(llm)


def fill(engine, prompts=PROMPTS):
    """Afterwards the last prompt but one is in the engine alone."""
    engine.call(ask_in_turn, prompts)
    assert engine.call(counters)["evicted_blocks.ram_in_engine"]


def repeat_at_random(engine, prompts, count):
    """Return each repeat's prompt, its outcome, and the tokens that it loaded."""
    repeats = []
    for number in random.Random(0).choices(range(len(prompts)), k=count):
        before = engine.call(counters)
        answer = engine.ask(prompts[number])
        repeats.append((number, outcome(answer), (engine.call(counters) - before)["hit_tokens.ram"]))
    return repeats


def dates_in_ram():
    return {(it.source.root, it.source.computed_at) for it in this_service().core.ram.spans()}


def test_prompts_that_fill_pool_and_ram_all_hit_and_outlast_a_sleep_and_the_engine(service, tmp_path, right):
    with Engine(tiny_model(), tmp_path, settings=TIGHT, before=as_on_a_gpu, **SIZES) as engine:
        engine.ask(PROMPTS[0])
        first_date = wait_until(lambda: service.call(dates_in_ram))
        fill(engine, PROMPTS[1:])
        repeats = repeat_at_random(engine, PROMPTS, 12)
        assert [got for _, got, _ in repeats] == [(HIT, right[number]) for number, *_ in repeats]
        assert any(0 < loaded < HIT for *_, loaded in repeats), "no hit began in the engine and went on in RAM"
        assert [outcome(engine.ask(prompt)) for prompt in PROMPTS] == [(HIT, tokens) for tokens in right]
        assert first_date < service.call(dates_in_ram), "it came back under another date"
        counts = engine.call(counters)
        assert counts["late_copies.made"] > POOL and not counts["late_copies.lost"] + engine.call(held_blocks)

        fill(engine)
        engine.call(lambda llm: (llm.sleep(level=1), llm.wake_up()))
        assert [outcome(engine.ask(prompt)) for prompt in PROMPTS[:-4:-1]] == [(HIT, it) for it in right[:-4:-1]]
        fill(engine)
    assert not warnings_in(engine.log)
    with Engine(tiny_model(), tmp_path, settings=TIGHT, **SIZES) as successor:
        assert [outcome(successor.ask(prompt)) for prompt in PROMPTS[:-5:-1]] == [(HIT, it) for it in right[:-5:-1]]


@pytest.mark.long
def test_a_second_engine_computes_what_only_the_first_has_also_once_that_is_killed(service, tmp_path, right):
    arguments = SIZES | {"settings": TIGHT}
    with Engine(tiny_model(), tmp_path, **arguments) as first, Engine(tiny_model(), tmp_path, **arguments) as second:
        fill(first)
        assert outcome(second.ask(PROMPTS[-2])) == (0, right[-2])
        assert outcome(second.ask(PROMPTS[2])) == (HIT, right[2])
        first.kill()
        wait_until(lambda: service.call(lambda: len(this_service().clients)) == 2)
        assert outcome(second.ask(PROMPTS[-3])) == (0, right[-3])
        second.forget()
        assert outcome(second.ask(PROMPTS[-3])) == (HIT, right[-3])


def test_nothing_that_is_purged_or_stale_or_unmapped_is_copied_late(service, tmp_path, right):
    def lose_the_pages(llm):
        """As a GPU's worker does when it is put to sleep with no reset of the prefix cache."""
        worker_connector().unregister_kv_caches()
        for layer in llm.llm_engine.vllm_config.compilation_config.static_forward_context.values():
            layer.kv_cache.zero_()
        worker_connector().restore_kv_caches()

    def has_heard_of_a_purge(llm):
        side = scheduler_of(llm).connector.scheduler
        side._follow_operator()
        return side._provenance.has_evicted

    def push_out(salt):
        engine.call(ask_in_turn, [Prompt(prompt, salt=salt) for prompt in PROMPTS[:6]])

    def fill_with_one_of(salt):
        fill(engine, [*PROMPTS[:-2], prompt := Prompt(PROMPTS[-2], salt=salt), PROMPTS[-1]])
        return prompt

    with Engine(tiny_model(), tmp_path, settings=TIGHT, before=as_on_a_gpu, **SIZES) as engine:
        kept = fill_with_one_of("kept")
        push_out("first")
        assert outcome(engine.ask(kept)) == (HIT, right[-2])

        for is_heard in (True, False):  # by the engine. If not, the copy's date must give it away.
            purged = fill_with_one_of(salt := f"purged-{is_heard}")
            if not is_heard:
                engine.call(ignore_purges)
            purge_tenant(tmp_path, salt)
            if is_heard:
                wait_until(lambda: engine.call(has_heard_of_a_purge))
            lost = engine.call(counters)["late_copies.lost"]
            push_out(f"after-{salt}")
            assert engine.call(counters)["late_copies.lost"] - lost == LENGTH * is_heard
            assert outcome(engine.ask(purged)) == (0, right[-2])

        unmapped = fill_with_one_of("unmapped")
        engine.call(lose_the_pages)
        push_out("third")
        assert outcome(engine.ask(unmapped)) == (0, right[-2])

        engine.forget()
        stale = fill_with_one_of("stale")
        made = engine.call(counters)["late_copies.made"]
        engine.call(train_all)
        assert engine.ask(PROMPTS[0]).cached == 0
        engine.forget()
        assert engine.call(counters)["late_copies.made"] == made
        fresh = engine.ask(stale)
        assert fresh.cached == 0 and fresh.tokens != right[-2]
        fill(engine)
        assert outcome(engine.ask(stale)) == (HIT, fresh.tokens)


@needs_036
def test_a_lease_and_the_disk_get_what_ram_dropped_and_neither_a_refused_reset_nor_a_queue_costs_a_hit(tmp_path, right):
    def refused_reset(llm):
        add(llm, "running", PROMPTS[-1], 20)
        llm.llm_engine.step()
        made = counters(llm)["late_copies.made"]
        assert not llm.reset_prefix_cache()
        finish(llm)
        return counters(llm)["late_copies.made"] - made

    def hit_among_misses(llm):
        add(llm, "first", random_tokens(HIT + 5, "first"), 1)
        llm.llm_engine.step()
        add(llm, "hit", PROMPTS[2], 1)
        for number in range(10):
            add(llm, f"miss{number}-", random_tokens(HIT + 5, f"miss{number}"), 1)
        return finish(llm)

    settings = TIGHT | {"disk_size": "64MiB"}
    with Engine(tiny_model(), tmp_path, settings=settings, before=as_on_a_gpu, **SIZES) as engine:
        engine.call(lambda llm: in_its_service(shed_writes, True))
        fill(engine)
        assert engine.call(refused_reset) < LENGTH
        engine.call(lambda llm: in_its_service(shed_writes, False))
        assert not entries(tmp_path)
        wait_until(lambda: engine.ask(PROMPTS[-2]) and sum(it.blocks for it in entries(tmp_path)) == LENGTH)

        answers = engine.call(hit_among_misses)
        assert answers["hit"] == (HIT, right[2][:1]) and list(answers).index("hit") < 8

        fill(engine, fresh := [random_tokens(HIT + 5, f"fresh{number}") for number in range(9)])
        made = engine.call(counters)["late_copies.made"]
        engine.call(send, (fresh[-2], ("retain", "chat")))
        assert engine.call(counters)["late_copies.made"] > made


@pytest.mark.long
def test_with_ample_ram_nothing_is_dropped_or_copied_again_or_held_back(right):
    with Engine(tiny_model(), settings=TIGHT | {"ram_size": 2 * POOL * BLOCK_BYTES}, **SIZES) as engine:
        engine.generate(PROMPTS)
        assert [outcome(it) for it in engine.generate(PROMPTS)] == [(HIT, tokens) for tokens in right]
        engine.forget()
        assert not [name for name in engine.call(counters) if "late" in name or "evicted" in name]


def test_an_answer_that_is_saved_block_by_block_is_copied_late_as_one_run():
    from kvoffload_vllm.worker.cached_blocks import CachedBlocks, consecutive

    blocks, answer = CachedBlocks(), chain((1, 100))
    for at in range(100):
        blocks.add(replace(answer.head(at + 1), computed_at=1 + (at >= 90)), None, 0, 0, at, at + 1, [at])
    runs = [(len(run), (keys := run[0].keys.chain()).hashes, keys.computed_at) for run in consecutive(blocks)]
    assert runs == [(90, answer.hashes[:90], 1), (10, answer.hashes, 2)]


def test_no_block_is_reused_under_its_late_copy_on_a_slow_bus(right):
    """A block crosses the bus in 20 ms and staging holds two, so that most are gathered while later steps run."""

    def tighten():
        import functools

        from kvoffload.transfer.copier import Copier

        Copier.__init__ = functools.partialmethod(Copier.__init__, staging_bytes=3 * BLOCK_BYTES)

    arguments = SIZES | {"traits": Traits(scale=16384, pin_rate=1e15), "before": tighten, "settings": TIGHT}
    with simulated_engine(tiny_model(), **arguments) as engine:
        fill(engine)
        for seed in range(2):
            order = random.Random(seed).sample(range(len(PROMPTS)), len(PROMPTS))
            answers = engine.generate([PROMPTS[number] for number in order], 2)
            assert [it.tokens for it in answers] == [right[number][:2] for number in order]
            assert sum(it.cached for it in answers) >= 4 * HIT
        assert engine.call(counters)["late_copies.made"] > 2 * LENGTH
        assert engine.call(device_counts)["compute_waited"], "the copies were not in the way"


@pytest.mark.long
def test_the_disk_gets_every_write_and_serves_a_second_engine(tmp_path, right):
    arguments = SIZES | {"settings": TIGHT | {"disk_size": "64MiB"}}
    sizes = {name: arguments["settings"][name] for name in ("disk_size", "ram_size", "staging_size")}
    with NodeService(tmp_path, **sizes), Engine(tiny_model(), tmp_path, **arguments) as first:
        for prompt in PROMPTS:
            first.ask(prompt)
            first.call(settle)
        assert first.call(counters)["evicted_blocks.ram_in_engine"]
        assert sum(entry.blocks for entry in entries(tmp_path)) == len(PROMPTS) * LENGTH
        with Engine(tiny_model(), tmp_path, **arguments) as second:
            assert outcome(second.ask(PROMPTS[-2])) == (HIT, right[-2])
            assert second.call(counters)["hit_tokens.disk"] == HIT


@pytest.mark.long
def test_an_adapters_kv_is_copied_late_after_the_adapter_was_evicted_on_two_ranks(tmp_path):
    prompts = [
        Prompt(it, lora=(f"a{at % 3}", tiny_adapter(tmp_path / f"a{at % 3}", at % 3)))
        for at, it in enumerate(PROMPTS[:3])
    ]
    prompts += PROMPTS[3:]
    arguments = SIZES | {"enable_lora": True, "max_loras": 1, "tensor_parallel_size": 2}
    with Engine(tiny_model(), settings=TIGHT | {"ram_size": 56 * BLOCK_BYTES}, **arguments) as engine:
        first = [engine.ask(prompt).tokens for prompt in prompts]
        for _ in range(2):
            assert [outcome(engine.ask(prompt)) for prompt in prompts] == [(HIT, tokens) for tokens in first]
    assert not warnings_in(engine.log)


@needs_036
@pytest.mark.long
@pytest.mark.parametrize("kind", ["mamba", "gemma3", "mistral"])
def test_windows_and_states_add_to_the_pool_too(kind):
    """RAM takes five or six of the seven prompts, and the pool fewer. It keeps only the last of a prompt's windows."""
    prompts, sizes = PROMPTS[:7], SIZES | (MAMBA if kind == "mamba" else {})
    blocks, in_ram = {"mamba": (32, 5), "gemma3": (64, 5), "mistral": (24, 6)}[kind]
    arguments = sizes | {"num_gpu_blocks_override": blocks, "before": as_on_a_gpu}
    with Engine(tiny_model(kind), settings=TIGHT | {"ram_size": "64MiB"}, **arguments) as engine:
        expected = [(HIT, engine.ask(prompt).tokens) for prompt in prompts]
        engine.call(settle)
        all_bytes = engine.call(lambda llm: in_its_service(lambda: this_service().core.ram.used))
    with Engine(tiny_model(kind), settings=TIGHT | {"ram_size": all_bytes * in_ram // 7}, **arguments) as engine:
        fill(engine, prompts)
        assert [outcome(engine.ask(prompt)) for prompt in prompts] == expected
        repeats = repeat_at_random(engine, prompts, 10)
        assert [got for _, got, _ in repeats] == [expected[number] for number, *_ in repeats]
        assert engine.call(counters)["late_copies.made"]
