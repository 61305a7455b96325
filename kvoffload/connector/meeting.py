"""Finds where an engine that computes a prompt's front should meet a tier that reads its back. It does no I/O."""

import bisect
import functools
from collections.abc import Callable
from typing import NamedTuple

from kvoffload.connector.cost_model import CostModel, LoadPlan

_IDLE_RELAY_SECONDS = 0.008  # the empty steps around a load
_BUSY_RELAY_STEPS = 2
_LEAST_GAIN = 0.01  # of the time that computing takes
_LEAST_BACK_TOKENS, _LEAST_BACK_BLOCKS = 64, 2  # which leaves room for a drafter's lookahead and for an audit


class Race(NamedTuple):
    """A request between the engine, which has come to block `position`, and a hit that ends at block `stop`."""

    position: int
    stop: int
    lowest: int  # the first block that the tier is to read
    block_tokens: int
    prompt_tokens: int
    back: Callable[[int], LoadPlan]  # describes the load of the hit from a block on
    busy: float = 0.0  # seconds until the engine can go on with it
    slack: float = 0.0  # seconds that it would queue for anyway
    is_stepping: bool = False  # for other requests, so that a load starts and ends only with a step
    streams: bool = True  # whether the load may begin before all of it is in RAM
    reads_in: float = 0.0  # seconds until the tier hears of it
    pace: float = 1.0  # how many times longer the tier takes than the cost model believes
    job: object = None  # its fetch, in the cost model's queues


class Meeting(NamedTuple):
    block: int  # the race's `position` to load at once, and its `stop` to load nothing
    seconds: float  # until the first token


def best_meeting(model: CostModel, race: Race) -> Meeting:
    """Return the block up to which computing gets the first token soonest. The model must know the engine's speed."""
    prefill = model.prefill.estimate()
    assert prefill
    size, batch = race.block_tokens, model.batch_tokens
    relay = _BUSY_RELAY_STEPS * prefill.step if race.is_stepping else _IDLE_RELAY_SECONDS
    starts_in = max(race.busy, race.slack)

    def computing(start: int, stop: int) -> float:
        return prefill.seconds(start, stop) + prefill.step * -(-(stop - start) // batch)

    @functools.cache
    def sides(block: int) -> tuple[float, float]:
        """When the back would be in the engine's blocks, if only the engine or only the tier held that up."""
        way = race.back(block)
        far = LoadPlan(way.stop, {tier: nbytes for tier, nbytes in way.nbytes.items() if tier != "ram"})
        copying = model.tiers["ram"].seconds(sum(way.nbytes.values()))
        reading = model.loading_seconds(far, race.job) + model.lag_seconds(far.tier, sum(far.nbytes.values()) // 8)
        reading = race.reads_in + race.pace * reading if any(far.nbytes.values()) else 0.0
        front = starts_in + computing(race.position * size, block * size) if block > race.position else race.busy
        return max(race.slack, front + relay + copying), reading + (relay / 2 if race.streams else relay + copying)

    blocks = range(max(race.position, race.lowest), race.stop - max(_LEAST_BACK_BLOCKS, -(-_LEAST_BACK_TOKENS // size)))
    even = blocks.start + bisect.bisect(blocks, False, key=lambda block: sides(block)[0] >= sides(block)[1])
    full_steps = race.position + (even - race.position) * size // batch * batch // size  # which spare the front a step
    last = computing(race.stop * size, race.prompt_tokens)
    meetings = [Meeting(it, max(sides(it)) + last) for it in (blocks.start, full_steps, even - 1, even) if it in blocks]
    alone = Meeting(race.stop, starts_in + computing(race.position * size, race.prompt_tokens))
    # To load at once leaves the engine free, so it wins a near tie.
    best = min(meetings, key=lambda it: it.seconds - prefill.step / 2 * (it.block == race.position), default=alone)
    return best if best.seconds < alone.seconds - _LEAST_GAIN * (alone.seconds - starts_in) else alone
