"""Adapters, images and embeddings on a real engine: KV goes only under the identity of what computed it."""

import shutil

import pytest
import torch
from PIL import Image

from kvoffload_vllm.versions import installed
from tests.rig import BLOCK, Engine, Prompt, has_real_kernels, random_tokens, tiny_adapter, tiny_model
from tests.vllm_connector.identity.support import HIT, TOKENS, ask_once, assert_refused, copy_of, uncached
from tests.vllm_connector.support import look_up_in_step

pytestmark = pytest.mark.engine

LORA = {"enable_lora": True, "max_loras": 1, "max_cpu_loras": 1}
LONGER = TOKENS + random_tokens(3 * BLOCK, seed=1)


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return [tiny_adapter(tmp_path_factory.mktemp("adapter"), seed) for seed in range(2)]


@pytest.fixture(scope="module")
def expected(versions):
    """By version, then for TOKENS and LONGER."""
    with Engine(tiny_model(), **LORA) as engine:
        answers = [
            [engine.ask(Prompt(tokens, lora=(folder.name, folder))).tokens for tokens in (TOKENS, LONGER)]
            for folder in versions
        ]
    assert answers[0][0] != answers[1][0] != uncached()
    return answers


def ask(engine, prompt):
    answer = engine.ask(prompt)
    return answer.cached, answer.tokens


def test_base_adapter_and_salt_share_nothing_and_each_hits_under_other_ids_and_paths(tmp_path, versions, expected):
    store, (first, second) = tmp_path / "store", versions
    with Engine(tiny_model(), store, **LORA) as engine:
        assert ask(engine, TOKENS) == (0, uncached())
    with Engine(tiny_model(), store, **LORA) as engine:
        assert ask(engine, Prompt(TOKENS, lora=("foo", first))) == (0, expected[0][0])
        assert ask(engine, Prompt(TOKENS, salt="foo")) == (0, uncached())
        assert ask(engine, Prompt(TOKENS, lora=("bar", second))) == (0, expected[1][0])
    with Engine(tiny_model(), store, **LORA) as engine:
        assert ask(engine, Prompt(TOKENS, lora=("bar", copy_of(second, tmp_path / "moved")))) == (HIT, expected[1][0])
        assert ask(engine, Prompt(TOKENS, lora=("foo", first))) == (HIT, expected[0][0])
        assert ask(engine, Prompt(TOKENS, salt="foo")) == (HIT, uncached())


def test_a_base_request_that_shared_a_step_with_an_adapter_leaves_none_of_its_kv_in_the_store(tmp_path, versions):
    """On the CPU, vLLM 0.32 applies the adapter to both."""
    with Engine(tiny_model(), tmp_path, enable_lora=True) as engine:
        engine.call(look_up_in_step)
        engine.ask(Prompt([1], lora=("foo", versions[0])))
        engine.generate([Prompt(TOKENS[::-1], lora=("foo", versions[0])), TOKENS])
        engine.ask(TOKENS)
    assert ask_once(tiny_model(), tmp_path) == (0 if installed() == (0, 32) else HIT, uncached())


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_adapter_overwritten_between_engines_or_after_it_was_loaded(tmp_path, versions, expected, ranks):
    store, lora = tmp_path / "store", ("foo", copy_of(versions[0], tmp_path / "foo"))
    arguments = LORA | {"tensor_parallel_size": ranks}
    with Engine(tiny_model(), store, **arguments) as engine:
        assert ask(engine, Prompt(TOKENS, lora=lora)) == (0, expected[0][0])
        copy_of(versions[1], lora[1])
        assert ask(engine, Prompt(LONGER, lora=lora)) == (HIT, expected[0][1])
    with Engine(tiny_model(), store, **arguments) as engine:
        assert ask(engine, Prompt(LONGER, lora=lora)) == (0, expected[1][1])
    # Several ranks stop saving once the files change, since one of them may read them again.
    kept = HIT + 3 * BLOCK if ranks == 1 else HIT
    with Engine(tiny_model(), store, **arguments) as engine:
        assert ask(engine, Prompt(LONGER, lora=("foo", versions[0]))) == (kept, expected[0][1])


def test_an_adapter_loaded_ahead_of_its_first_request_is_not_taken_for_the_files(tmp_path, versions, expected):
    store, lora = tmp_path / "store", ("foo", copy_of(versions[1], tmp_path / "foo"))
    with Engine(tiny_model(), store, **LORA) as engine:
        engine.ask(Prompt(TOKENS, lora=lora))
    copy_of(versions[0], lora[1])
    with Engine(tiny_model(), store, **LORA) as engine:
        engine.call(add_adapter, *lora)
        copy_of(versions[1], lora[1])
        assert engine.ask(Prompt(TOKENS, lora=lora)).tokens == expected[0][0]
        engine.ask(Prompt(LONGER, lora=lora))
    with Engine(tiny_model(), store, **LORA) as engine:
        assert ask(engine, Prompt(LONGER, lora=("foo", versions[0]))) == (HIT + 3 * BLOCK, expected[0][1])


def add_adapter(llm, name, path, **options):
    from vllm.lora.request import LoRARequest

    return llm.llm_engine.add_lora(LoRARequest(name, 1, str(path), **options))


