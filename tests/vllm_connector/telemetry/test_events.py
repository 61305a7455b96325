"""KV events as a router gets them: from a ZMQ subscriber on loopback, decoded with vLLM's own classes."""

import contextlib
import functools
import subprocess
import sys
import threading
from types import SimpleNamespace

import msgspec
import pytest
import torch
import zmq
from PIL import Image

from kvoffload import Namespace
from tests.rig import BLOCK, Engine, Prompt, Server, random_tokens, tiny_adapter, tiny_model, wait_until
from tests.rig.engine import scheduler_of
from tests.tiers.kit import run_cli
from tests.vllm_connector.identity.support import HIT, TOKENS
from tests.vllm_connector.support import from_store, settle, warnings_in


class Router:
    def __init__(self, socket):
        self._socket = socket
        self._events = []
        # vLLM connects to an endpoint that names no wildcard, so it listens on nothing.
        port = socket.bind_to_random_port("tcp://127.0.0.1")
        self.config = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": f"tcp://127.0.0.1:{port}"}

    def events(self, kind, medium):
        from vllm.distributed.kv_events import KVEventBatch

        while self._socket.poll(0):
            self._events += msgspec.msgpack.decode(self._socket.recv_multipart()[-1], type=KVEventBatch).events
        return [event for event in self._events if type(event).__name__ == kind and event.medium == medium]

    def blocks(self, medium):
        """Everything that was said of each block, however the events were cut."""
        described = {}
        for event in self.events("BlockStored", medium):
            parents = [event.parent_block_hash, *event.block_hashes]
            for n, block_hash in enumerate(event.block_hashes):
                tokens = event.token_ids[n * event.block_size :][: event.block_size]
                extra = event.extra_keys[n] if event.extra_keys else None
                group = event.group_idx, event.kv_cache_spec_kind
                described[block_hash] = (extra, parents[n], tokens, event.lora_id, event.lora_name, group)
        return described

    def removed(self, medium="STORAGE"):
        return [block_hash for event in self.events("BlockRemoved", medium) for block_hash in event.block_hashes]

    def listening_to(self, start):
        """The socket subscribes to a new publisher only while it is polled, and a start may send events."""
        has_started = threading.Event()

        def poll():
            while not has_started.wait(0.01):
                self._socket.poll(0)

        (thread := threading.Thread(target=poll)).start()
        try:
            return start()
        finally:
            has_started.set()
            thread.join()

    def join(self, engine):
        """A subscription takes a moment to reach the publisher, which drops what it sends before."""
        prompts = (Prompt(random_tokens(BLOCK + 1, seed), sampling=BYPASS) for seed in range(100, 10**4))
        if isinstance(engine, Server):
            wait_until(lambda: engine.ask(next(prompts).tokens, 1, **BYPASS["extra_args"]) and self.blocks("GPU"))
        else:
            wait_until(lambda: engine.ask(next(prompts), 1) and self.blocks("GPU"))


BYPASS = {"extra_args": {"kv_transfer_params": {"kvoffload": "off"}}}


@pytest.fixture
def router():
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe(b"")
        yield Router(socket)


def with_events(router, model, store, **arguments):
    engine = Engine(model, store, kv_events_config=router.config, **arguments)
    router.join(engine)
    return engine


def announced(router, engine, count):
    """`LLM` steps only while it has requests."""
    wait_until(lambda: engine.ask([1], 1) and len(router.blocks("STORAGE")) >= count)
    ours = router.blocks("STORAGE")
    assert len(ours) == count
    return ours


@pytest.mark.engine
def test_a_server_announces_saves_while_idle_and_withdraws_what_another_process_purged(router, tmp_path):
    store, adapter = tmp_path / "store", tiny_adapter(tmp_path / "foo")
    options = {"kv_events_config": router.config, "enable_lora": True, "lora_modules": [f"foo={adapter}"]}
    with Server(tiny_model(), store, **options) as server:
        router.join(server)
        server.ask(TOKENS, model="foo", cache_salt="acme")
        wait_until(lambda: len(router.blocks("STORAGE")) == 5)
        salted = router.blocks("STORAGE")
        assert salted.items() <= router.blocks("GPU").items()
        assert [block[0] for block in salted.values()] == [("foo", "acme"), *[("foo",)] * 4]
        server.ask(TOKENS)
        wait_until(lambda: len(router.blocks("STORAGE")) == 10)

        command = ["purge", "--store", store, "--salt", "acme", "--yes"]
        subprocess.run([sys.executable, "-c", "from kvoffload.cli.app import main; main()", *command], check=True)
        wait_until(lambda: server.ask([1], 1) and router.removed())
        assert router.removed() == list(reversed(salted))


