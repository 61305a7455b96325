"""What is chosen from a log, or from an old namespace."""

import random
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import kvoffload as kv
from kvoffload.warmup import Planned, warm
from kvoffload.warmup.budget import Budget, parse_budget
from kvoffload.warmup.prefixes import SharedPrefixes
from kvoffload.warmup.prompt import Prompt, common_length
from kvoffload.warmup.reading import require_prompts
from tests.tiers import kit
from tests.tiers.kit import BLOCK_BYTES
from tests.warmup.stand_in import BLOCK, StandIn, tokens_of
from tests.warmup.support import chat, packs, pictured, prose

# With the template's 17 tokens, each shared prefix is 50 blocks and a token.
POPULAR, MIDDLING, RARE = ("ABC"[seed] + prose(183, seed) for seed in range(3))


def log():
    systems = [POPULAR] * 9 + [MIDDLING] * 4 + [RARE] * 2 + ["D" + prose(900, 7)]
    random.Random(0).shuffle(systems)
    return [{"messages": chat(system, chr(65 + n) + prose(99, n))} for n, system in enumerate(systems)]


def stored(server, **tags):
    return [server.stored_tokens({"messages": chat(s, "new"), **tags}) // BLOCK for s in (POPULAR, MIDDLING, RARE)]


def test_a_dry_run_shows_the_plan_and_the_real_run_follows_it(server, store):
    events, arguments = [], {"server": server.url, "store": store, "budget": 70 * BLOCK_BYTES}
    plan = warm(log(), dry_run=True, on_event=events.append, **arguments)
    rows = [(event.requests, event.new_tokens // BLOCK) for event in events if isinstance(event, Planned)]
    assert rows == [(16, 2), (9, 48), (4, 20)] and not server.requests and not packs(store)
    done = warm(log(), pin=True, **arguments)
    assert done.ok and done.bytes == plan.bytes == 70 * BLOCK_BYTES == server.computed_blocks * BLOCK_BYTES
    assert stored(server) == [50, 22, 2] and (done.log_requests, done.stopped, done.pinned) == (16, "budget", 3)
    again = warm(log(), **arguments)
    assert (again.cached, again.warmed, len(server.requests)) == (3, 0, 3)


def test_what_no_two_requests_share_is_left_out_and_tenants_share_nothing(server, store):
    salted = [{**record, "cache_salt": f"tenant {number}"} for number, record in enumerate(log())]
    summary = warm([*log(), *salted, {"prompt": 5}], server=server.url, store=store, budget="1GiB")
    assert stored(server) == [50, 50, 50] and server.computed_blocks == 2 + 3 * 48
    assert (summary.failed, summary.stopped) == (1, None)


def test_a_time_budget_takes_the_best_first_and_is_no_failure(plain):
    plain.before = lambda body: time.sleep(1.1 * (POPULAR in body["messages"][0]["content"]))
    summary = warm(
        [r for r in log() if r["messages"][0]["content"][0] in "AB"], server=plain.url, budget="1s", concurrency=1
    )
    assert summary.ok and summary.stopped == "budget"
    assert not any(MIDDLING in request["messages"][0]["content"] for request in plain.requests)
    assert "size of a block" in warm(log(), server=plain.url, budget="1GiB").error


def test_a_budget_is_a_size_or_a_time():
    parsed = [parse_budget(text) for text in ("10m", "10M", "1.5 GiB", "90s", 7)]
    assert parsed == [Budget(seconds=600), Budget(10**7), Budget(3 * 2**29), Budget(seconds=90), Budget(7)]


TEXTS = st.text("aé😀", min_size=1, max_size=5).map(lambda text: "".join(char * 50 for char in text))
MESSAGES = st.lists(
    st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": TEXTS}), max_size=2
)
RECORDS = st.one_of(
    st.lists(st.builds(lambda text: {"prompt": text}, TEXTS), min_size=2, max_size=6),
    st.lists(st.builds(lambda text: {"prompt": list(text.encode())}, TEXTS), min_size=2, max_size=6),
    st.lists(
        st.builds(lambda m, text: {"messages": [*m, *chat("", text)[1:]]}, MESSAGES, TEXTS), min_size=2, max_size=6
    ),
)


@settings(max_examples=60)
@given(RECORDS)
def test_each_candidate_begins_as_many_requests_as_it_claims_and_none_is_missed(records):
    prefixes, requests, found = SharedPrefixes(), [tokens_of(record) for record in records], []
    for prompt in require_prompts(records):
        prefixes.add(prompt)
    for candidate in prefixes.ranked():
        first, *others = (tokens_of(example.body()) for example in candidate.prompt.examples())
        found.append(first[: common_length(first, (others or [first])[0])])
        # Where requests part at a change of speaker, the template's few tokens for it are a guess.
        shared = found[-1][: -len("</><user>")] if candidate.prompt.awaits_turn else found[-1]
        assert sum(request[: len(shared)] == shared for request in requests) >= candidate.requests > 1
    best = max((common_length(prefix, requests[0]) for prefix in found), default=0)
    assert best > common_length(requests[0], requests[1]) - 64


def test_tools_parts_and_images_survive_the_tree():
    whole = require_prompts({"messages": pictured(0), "tools": [{"name": "f"}], "cache_salt": "s", "model": "m"})[0]
    other = replace(whole, messages=[{"role": "user", "content": whole.messages[0]["content"][:2]}])
    prefixes = SharedPrefixes()
    for prompt in (whole, whole, other):
        prefixes.add(prompt)
    assert list(prefixes.ranked()) == [(replace(other, is_cut=True), 3), (whole, 2)]


def test_a_prefix_that_comes_late_is_found_in_bounded_memory():
    prefixes = SharedPrefixes(memory_bytes=200_000)
    for number in range(4000):
        start = POPULAR if number % 10 == 0 else RARE if number > 3000 and number % 10 == 1 else ""
        prefixes.add(Prompt(text=start + prose(200, number)))
    assert sum(len(node.edge) + 300 for node in prefixes._nodes()) <= 200_300
    counts = {candidate.prompt.text: candidate.requests for candidate in prefixes.ranked()}
    assert 395 <= counts[POPULAR] <= 400 and 95 <= counts[RARE] <= 100


@pytest.fixture
def old(store):
    """Tokens 1 and 2 fill several packs, and 3 branches off inside one."""
    chains = {
        "cold": kit.chain((7, 8)),
        "hot": kit.chain((1, 10), (2, 10)),
        "branch": kit.chain((1, 6), (3, 4)),
        "sql": kit.chain((4, 3), lora=kv.Lora("sql", "ee" * 32)),
        "retired": kit.chain((4, 3), lora=kv.Lora("retired", "ee" * 32)),
        "salted": kit.chain((5, 3), cache_salt="acme"),
        "image": kit.chain((6, 3), media=[kv.Media("ab", 0, 4)]),
    }
    with kit.open_store(store) as opened:
        assert kit.save(opened, kit.chain((8, 2)))
    with kit.open_store(store, keep_tokens=True) as opened:
        assert kit.save(opened, chains["hot"].head(8))
        assert all(kit.save(opened, chain) for chain in chains.values())
        for name in ("hot", "hot", "branch"):
            opened.touch(chains[name])
    with StandIn(store, weights="cd") as server:
        yield server


def new_blocks(server):
    stretches = ([(1, 10), (2, 10)], [(1, 6), (3, 4)], [(7, 8)])
    return [server.store.lookup(kit.chain(*each, ns=server.namespace)) for each in stretches]


def test_an_old_namespace_is_recomputed_and_what_cannot_be_is_reported(old, store):
    summary = warm(from_namespace=kit.NS.id[:8], server=old.url, store=store)
    assert summary.ok and new_blocks(old) == [20, 10, 8] and old.computed_blocks == 20 + 4 + 8 + 3
    assert old.stored_tokens({"model": "sql", "prompt": [4] * 12}) == 12
    assert summary.skipped == {"salted": 1, "media": 1, "no_tokens": 1, "adapter_not_served": 1}


def test_the_hottest_of_an_old_namespace_come_first(old, store):
    assert warm(from_namespace=kit.NS.id, server=old.url, store=store, budget=22 * BLOCK_BYTES).ok
    assert new_blocks(old) == [20, 8, 0]


def test_an_old_namespace_must_be_another_and_have_tokens(server, store):
    assert kit.save(server.store, kit.chain((1, 2)))
    with pytest.raises(kv.InputError, match="keep_tokens"):
        warm(from_namespace=kit.NS.id, server=server.url, store=store)
    with kit.open_store(store, keep_tokens=True) as opened:
        assert kit.save(opened, kit.chain((2, 2)))
    with pytest.raises(kv.InputError, match="already uses"):
        warm(from_namespace=kit.NS.id, server=server.url, store=store)
