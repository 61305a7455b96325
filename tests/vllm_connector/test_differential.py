"""Hundreds of requests at once through a small pool, restarts and damage, against an engine with no cache."""

import functools
import random
from collections import Counter

import pytest

from kvoffload.connector.meeting import Meeting
from kvoffload.connector.purges import EVERYTHING
from kvoffload_vllm.versions import installed
from tests.rig import BLOCK, Engine, Prompt, random_tokens, tiny_adapter, tiny_model, variations
from tests.rig.engine import scheduler_of, to_vllm
from tests.vllm_connector.support import counters, held_blocks, needs_036, needs_rig_kernels, packs, settle

pytestmark = pytest.mark.engine

LIVES = 3
AS_ON_A_GPU = [variations.async_scheduling, variations.gpu_connector_calls]
HANDS_OVER = [needs_rig_kernels, needs_036, pytest.mark.long]
NEAR_TIE = 2e-3  # rounding depends on what else is in the batch, and may decide between tokens this close


def make_requests(rng, count, loras):
    stems = [random_tokens(rng.randrange(2 * BLOCK, 7 * BLOCK), rng.random()) for _ in range(4)]
    branches = [stem + random_tokens(rng.randrange(3 * BLOCK), rng.random()) for stem in stems for _ in range(2)]
    requests = []
    for _ in range(count):
        branch = rng.choice(branches)
        tokens = branch[: rng.choice([len(branch), len(branch), rng.randrange(1, len(branch))])]
        tokens = tokens + random_tokens(rng.choice([0, 1, 5, BLOCK]), rng.random())
        lora, salt = rng.choice(loras), rng.choice([None, None, "foo"])
        requests.append((Prompt(tokens, lora=lora, salt=salt), rng.choice([1, 4, 12, BLOCK + 8])))
    return requests


def clear_tokens(llm, requests):
    """Each request's tokens, up to the first that only just won."""
    inputs, sampling, adapters = map(list, zip(*(to_vllm(*request) for request in requests), strict=True))
    for parameters in sampling:
        parameters.logprobs = 2
    answers = []
    for output in llm.generate(inputs, sampling, lora_request=adapters, use_tqdm=False):
        (completion,) = output.outputs
        margins = [abs(a.logprob - b.logprob) for a, b, *_ in (step.values() for step in completion.logprobs)]
        clear = next((at for at, margin in enumerate(margins) if margin < NEAR_TIE), len(margins))
        answers.append(list(completion.token_ids[:clear]))
    return answers


