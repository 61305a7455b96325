"""The main job: a second process serves what the first computed."""

import pytest

from kvoffload import Namespace, Store
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.records import Records
from tests.rig import BLOCK, SMOLLM, Engine, Prompt, Server, random_tokens, tiny_adapter, tiny_model, wait_until
from tests.vllm_connector.support import FULL_HIT, PROMPT, counters, outcome, packs, settle, uncached

pytestmark = pytest.mark.engine


def stored_blocks(store, prompt):
    namespaces = Records(Layout(store)).namespaces().values()
    with Store(store, mode="read_only") as reader:
        return max((reader.lookup(namespace.chain(prompt)) for namespace in namespaces), default=0)


def test_every_full_block_short_of_the_last_token_hits_and_nothing_is_written_again(tmp_path):
    lengths = {BLOCK - 1: 0, BLOCK: 0, BLOCK + 1: BLOCK, 4 * BLOCK: 3 * BLOCK, 40 * BLOCK + 5: 40 * BLOCK}
    prompts = [random_tokens(length, seed=length) for length in lengths]
    right = uncached(tiny_model(), prompts)
    first = Engine(tiny_model(), tmp_path, max_num_batched_tokens=200)
    try:
        assert [outcome(answer) for answer in first.generate(prompts)] == [(0, tokens) for tokens in right]
        first.call(settle)
    finally:
        first.kill()
    written = packs(tmp_path)
    with Engine(tiny_model(), tmp_path, settings={"ram_size": 0}) as second:
        answers = second.generate(prompts)
        counts = second.call(counters)
    assert [outcome(answer) for answer in answers] == list(zip(lengths.values(), right, strict=True))
    assert (counts["requests.hit"], counts["hit_tokens.disk"]) == (3, sum(lengths.values()))
    assert packs(tmp_path) == written


def test_vllm_serve_hits_after_kill_9_under_another_hash_seed(tmp_path, right_tokens):
    first = Server(tiny_model(), tmp_path)
    try:
        assert outcome(first.ask(PROMPT)) == (0, right_tokens)
        wait_until(lambda: stored_blocks(tmp_path, PROMPT) * BLOCK == FULL_HIT)
    finally:
        first.kill()
    written = packs(tmp_path)
    with Server(tiny_model(), tmp_path, fresh=True, env={"PYTHONHASHSEED": "7"}) as second:
        assert outcome(second.ask(PROMPT)) == (FULL_HIT, right_tokens)
    assert packs(tmp_path) == written


def test_adapter_foo_salt_foo_and_a_plain_request_share_no_block(tmp_path):
    store, adapter = tmp_path / "store", tiny_adapter(tmp_path / "adapter")
    prompts = [Prompt(PROMPT), Prompt(PROMPT, lora=("foo", adapter)), Prompt(PROMPT, salt="foo")]
    right = uncached(tiny_model(), prompts, enable_lora=True)
    assert right[0] != right[1]
    for new in range(len(prompts) + 1):
        with Engine(tiny_model(), store, enable_lora=True) as engine:
            for index, prompt in enumerate(prompts[: new + 1]):
                assert outcome(engine.ask(prompt)) == (FULL_HIT if index < new else 0, right[index])
    hashes = [header.hash_at(block) for header, _ in packs(store) for block in range(header.blocks)]
    assert len(hashes) == len(set(hashes)) == 3 * FULL_HIT // BLOCK


def test_an_entry_under_another_key_schema_is_a_miss(tmp_path, warm_store, right_tokens):
    (current,) = Records(Layout(warm_store)).namespaces().values()
    older = Namespace.from_dict(current.to_dict() | {"key_schema": 1}).chain(PROMPT)
    with Store(tmp_path / "old") as store:
        buffer = store.reserve(older.namespace, 0, len(older))
        buffer.array.fill(0x3F)
        store.submit_save(older, 0, 0, buffer)
        assert store.flush()
    assert [header.key_schema for header, _ in packs(tmp_path / "old")] == [1]
    with Engine(tiny_model(), tmp_path / "old") as engine:
        assert outcome(engine.ask(PROMPT)) == (0, right_tokens)


@pytest.mark.model
def test_vllm_serve_hits_after_a_restart_with_a_real_model(tmp_path):
    text = "The lighthouse keeper wrote down the weather every morning. " * 14 + "What did the keeper do?"
    answers = []
    for _ in range(2):
        with Server(SMOLLM, tmp_path, kv_cache_memory_bytes=128 << 20) as server:
            answers.append(server.ask(text))
            length = server.client.post("/tokenize", json={"prompt": text}).json()["count"]
    assert answers[0].cached == 0
    assert outcome(answers[1]) == ((length - 1) // BLOCK * BLOCK, answers[0].tokens)
    assert answers[1].cached > 100
