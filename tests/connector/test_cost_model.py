"""The cost model's arithmetic, on an engine whose step takes 20 ms and 30 µs a token, with a byte a token."""

import random

import pytest

from kvoffload.connector.cost_model import Budget, CostModel, LoadPlan
from kvoffload.policy.speeds import PrefillSpeed, TierSpeed
from kvoffload.tiers.rates import Sample

STEP, TOKEN, TOKENS = 0.02, 30e-6, 4000
WORTH = TOKENS * TOKEN
FROM_DISK = LoadPlan(TOKENS, {"disk": TOKENS})


class Clock:
    now = 100.0

    def __call__(self):
        return self.now


def prefill_of(*sizes, remembered=(), pair=0.0):
    speed = PrefillSpeed(remembered)
    speed.add(512, 512**2 / 2, 9.0)  # which compiles
    for start, stop in sizes:
        pairs = (stop**2 - start**2) / 2
        speed.add(stop - start, pairs, STEP + (stop - start) * TOKEN + pairs * pair)
    return speed


def model_with(clock=None, **speeds):
    """Each tier's speed is a multiple of prefill's."""
    model = CostModel(1000, 8192, prefill_of((0, 0), (0, TOKENS), (0, TOKENS)), clock or Clock())
    for tier, speed in speeds.items():
        for _ in range(3):
            model.add_sample(Sample(tier, TOKENS, WORTH / speed))
    return model


def choose(model, *ways, slack=0.0, is_stepping=False, job=None):
    return model.choose(0, ways, lambda: slack, is_stepping=is_stepping, job=job)


@pytest.mark.parametrize(("speed", "loads"), [(10, True), (1.1, True), (0.9, False), (1 / 3, False), (0.1, False)])
def test_an_idle_engine_loads_only_what_is_sooner_than_computing(speed, loads):
    assert choose(model_with(disk=speed), FROM_DISK) == (FROM_DISK if loads else None)


def test_nothing_is_declined_before_both_sides_are_measured():
    model = model_with()
    for _ in range(3):
        assert choose(model, FROM_DISK) == FROM_DISK
        model.add_sample(Sample("disk", TOKENS, 10 * WORTH))
    assert choose(model, FROM_DISK) is None
    model.prefill = prefill_of((0, 0), (0, TOKENS))
    assert choose(model, FROM_DISK) == FROM_DISK


def test_the_soonest_prefix_is_loaded_and_a_fast_tier_does_not_hide_a_slow_one():
    ways = [
        LoadPlan(1000, {"ram": 1000}),
        LoadPlan(2000, {"ram": 1000, "disk": 1000}),
        LoadPlan(TOKENS, {"ram": 1000, "disk": 1000, "shared": 2000}),
    ]
    for place, (disk, shared) in enumerate([(0.3, 0.3), (3, 0.3), (3, 3)]):
        assert choose(model_with(ram=20, disk=disk, shared=shared), *ways) == ways[place]


def test_a_busy_engine_takes_a_load_until_the_tiers_queue_is_as_long_as_its_own():
    model, taken = model_with(disk=0.5), 0
    while choose(model, FROM_DISK, slack=5.5 * WORTH):
        model.begin_job(taken := taken + 1, FROM_DISK.nbytes)
    assert taken == 3
    model.end_job(1)
    assert choose(model, FROM_DISK, slack=5.5 * WORTH) and not choose(model, FROM_DISK)


def test_a_prefetch_waits_for_loads_and_earlier_prefetches_alone():
    model = model_with(disk=1)
    for name in "abc":
        model.begin_job(name, FROM_DISK.nbytes, is_prefetch=True)
    model.begin_job("load", FROM_DISK.nbytes)
    assert [model.loading_seconds(FROM_DISK, name) / WORTH for name in "abcd"] == pytest.approx([2, 3, 4, 5])


def test_a_hit_that_saves_less_than_the_step_that_it_waits_for_is_computed():
    short, model = LoadPlan(200, {"ram": 200}), model_with(ram=20)
    assert (choose(model, short), choose(model, short, is_stepping=True)) == (short, None)


def test_one_trial_at_a_time_and_a_fast_one_ends_the_matter():
    model = model_with(clock := Clock(), disk=0.1)
    clock.now += 2
    assert [model.take_trial("disk") for _ in range(2)] == [True, False]
    model.add_sample(Sample("disk", 1000, 1000 * TOKEN / 5))
    assert choose(model, FROM_DISK) == FROM_DISK


def test_one_slow_load_is_noise_but_one_that_was_given_up_is_not():
    model = model_with(disk=5)
    model.add_sample(Sample("disk", TOKENS, 3 * WORTH))
    assert choose(model, FROM_DISK) == FROM_DISK
    model.note_late(FROM_DISK, 0.02, progress=0)
    assert choose(model, FROM_DISK) is None and model.take_trial("disk")


def test_a_load_is_given_up_early_and_only_when_that_is_sooner():
    budget = model_with(disk=10).budget(0, FROM_DISK, 0, keeps_progress=False)
    assert budget.grace < 0.15 * (STEP + WORTH)
    assert not budget.is_spent(0.9 * budget.grace, 0) and budget.is_spent(1.1 * budget.grace, 0)
    assert not budget.is_spent(WORTH / 2, 0.5), "it keeps up with computing"
    assert not budget.is_spent(2 * WORTH, 0.9), "the rest takes less than starting again"
    assert Budget(budget.grace, WORTH, keeps_progress=True).is_spent(2 * WORTH, 0.9)


def test_prefill_is_learned_through_noise_from_short_suffixes_and_a_few_whole_prompts():
    rng, speed, pair = random.Random(0), PrefillSpeed(), 2e-9
    for number in range(600):
        start, tokens = (0, 6000) if number % 100 == 1 else (6000, rng.choice([0, 16, 400]))
        pairs = tokens * (start + tokens / 2)
        speed.add(tokens, pairs, (STEP + tokens * TOKEN + pairs * pair) * rng.choice([1, 1.02, 1.05, 1.05, 3]))
    assert speed.is_own and speed.estimate().seconds(0, 6000) == pytest.approx(6000 * (TOKEN + 3000 * pair), rel=0.1)


def test_an_earlier_engines_steps_serve_until_this_ones_suffice():
    slower = [
        step._replace(seconds=2 * step.seconds) for step in prefill_of(*[(0, 0), (0, TOKENS)] * 3).typical_steps()
    ]
    for sizes in ([], [(0, TOKENS)]):
        assert prefill_of(*sizes, remembered=slower).is_known
    assert prefill_of(remembered=slower).estimate().token == pytest.approx(2 * TOKEN)
    assert prefill_of((0, 0), (0, 999), (0, 999), remembered=slower).estimate().token == pytest.approx(TOKEN)


def test_with_nothing_but_hits_a_slow_tier_asks_for_a_prefill_to_be_measured_and_a_fast_one_does_not():
    for speed, wanted in ((0.5, True), (10, False)):
        model = model_with(disk=speed)
        model.prefill = prefill_of((TOKENS, TOKENS + 9))
        assert model.wants_prefill_trial(0, FROM_DISK) == wanted


def test_small_loads_tell_the_latency_and_do_not_condemn_a_large_one():
    speed = TierSpeed(saturating_bytes=10**6)
    for _ in range(3):
        speed.add(100, 0.001)
    assert speed.seconds(10**6) < 0.01
    speed.add(10**6, 0.1)
    for _ in range(9):
        speed.add(100, 0.001)
    assert (speed.seconds(100), speed.seconds(10**7)) == pytest.approx((0.001, 1), rel=0.1)