def live(llm, requests, seed, at_once=24):
    """Feed the requests in while the engine runs, abort some, and return the tokens of the rest."""
    from vllm.v1.request import RequestStatus

    engine, scheduler, rng = llm.llm_engine, scheduler_of(llm), random.Random(seed)
    waiting, finished, seen, events = list(requests.items()), {}, {}, Counter()
    pool, hoard, steps = scheduler.kv_cache_manager.block_pool, [], 0
    doomed = set(rng.sample(sorted(requests), len(requests) // 5))
    while waiting or engine.has_unfinished_requests():
        while waiting and len(scheduler.requests) < at_once:
            number, request = waiting.pop()
            prompt, sampling, adapter = to_vllm(*request)
            engine.add_request(str(number), prompt, sampling, lora_request=adapter)
        finished |= {int(out.request_id): list(out.outputs[0].token_ids) for out in engine.step() if out.finished}
        seen |= scheduler.requests
        # Whether the pool runs out by itself depends on when loads end, so it is made to, until one is preempted.
        if (steps := steps + 1) % BLOCK == 0 or not scheduler.running:
            pool.free_blocks(hoard)
            is_due = scheduler.running and not hoard and not any(it.num_preemptions for it in seen.values())
            hoard = pool.get_new_blocks(pool.get_num_free_blocks()) if is_due else []
        if rng.random() < 0.01:  # what a purge does to the engine's own cache, whatever is running
            scheduler.connector.scheduler._provenance.evict(EVERYTHING)
            events["purges"] += 1
        for internal_id, request in list(scheduler.requests.items()):
            number = int(internal_id.split("-")[0])
            is_loading = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
            if number in doomed and (is_loading or (request.num_computed_tokens and rng.random() < 0.3)):
                doomed.remove(number)
                engine.abort_request([str(number)])
                events["aborted while loading" if is_loading else "aborted while running"] += 1
    pool.free_blocks(hoard)
    settle(llm)
    events["preemptions"] = sum(request.num_preemptions for request in seen.values())
    assert (held_blocks(llm), scheduler.requests) == (0, {})
    assert len(finished) >= len(requests) - events["aborted while loading"] - events["aborted while running"]
    return finished, events + counters(llm)


def damage(store, rng):
    paths = [path for _, path in packs(store)]
    for index, path in enumerate(rng.sample(paths, len(paths) // 3)):
        data = bytearray(path.read_bytes())
        if index % 4 == 0:
            path.unlink()
        elif index % 4 == 1:
            path.write_bytes(data[: rng.randrange(4096, len(data))])
        else:
            data[rng.randrange(4096, len(data))] ^= 0x40
            path.write_bytes(data)


def meet_anywhere():
    """Every hit that RAM lacks is computed up to a point that changes in each step, and handed over there."""
    from kvoffload.connector.cost_model import CostModel
    from kvoffload_vllm.scheduler import choosing

    def anywhere(model, race):
        blocks = range(max(race.position, race.lowest), race.stop - 1)
        return Meeting(rng.choice([*blocks[:3], *blocks[:1]] or [race.stop]), 0.0)

    rng, choosing.best_meeting = random.Random(0), anywhere
    CostModel.choose = lambda model, start, ways, *args, **kwargs: ways[-1]
    CostModel.wants_prefill_trial = lambda *args: False


def together(*changes):
    for change in changes:
        change()


@pytest.mark.parametrize(
    ("kind", "count", "blocks", "changes"),
    [
        pytest.param("llama", 300, 40, [], id="full"),
        pytest.param("gemma3", 150, 48, AS_ON_A_GPU, id="sliding, async, polled", marks=needs_rig_kernels),
        pytest.param("mamba", 120, 24, [], id="mamba"),
        pytest.param("llama", 300, 48, [*AS_ON_A_GPU, meet_anywhere], id="full, handed over", marks=HANDS_OVER),
        pytest.param("gemma3", 300, 64, [meet_anywhere], id="sliding, handed over", marks=HANDS_OVER),
    ],
)
def test_every_finished_request_equals_the_uncached_engines(tmp_path, kind, count, blocks, changes):
    rng, store = random.Random(2026), tmp_path / "store"
    arguments = {"before": functools.partial(together, *changes), "max_model_len": 512, "max_num_batched_tokens": 160}
    adapters = []
    if kind != "mamba":
        adapters = [(name, tiny_adapter(tmp_path / name, seed)) for seed, name in enumerate(["foo", "bar"])]
        arguments |= {"enable_lora": True, "max_loras": 2}
    # On the CPU, vLLM 0.32 has no one right answer for a request without an adapter among those with one.
    requests = make_requests(rng, count, adapters if adapters and installed() == (0, 32) else [None, None, *adapters])
    with Engine(tiny_model(kind), **arguments | {"enable_prefix_caching": False}) as engine:
        right = engine.call(clear_tokens, requests)
    assert sum(map(len, right)) > 0.9 * sum(max_tokens for _, max_tokens in requests)

    arguments |= {"enable_prefix_caching": True, "num_gpu_blocks_override": blocks, "settings": {"ram_size": "2MiB"}}
    if meet_anywhere in changes:
        arguments["settings"]["load"] = "auto"
    if kind == "mamba" and installed() >= (0, 36):  # so that hits end inside blocks too
        arguments["prefix_match_unit"] = 16
    # In a long queue, a hit is in RAM before its turn comes, and is not handed over.
    totals, at_once = Counter(), 4 if meet_anywhere in changes else 24
    for life in range(LIVES):
        share = {number: request for number, request in enumerate(requests) if number % LIVES == life}
        with Engine(tiny_model(kind), store, **arguments) as engine:
            finished, events = engine.call(live, share, life, at_once)
            if life % 2:
                engine.kill()
        assert {n: tokens[: len(right[n])] for n, tokens in finished.items()} == {n: right[n] for n in finished}
        totals += events
        if life < LIVES - 1:
            damage(store, rng)

    print(totals)
    happened = ["preemptions", "aborted while loading", "aborted while running", "hit_tokens.disk", "miss.damaged"]
    assert [name for name in [*happened, "purges"] if not totals[name]] == []
    assert totals["overlapped_loads.disk"] >= 5 * (meet_anywhere in changes)
    assert totals["requests.hit"] > count // 10
    assert (
        totals["bypass.foreign_prefix"]
        == totals["errors.load"]
        == totals["errors.scheduler"]
        == totals["dropped_saves.error"]
        == 0
    )


@needs_rig_kernels
@pytest.mark.long
@pytest.mark.parametrize(("kind", "blocks"), [("llama", 48), ("gemma3", 72), ("mamba", 32)])
def test_late_copies_under_preemption_aborts_and_purges_change_no_token(kind, blocks):
    """RAM has no disk behind it, and is so small that most of what hits has been copied late."""
    arguments = {
        "before": functools.partial(together, *AS_ON_A_GPU),
        "max_model_len": 512,
        "max_num_batched_tokens": 96,
    }
    requests = make_requests(random.Random(29), 240, [None])
    with Engine(tiny_model(kind), **arguments | {"enable_prefix_caching": False}) as engine:
        right = engine.call(clear_tokens, requests)
    settings = {"disk_size": 0, "ram_size": "3MiB", "staging_size": "2MiB", "audit": "10%"}
    arguments |= {"enable_prefix_caching": True, "num_gpu_blocks_override": blocks, "settings": settings}
    if kind == "mamba" and installed() >= (0, 36):
        arguments["prefix_match_unit"] = 16
    with Engine(tiny_model(kind), **arguments) as engine:
        finished, totals = engine.call(live, dict(enumerate(requests)), 0)
    print(totals)
    assert {n: tokens[: len(right[n])] for n, tokens in finished.items()} == {n: right[n] for n in finished}
    assert min(totals["late_copies.made"], totals["requests.hit"]) > 20 and totals["purges"]
    assert not [name for name in totals if name.startswith(("errors.", "audits.failed", "dropped_saves.error"))]
