"""Sessions that take turns and do not all fit."""

import dataclasses
import itertools

import pytest

from benchmarks import workloads
from benchmarks.trace import best_hits, block_hash
from kvoffload.policy.rotation import Rotation
from kvoffload.tiers.records import Pin
from kvoffload.tiers.simulated import NodeSizes, SimulatedNode
from tests.policy.test_learning import ROOM, TIERS, serve
from tests.tiers import kit
from tests.tiers.disk.test_long_prompts import index_reads
from tests.tiers.kit import TWO_RANKS, chain, check_store, load, open_store, save


def simulated(requests, capacity):
    """The blocks that each request hits."""
    tiers = SimulatedNode(NodeSizes(capacity), "auto", None, 16)
    return [tiers.serve(tuple(map(block_hash, ids)), 0) for ids in requests]


def rounds(count, turns, first_token=1, length=30, **more):
    """So many sessions, all begun at once, that grow by a block a turn."""
    tokens = range(first_token, first_token + count)
    return [[chain((token, length + turn), **more) for token in tokens] for turn in range(turns)]


def hits_by_round(store, prompts, serve=serve):
    return [sum(serve(store, prompt) for prompt in each) for each in prompts]


@pytest.mark.parametrize("times", [1.5, 3])
@pytest.mark.parametrize(
    "shape",
    [
        {"count": 600, "at_once": 40},
        {"count": 600, "at_once": 40, "jitter": 0.25},
        {"count": 64, "at_once": 16, "turns": (4, 4), "together": True},
        {"count": 400, "at_once": 20, "turns": (5, 5), "together": True},
    ],
    ids=["plain", "jitter", "short", "waves"],
)
def test_they_get_most_of_the_optimums_hits(shape, times):
    requests, held = workloads.sessions(**shape)
    assert sum(simulated(requests, int(held / times))) > 0.7 * best_hits(requests, int(held / times))