@pytest.mark.engine
def test_images_keep_their_untagged_shape_and_a_restart_announces_what_it_loads(router, tmp_path):
    text = "h" * (BLOCK + 5) + "<image>" + "t" * BLOCK
    prompt = Prompt(text, image=Image.new("RGB", (64, 64), "red"), salt="acme")
    with Engine(tiny_model("llava"), tmp_path / "store") as engine:
        engine.ask(prompt)
    with with_events(router, tiny_model("llava"), tmp_path / "store") as engine:
        assert engine.ask(prompt).cached == 4 * BLOCK
        ours = announced(router, engine, 4)
        assert ours.items() <= router.blocks("GPU").items()
        extra_keys = [block[0] for block in ours.values()]
        identifier = extra_keys[1][0][0]
        assert extra_keys == [("acme",), *[([identifier, offset],) for offset in (5, 5 - BLOCK, 5 - 2 * BLOCK)]]

        engine.forget()  # AllBlocksCleared, at which a router drops our blocks too
        engine.ask([1], 1)
        engine.ask(prompt)
        wait_until(lambda: engine.ask([1], 1) and len(router.events("BlockStored", "STORAGE")) == 2)


@pytest.mark.engine
@pytest.mark.parametrize("disk_size", [0, "1GiB"])
def test_blocks_in_ram_are_announced_as_cpu_for_as_long_as_they_are_there(router, tmp_path, disk_size):
    settings = {"ram_size": "2MiB", "disk_size": disk_size}  # which holds 32 blocks
    with with_events(router, tiny_model(), tmp_path / "store", settings=settings) as engine:
        engine.ask(TOKENS)
        wait_until(lambda: engine.ask([1], 1) and len(router.blocks("CPU")) == HIT // BLOCK)
        in_ram = router.blocks("CPU")
        assert in_ram.items() <= router.blocks("GPU").items()
        seeds = iter(range(1000, 2000))
        wait_until(
            lambda: engine.ask(random_tokens(8 * BLOCK, next(seeds)), 1) and {*router.removed("CPU")} & {*in_ram}
        )
    assert in_ram.items() <= router.blocks("STORAGE").items() if disk_size else not router.blocks("STORAGE")
    assert not router.removed("STORAGE")


@pytest.mark.engine
def test_a_hybrid_model_announces_its_full_attention_group(router, tmp_path):
    with with_events(router, tiny_model("gemma3"), tmp_path / "store") as engine:
        engine.ask(TOKENS)
        ours = announced(router, engine, HIT // BLOCK)
    theirs = [event for event in router.events("BlockStored", "GPU") if event.kv_cache_spec_kind == "full_attention"]
    assert list(ours) == theirs[-1].block_hashes
    assert {block[-1] for block in ours.values()} == {(theirs[-1].group_idx, "full_attention")}


@contextlib.contextmanager
def announcing(lookups=None):
    """An announcer whose stored blocks hold two of the engine's, over a set that stands for the index."""
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256_cbor
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.request import Request

    from kvoffload_vllm.telemetry.events import Announcer

    init_none_hash(sha256_cbor)
    manager = SimpleNamespace(
        block_pool=BlockPool(4, True, 2, True),
        kv_cache_event_metadata=[("full_attention", None)],
        coordinator=SimpleNamespace(single_type_managers=[SimpleNamespace(block_size=2)]),
        take_events=list,
    )
    namespace, index, events = Namespace("tiny", "ab", 4, (8,), "uint8"), set(), []
    announcer = Announcer(
        manager, namespace, lookups or {"STORAGE": lambda chain: sum(h in index for h in chain.hashes)}
    )

    def offer(tokens, stored=True, **fields):
        hasher, chain = get_request_block_hasher(2, sha256_cbor), namespace.chain(tokens)
        index.update(chain.hashes if stored else ())
        announcer.offer(Request(str(tokens), tokens, SamplingParams(), None, block_hasher=hasher, **fields), chain)
        return chain.hashes

    def next_event():
        wait_until(lambda: events.extend(announcer.take_events()) or events)
        return events.pop(0)

    try:
        yield offer, next_event, index
    finally:
        announcer.close()


@pytest.mark.slow
def test_only_what_the_index_has_is_announced_and_a_shared_head_outlives_one_tail():
    with announcing() as (offer, next_event, index):
        late = offer([9] * 4, stored=False)
        first = offer([1] * 4 + [2] * 4)
        trunk = next_event()
        second = offer([1] * 4 + [3] * 4)
        branch = next_event()
        assert (trunk.token_ids, trunk.block_size, trunk.parent_block_hash) == ([1] * 4 + [2] * 4, 2, None)
        assert (branch.token_ids, branch.parent_block_hash) == ([3] * 4, trunk.block_hashes[1])
        index.update(late)
        assert next_event().token_ids == [9] * 4
        index.remove(first[1])
        assert next_event().block_hashes == trunk.block_hashes[:1:-1]
        index.difference_update(second)
        assert next_event().block_hashes == (trunk.block_hashes[:2] + branch.block_hashes)[::-1]


@pytest.mark.slow
def test_embeddings_come_last_and_bare_and_what_no_longer_fits_is_withdrawn(monkeypatch):
    monkeypatch.setattr("kvoffload_vllm.telemetry.events.MAX_BLOCKS", 1)
    with announcing() as (offer, next_event, _):
        offer([0] * 4, cache_salt="acme", prompt_embeds=torch.ones(4, 8))
        first = next_event()
        (salt, digest), (same_digest,) = first.extra_keys
        assert (salt, type(digest), same_digest) == ("acme", bytes, digest)
        offer([1] * 4)
        assert next_event().token_ids == [1] * 4
        assert next_event().block_hashes == first.block_hashes[::-1]


def list_at_once():
    from kvoffload_vllm.telemetry import events

    events.INVENTORY_DELAY_SECONDS = 0.5


def rebuilt_prefixes(router):
    """The token sequences that a router would credit the store with, from the events alone, in their order."""
    blocks = router.blocks("STORAGE")
    for block_hash in router.removed():
        del blocks[block_hash]
    tokens = {None: []}
    for block_hash, (_, parent, own, *_) in blocks.items():
        tokens[block_hash] = tokens[parent] + own
    parents = {block[1] for block in blocks.values()}
    return [(blocks[it][4], tokens[it]) for it in blocks if it not in parents]


@pytest.mark.engine
def test_an_idle_server_announces_what_was_stored_before_it_started(router, tmp_path):
    store, adapter = tmp_path / "store", tiny_adapter(tmp_path / "foo")
    cold, hot, tuned, tuned_too = (random_tokens(3 * BLOCK + 1, seed) for seed in range(4))
    branch = hot[:BLOCK] + random_tokens(BLOCK + 1, seed=9)
    with Engine(tiny_model(), store, settings={"keep_tokens": True}, enable_lora=True) as engine:
        for prompt in (branch, hot, hot, hot, cold, Prompt(TOKENS, salt="acme")):
            from_store(engine, prompt, 1)
        engine.generate([Prompt(tokens, lora=("foo", adapter)) for tokens in (tuned, tuned_too)], 1)
    options = {"kv_events_config": router.config, "enable_lora": True, "lora_modules": [f"foo={adapter}"]}
    start = functools.partial(Server, tiny_model(), store, settings={"keep_tokens": True}, before=list_at_once)
    with router.listening_to(lambda: start(**options)) as server:
        wait_until(lambda: len(router.blocks("STORAGE")) == 7)
        assert rebuilt_prefixes(router) == [(None, prompt[:-1]) for prompt in (hot, cold, branch)]

        # An adapter's follow once a request has told its id and path.
        assert server.ask(tuned, 1, model="foo").cached == 3 * BLOCK
        wait_until(lambda: len(router.blocks("STORAGE")) == 13)
        assert rebuilt_prefixes(router)[3:] == [("foo", tuned[:-1]), ("foo", tuned_too[:-1])]

        ours = router.blocks("STORAGE")
        asked = [(cold, server.model), (hot, server.model), (branch, server.model), (tuned_too, "foo")]
        assert all(server.ask(prompt, 1, model=model).cached == len(prompt) - 1 for prompt, model in asked)
        wait_until(lambda: ours.items() <= router.blocks("GPU").items())

        run_cli("config", "--store", store, "mode=off")
        wait_until(lambda: not rebuilt_prefixes(router))
        assert "needs token ids" not in server.log


@pytest.mark.engine
def test_without_keep_tokens_the_engine_says_that_routers_will_not_know(router, tmp_path):
    with Engine(tiny_model(), tmp_path, kv_events_config=router.config) as engine:
        (warning,) = warnings_in(engine.log)
    assert "routers" in warning and "keep_tokens" in warning


@pytest.mark.engine
def test_the_inventory_keeps_to_its_rate(tmp_path):
    def tokens_listed_each_second(llm):
        from kvoffload_vllm.telemetry import inventory

        scheduler, clock = scheduler_of(llm), SimpleNamespace(now=1000.0)
        inventory.TOKENS_PER_SECOND = 10 * BLOCK
        inventory.time = SimpleNamespace(monotonic=lambda: clock.now, sleep=lambda seconds: None)
        side = scheduler.connector
        listing = inventory.Inventory(
            llm.llm_engine.vllm_config, scheduler.kv_cache_manager, side.scheduler.namespace, side.store
        )
        listing.begin()
        listed = [0, 0, 0]
        for tick in range(60):
            clock.now += 0.05
            listed[tick // 20] += sum(request.num_tokens for request, _ in listing.due())
        return listed

    with Engine(tiny_model(), tmp_path, settings={"keep_tokens": True}) as engine:
        engine.generate([random_tokens(2 * BLOCK + 1, seed) for seed in range(12)], 1)
        engine.call(settle)
        listed = engine.call(tokens_listed_each_second)
    assert sum(listed) == 24 * BLOCK and max(listed) <= 12 * BLOCK


@pytest.mark.slow
def test_a_save_that_lands_between_two_lookups_is_announced_in_both_media():
    asked = []

    def lookup(chain):
        asked.append(chain)
        return len(chain) if len(asked) > 1 else 0

    with announcing({"CPU": lookup, "STORAGE": lookup}) as (offer, next_event, _):
        offer(list(range(8)))
        assert [next_event().medium, next_event().medium] == ["CPU", "STORAGE"]