@pytest.mark.parametrize("reload", ["eviction", "load_inplace"])
def test_nothing_is_saved_on_top_of_an_older_adapters_kv(tmp_path, versions, expected, reload):
    store, lora = tmp_path / "store", ("foo", copy_of(versions[0], tmp_path / "foo"))
    with Engine(tiny_model(), store, **LORA) as engine:
        engine.ask(Prompt(TOKENS, lora=lora))
        copy_of(versions[1], lora[1])
        if reload == "eviction":
            engine.ask(Prompt([1, 2], lora=("bar", versions[1])))
        else:
            engine.call(add_adapter, *lora, load_inplace=True)
        # The engine's own cache serves the old adapter's head to the new one.
        assert engine.ask(Prompt(LONGER, lora=lora)).cached == HIT
        engine.forget()
        assert ask(engine, Prompt(TOKENS, lora=lora)) == (0, expected[1][0])
        assert_refused(engine, "adapter_changed", "new name")
    for version, cached in [(1, 0), (0, HIT)]:
        with Engine(tiny_model(), store, **LORA) as engine:
            assert ask(engine, Prompt(LONGER, lora=("foo", versions[version]))) == (cached, expected[version][1])


def test_an_adapter_whose_files_are_gone_is_known_by_what_was_loaded(tmp_path, versions, expected):
    store, lora = tmp_path / "store", ("foo", copy_of(versions[0], tmp_path / "foo"))
    with Engine(tiny_model(), store, **LORA) as engine:
        engine.call(add_adapter, *lora)
        shutil.rmtree(lora[1])
        engine.ask(Prompt(TOKENS, lora=lora))
    with Engine(tiny_model(), store, **LORA) as engine:
        assert ask(engine, Prompt(TOKENS, lora=("foo", versions[0]))) == (HIT, expected[0][0])


HEAD, TAIL = "h" * (2 * BLOCK + 5), "t" * (2 * BLOCK)  # the image begins in the third block
WITH_IMAGE = 6 * BLOCK
NO_MEDIA_CACHE = {"mm_processor_cache_gb": 0}


def pictured(image, uuid=None, head=HEAD, tail=TAIL):
    picture = Image.frombytes("RGB", (64, 64), bytes(random_tokens(64 * 64 * 3, seed=image)))
    return Prompt(f"{head}<image>{tail}", image=picture, extra={"multi_modal_uuids": {"image": [uuid]}} if uuid else {})


@pytest.fixture(scope="module")
def seen():
    prompts = {"a": pictured(0), "b": pictured(1), "moved": pictured(0, head=HEAD + "h")}
    with Engine(tiny_model("llava")) as engine:
        answers = {name: engine.ask(prompt).tokens for name, prompt in prompts.items()}
    assert answers["a"] != answers["b"]
    return answers


def test_images_are_known_by_content_and_offset_and_never_by_id(tmp_path, seen):
    store, model = tmp_path / "store", tiny_model("llava")
    with Engine(model, store) as engine:
        assert ask(engine, pictured(0, "photo")) == (0, seen["a"])
    with Engine(copy_of(model, tmp_path / "moved"), store) as engine:
        for prompt, answer in [
            (pictured(1, "photo"), (2 * BLOCK, seen["b"])),
            (pictured(0, head=HEAD + "h"), (2 * BLOCK, seen["moved"])),
            (pictured(0), (WITH_IMAGE, seen["a"])),
        ]:
            assert ask(engine, prompt) == answer
            engine.forget()


def test_ids_that_only_count_requests_do_not_decide_hits(tmp_path, seen):
    store, counters = tmp_path / "store", NO_MEDIA_CACHE | {"enable_prefix_caching": False}
    with Engine(tiny_model("llava"), store, **counters) as engine:
        engine.ask(pictured(0))
    with Engine(tiny_model("llava"), store, **counters) as engine:
        assert ask(engine, pictured(1)) == (2 * BLOCK, seen["b"])
        assert ask(engine, pictured(0)) == (WITH_IMAGE, seen["a"])


def test_a_uuid_reused_in_one_engine_stores_nothing_under_the_second_image(tmp_path, seen):
    store = tmp_path / "store"
    with Engine(tiny_model("llava"), store, **NO_MEDIA_CACHE) as engine:
        engine.ask(pictured(0, "photo"))
        assert engine.ask(pictured(1, "photo")).tokens == seen["a"], "the engine's own cache should be fooled"
        assert_refused(engine, "media_id_reused", "different uuids")
    with Engine(tiny_model("llava"), store) as engine:
        assert ask(engine, pictured(1)) == (2 * BLOCK, seen["b"])
        assert ask(engine, pictured(0)) == (WITH_IMAGE, seen["a"])


@pytest.mark.skipif(not has_real_kernels(), reason="the official wheel's CPU runner refuses prompt embeddings")
def test_two_sets_of_embeddings_share_only_their_equal_head(tmp_path):
    first = torch.randn(len(TOKENS), 128, generator=torch.Generator().manual_seed(0))
    second = torch.cat([first[: 2 * BLOCK], -first[2 * BLOCK :]])
    prompts = [Prompt(extra={"prompt_embeds": embeds}) for embeds in (first, second)]
    with Engine(tiny_model(), enable_prompt_embeds=True) as engine:
        answers = [engine.ask(prompt).tokens for prompt in prompts]
    assert answers[0] != answers[1]
    with Engine(tiny_model(), tmp_path / "store", enable_prompt_embeds=True) as engine:
        assert ask(engine, prompts[0]) == (0, answers[0])
    with Engine(tiny_model(), tmp_path / "store", enable_prompt_embeds=True) as engine:
        assert ask(engine, prompts[1]) == (2 * BLOCK, answers[1])
        assert ask(engine, prompts[0]) == (HIT, answers[0])
        assert engine.ask([0] * len(TOKENS)).cached == 0
