"""Where an engine with an H200's speeds meets a tier."""

import math

import pytest

from kvoffload.connector.cost_model import Budget, CostModel, LoadPlan
from kvoffload.connector.meeting import Race, best_meeting
from kvoffload.policy.speeds import PrefillSpeed

BLOCK, BLOCK_BYTES, BATCH, STEP, TOKEN = 16, 2**21, 8192, 0.02, 30e-6


def model_with(speed):
    """The disk reads at this multiple of the speed at which prefill makes KV."""
    model = CostModel(2**27, BATCH, PrefillSpeed())
    for _ in range(4):
        for tokens in (0, 1000, BATCH):
            model.prefill.add(tokens, 0, STEP + tokens * TOKEN)
        model.tiers["disk"].add(1000 * BLOCK_BYTES, 1000 * BLOCK * TOKEN / speed)
        model.tiers["ram"].add(1000 * BLOCK_BYTES, 0.04)
    return model


def race(blocks=1000, in_ram_from=None, **changes):
    def back(block):
        on_disk = max(0, (blocks if in_ram_from is None else in_ram_from) - block)
        return LoadPlan(
            blocks * BLOCK, {"ram": (blocks - block - on_disk) * BLOCK_BYTES, "disk": on_disk * BLOCK_BYTES}
        )

    return Race(0, blocks, 0, BLOCK, blocks * BLOCK + 1, back)._replace(**changes)


@pytest.mark.parametrize("speed", [0.1, 0.33, 0.7, 1.2, 3])
def test_the_first_token_takes_about_the_engines_share_of_both_speeds(speed):
    alone = 2 * STEP + 16000 * TOKEN
    meeting = best_meeting(model_with(speed), race())
    assert meeting.block == pytest.approx(1000 / (1 + speed), abs=100)
    assert alone / (1 + speed) < meeting.seconds < min(alone, alone / (1 + speed) + 2.5 * STEP)


def test_a_short_prompt_is_computed_or_loaded_whole_since_a_further_step_would_cost_more():
    assert [best_meeting(model_with(speed), race(30)).block for speed in (0.3, 10)] == [30, 0]


def test_a_request_that_would_queue_anyway_leaves_more_to_the_tier():
    blocks = [best_meeting(model_with(0.7), race(slack=slack)).block for slack in (0, 0.3, 1)]
    assert blocks[0] > blocks[1] > blocks[2] == 0


def test_the_meeting_follows_the_tiers_pace_and_a_dead_tier_gives_what_it_has_read():
    model = model_with(1)
    blocks = [best_meeting(model, race(pace=pace)).block for pace in (0.3, 1, 3, 100)]
    assert blocks == sorted(set(blocks)) and blocks[-1] == 1000
    assert best_meeting(model, race(in_ram_from=700, pace=math.inf)).block == 700


def test_the_engine_computes_what_the_tier_has_no_room_to_read():
    assert best_meeting(model_with(3), race(lowest=600)).block == 600


def test_fetches_that_are_ahead_move_the_meeting_until_they_have_been_read():
    model = model_with(1)
    model._clock = lambda: 0.0
    alone = best_meeting(model, race()).block
    model.begin_job("earlier", {"disk": 500 * BLOCK_BYTES}, is_prefetch=True)
    assert best_meeting(model, race()).block > alone + 150
    model.resize_prefetch("earlier", {"disk": 0})
    assert best_meeting(model, race()).block == alone


def test_what_was_in_ram_at_the_start_buys_a_stalled_load_no_time():
    budget = Budget(grace=0.01, worth=0.1, keeps_progress=True, head_start=0.9)
    assert budget.is_spent(0.02, 0.9) and not budget.is_spent(0.02, 0.95)
