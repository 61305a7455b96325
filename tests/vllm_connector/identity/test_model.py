"""A hit needs the same weights and config, wherever they lie and whatever they are called."""

import functools
import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from kvoffload import fingerprint
from tests.rig import Engine, has_real_kernels, tiny_model
from tests.vllm_connector.identity.support import HIT, TOKENS, ask_once, assert_refused, copy_of, packs, uncached

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def warmed(tmp_path_factory):
    store = tmp_path_factory.mktemp("warm") / "store"
    assert ask_once(tiny_model(), store) == (0, uncached())
    return store


@pytest.fixture
def store(warmed, tmp_path):
    """Holds TOKENS as computed by the tiny model."""
    return shutil.copytree(warmed, tmp_path / "store")


def test_other_weights_at_the_same_path_miss_and_the_first_hit_again(store, tmp_path):
    assert uncached(1) != uncached()
    model = copy_of(tiny_model(seed=1), tmp_path / "model")
    assert ask_once(model, store) == (0, uncached(1))
    copy_of(tiny_model(), model)
    assert ask_once(model, store) == (HIT, uncached())


def test_names_capacities_and_secrets_take_no_part(store, tmp_path):
    harmless = {
        "served_model_name": "renamed",
        "max_model_len": 1024,
        "kv_cache_memory_bytes": 16 << 20,
        "max_num_seqs": 4,
        "seed": 7,
        "enable_lora": True,
        "enable_prefix_caching": False,
        "load_format": "safetensors",
        "hf_token": "hf_not_a_real_token",
    }
    assert ask_once(copy_of(tiny_model(), tmp_path / "elsewhere"), store, **harmless) == (HIT, uncached())
    assert not any(b"hf_not_a_real" in path.read_bytes() for path in (store / "namespaces").iterdir())


def older_key_schema():
    from kvoffload.keys.namespace import Namespace

    Namespace.__init__.__kwdefaults__["key_schema"] = 1


@pytest.mark.parametrize(
    "change",
    [
        {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}},
        {"dtype": "bfloat16"},
        {"block_size": 64},
        {"before": older_key_schema},
    ],
    ids=["rope", "dtype", "block size", "key schema"],
)
def test_another_config_misses(store, change):
    with Engine(tiny_model(), **change) as plain:
        expected = plain.ask(TOKENS).tokens
    before = packs(store)
    assert ask_once(tiny_model(), store, **change) == (0, expected)
    assert set(before) < set(packs(store)), "it should have saved beside the first config's KV"


def test_each_revision_of_a_hub_model_is_its_own_content(store, tmp_path):
    repo = tmp_path / "hub" / "models--acme--tiny"
    (repo / "refs").mkdir(parents=True)
    for branch, seed in [("main", 0), ("tuned", 1)]:
        copy_of(tiny_model(seed=seed), repo / "snapshots" / (str(seed) * 40))
        (repo / "refs" / branch).write_text(str(seed) * 40)

    def use_only_this_cache():
        from huggingface_hub import constants

        constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(repo.parent), True

    ask = functools.partial(ask_once, "acme/tiny", store, before=use_only_this_cache, env={"HF_HUB_OFFLINE": "1"})
    assert ask(revision="tuned") == (0, uncached(1))
    assert ask() == (HIT, uncached())


def test_weights_replaced_while_they_load_are_unknown(store, tmp_path):
    model, other = copy_of(tiny_model(), tmp_path / "model"), tiny_model(seed=1)

    def replace_them_once_chosen():
        from vllm.model_executor.model_loader import default_loader

        read = default_loader.safetensors_weights_iterator

        def replace_and_read(*args, **kwargs):
            copy_of(other, model)
            return read(*args, **kwargs)

        default_loader.safetensors_weights_iterator = replace_and_read

    before = packs(store)
    with Engine(model, store, before=replace_them_once_chosen) as engine:
        answer = engine.ask(TOKENS)
        assert_refused(engine, "weights_unknown", "weights_id")
    assert (answer.cached, answer.tokens, packs(store)) == (0, uncached(1), before)