def test_most_sessions_hit_whole_or_not_at_all():
    requests, held = workloads.sessions(600, 60, (10, 10), together=True)
    hits = simulated(requests, held // 2)
    shares = [hit / len(before) for hit, before in zip(hits[120:], requests[60:], strict=False) if hit]
    assert len(shares) > 180 and shares.count(1) > 0.85 * len(shares)


@pytest.mark.parametrize(("at_once", "drops"), [(16, False), (44, True)])
def test_full_ram_leaves_blocks_to_the_engine_only_if_the_open_sessions_need_the_room(at_once, drops):
    node, dropped = SimulatedNode(NodeSizes(0, ram=1200, pool=400), "auto", None, 16), 0
    for wave in range(8):
        for turn in range(4):
            prompts = [chain((1 + wave * at_once + session, 28 + turn)) for session in range(at_once)]
            hits = [node.serve(prompt.hashes, 0) for prompt in prompts]
            assert hits == [27 + turn if turn else 0] * at_once
            dropped += len(node._router.choose(prompts[-1]).dropped)
    assert node._ram._directory.used > 1100 and bool(dropped) == drops


def test_large_ram_stops_leaving_blocks_to_the_engine_until_a_prompt_comes_back():
    node = SimulatedNode(NodeSizes(0, ram=1200, pool=400), "auto", None, 16)

    def drops_after(tokens):
        for token in tokens:
            node.serve(chain((token, 30)).hashes, 0)
        return bool(node._ram.in_engines.droppable_bytes())

    assert [drops_after(it) for it in (range(1, 50), range(50, 100), [52])] == [True, False, True]


def test_other_traffic_is_left_to_the_learned_lifetimes(monkeypatch):
    kinds = [workloads.KINDS[name](500) for name in ("agents", "documents", "bursts")]
    hits = [simulated(requests, 400) for requests in kinds]
    monkeypatch.setattr(Rotation, "_needed_evidence", lambda _: float("inf"))
    assert hits == [simulated(requests, 400) for requests in kinds]


def test_it_ends_when_the_traffic_changes():
    (before, held), after = workloads.sessions(300, 40), workloads.bursts(600)
    assert sum(simulated(before + after, held // 2)[300:]) > 0.9 * sum(simulated(after, held // 2))


@pytest.mark.parametrize("tier", TIERS)
def test_a_real_tier_hits_from_the_second_turn_and_lets_ended_sessions_go(path, tier):
    with open_store(path, **TIERS[tier]) as store:
        for first_token in (1, 100):
            assert min(hits_by_round(store, rounds(32, 3, first_token))[1:]) > 0.55 * ROOM  # less the disk's index
        assert sum(store.lookup(prompt) for prompt in rounds(32, 1)[0]) < 0.1 * ROOM
    check_store(path)


def test_lru_is_left_as_it_is():
    with open_store(None, eviction="lru", **TIERS["ram"]) as store:
        assert hits_by_round(store, rounds(32, 3)) == [0, 0, 0]


def test_with_two_ranks_a_system_prompt_and_prefills_that_overlap_in_chunks():
    """An engine tells of a hit with only the blocks that hit, and of each step's blocks as they are computed."""

    def steps(prompt):
        if hit := store.lookup(prompt):
            assert [load(store, prompt.head(hit), part) for part in (0, 1)] == [hit, hit]
        hits.append(hit)
        for start in range(hit, len(prompt), 8):
            yield
            for part in (0, 1):
                save(store, prompt.head(min(start + 8, len(prompt))), part, start)

    hits = []
    with open_store(None, disk_size=0, ram_size="8MiB") as store:
        for turn, first in itertools.product(range(5), range(2, 42, 2)):
            pair = (chain((1, 10), (token, 28 + turn), ns=TWO_RANKS) for token in (first, first + 1))
            list(itertools.zip_longest(*map(steps, pair)))
    assert min(hits[2:]) == 10
    assert sum(hits[80:]) - 120 * 10 > 3 * 0.7 * ROOM


def test_ram_keeps_its_sessions_while_the_disk_gives_the_others(path):
    with open_store(path, ram_size="4MiB") as store:
        hits = hits_by_round(store, rounds(32, 5))
        from_ram = store.counters.snapshot()["hit_tokens.ram"] // kit.BLOCK_TOKENS
    assert hits == [0, *(32 * length for length in range(30, 34))]
    assert from_ram > 4 * 0.65 * ROOM


@pytest.mark.parametrize("tier", TIERS)
def test_a_new_prompt_and_a_warmed_one_still_get_in(path, tier):
    with open_store(path, **TIERS[tier]) as store:
        prompts = rounds(32, 3)
        hits_by_round(store, prompts)
        refused = next(it for it in prompts[-1] if not store.lookup(it))
        warmed = dataclasses.replace(refused, must_be_written=True)
        for prompt in (warmed, chain((99, 100))):
            assert save(store, prompt) and load(store, prompt) == len(prompt)
        assert store.lookup(warmed) == len(warmed)


def test_pins_leave_less_room_and_are_not_walked_past_again(path, monkeypatch):
    def serve_if_kept(store, prompt):
        """A session that is not kept may be evicted while it is being saved."""
        save(store, prompt, start=(hit := load(store, prompt)))
        return hit

    pinned = [chain((token, 2)) for token in range(1000, 1060)]
    with open_store(path, **TIERS["disk"]) as store:
        with kit.catalog_of(path, writable=True) as catalog:
            for prompt in pinned:
                catalog.records.pins.add(Pin.of(prompt))
        assert all(save(store, prompt) for prompt in pinned)
        assert min(hits_by_round(store, rounds(24, 5), serve_if_kept)[3:]) > 0.6 * (ROOM - 3 * len(pinned))
        assert index_reads(monkeypatch, lambda: save(store, chain((99, 25)))) < 30
        assert all(store.lookup(prompt) == 2 for prompt in pinned)
    check_store(path)


def test_the_books_stay_right_and_bounded(monkeypatch):
    for module in ("rotation", "returns"):
        monkeypatch.setattr(f"kvoffload.policy.{module}.LONGEST_GAP", 100)
    node = SimulatedNode(NodeSizes(500), "auto", None, 16)
    rotation, was_on = node._disk.policy.reuse._rotation, set()
    for ids in [*workloads.sessions(300, 40, jitter=0.3)[0], *workloads.shifting(450), *([n] for n in range(300))]:
        node.serve(tuple(map(block_hash, ids)), 0)
        was_on.add(rotation.is_on)
        for visits in (rotation._waiting, rotation._kept, rotation._in_lru):
            assert visits.size == pytest.approx(sum(it.size(end) for it, end in visits.ends.items()), abs=1e-6)
            assert len(visits.ends) <= 101
    assert was_on == {False, True}