def test_weights_replaced_after_the_start_do_not_rename_the_engines_kv(tmp_path):
    model, store = copy_of(tiny_model(), tmp_path / "model"), tmp_path / "store"
    with Engine(model, store) as engine:
        copy_of(tiny_model(seed=1), model)
        engine.ask(TOKENS)
    assert ask_once(model, store) == (0, uncached(1))
    assert ask_once(tiny_model(), store) == (HIT, uncached())
    assert any((store / "fingerprints").iterdir())


@pytest.mark.skipif(has_real_kernels(), reason="vLLM 0.32 finds no shards in subfolders")
def test_shards_that_the_folders_fingerprint_leaves_out_still_count(tmp_path):
    model = copy_of(tiny_model(), tmp_path / "model")
    names = load_file(model / "model.safetensors")
    (model / "model.safetensors").rename(model / "unused.bin")
    index = {"weight_map": dict.fromkeys(names, ".shards/model.safetensors")}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    for seed, cached in [(0, 0), (1, 0), (0, HIT)]:
        copy_of(tiny_model(seed=seed), model / ".shards")
        assert ask_once(model, tmp_path / "store") == (cached, uncached(seed))


def test_dummy_weights_never_pass_for_the_files_beside_them(store):
    before = packs(store)
    with Engine(tiny_model(), store, load_format="dummy") as engine:
        assert engine.ask(TOKENS).cached == 0
        assert_refused(engine, "weights_unknown", "weights_id")
    assert packs(store) == before


def test_weights_id_vouches_without_reading_files_and_a_forgotten_one_still_misses(tmp_path):
    store, settings = tmp_path / "store", {"weights_id": fingerprint(tiny_model())}

    def forbid_fingerprints():
        from kvoffload.connector import files

        del files.fingerprint_since, files.fingerprint_checkpoint

    ask = functools.partial(ask_once, store=store, settings=settings, before=forbid_fingerprints)
    assert ask(tiny_model()) == (0, uncached())
    assert ask(tiny_model(), enable_lora=True) == (HIT, uncached())
    tuned, weights = copy_of(tiny_model(), tmp_path / "tuned"), load_file(tiny_model() / "model.safetensors")
    weights["model.layers.1.self_attn.v_proj.weight"][5, 7] += 30  # one value, which the sample passes over
    save_file(weights, tuned / "model.safetensors")
    cached, tokens = ask(tuned)
    assert (cached, tokens != uncached()) == (0, True)


def test_a_second_model_loaded_with_the_first_is_part_of_the_identity(store):
    def with_draft(draft):
        def load_it_as_a_speculator_would():
            import copy

            from vllm.model_executor.model_loader import get_model_loader
            from vllm.v1.worker.gpu_worker import Worker

            load_model = Worker.load_model

            def load_both(worker, **kwargs):
                load_model(worker, **kwargs)
                config = copy.copy(worker.model_config)
                config.model = str(draft)
                assert list(get_model_loader(worker.load_config).get_all_weights(config, worker.get_model()))

            Worker.load_model = load_both

        return ask_once(tiny_model(), store, before=load_it_as_a_speculator_would)[0]

    assert [with_draft(tiny_model(seed=seed)) for seed in (1, 2, 1)] == [0, 0, HIT]


@pytest.mark.skipif(not has_real_kernels(), reason="the official wheel's CPU runner has no speculation")
def test_a_real_draft_models_weights_are_part_of_the_identity(store):
    for seed, cached in [(1, 0), (2, 0), (1, HIT)]:
        draft = {"method": "draft_model", "model": str(tiny_model(seed=seed)), "num_speculative_tokens": 2}
        assert ask_once(tiny_model(), store, speculative_config=draft) == (cached, uncached())
