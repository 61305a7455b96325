import copy

import peft
import pytest
import torch
import transformers as hf

from kvoffload.connector.tensor_digests import cross_sums
from kvoffload_transformers import CachedModel
from tests.release import LATEST, run_release
from tests.tiers.kit import entries
from tests.transformers_connector.tiny import hit, make_model, on_each_call, prompt

PREFILL = """
import sys, transformers
from kvoffload_transformers import CachedModel
with CachedModel(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]), sys.argv[2]) as cached:
    cached.prefill(list(map(int, sys.argv[3:])))
"""


def key_weight(model):
    return model.model.layers[0].self_attn.k_proj.weight


def test_the_same_weights_hit_from_memory_and_from_any_path(model, wrap, tmp_path):
    hit(wrap(model))
    for name in ("one", "two"):
        model.save_pretrained(tmp_path / name)
        assert hit(wrap(hf.AutoModelForCausalLM.from_pretrained(tmp_path / name))) == 64


def test_other_weights_at_the_same_path_miss(wrap, tmp_path):
    hits = []
    for seed in (0, 1, 0):
        make_model(seed=seed).save_pretrained(tmp_path / "model")
        hits.append(hit(wrap(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "model"))))
    assert hits == [0, 0, 64]


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.data.mul_(2),
        lambda weight: weight.detach().numpy().put(77, 5.0),
        lambda weight: weight.data.copy_(weight.flip(0)),
        lambda weight: setattr(weight, "data", -weight.data),
    ],
    ids=["data", "numpy", "permuted", "replaced"],
)
def test_weights_changed_in_memory_miss_until_changed_back(model, wrap, change):
    cached, original = wrap(model), key_weight(model).detach().clone()
    hit(cached)
    change(key_weight(model))
    assert [hit(cached), hit(cached)] == [0, 64]
    key_weight(model).data.copy_(original)
    assert hit(cached) == 64


def test_kv_is_not_saved_if_the_weights_change_while_it_is_computed(model, wrap):
    cached, weight = wrap(model), model.model.layers[1].self_attn.k_proj.weight
    original = weight.detach().clone()
    with on_each_call(torch.nn.functional.silu, lambda _: weight.data.mul_(2)):
        cached.generate(prompt(), max_new_tokens=1)
    assert cached.last.bypass == "weights"
    cached.store.flush()
    weight.data.copy_(original)
    assert hit(cached) == 0


def test_five_updates_in_a_row_hit_from_ram_and_stay_off_the_disk(model, wrap, tmp_path):
    cached, twin = wrap(model, ram_size="16MiB"), copy.deepcopy(model)
    replica, original = CachedModel(twin, cached.store), key_weight(model).detach().clone()
    assert [hit(cached), hit(replica)] == [0, 64]
    for _ in range(5):
        for each in (model, twin):
            key_weight(each).data.mul_(1.5)
        assert [hit(cached), hit(cached), hit(replica)] == [0, 64, 64]
    assert sum(entry.blocks for entry in entries(tmp_path / "store")) == 4
    key_weight(model).data.copy_(original)
    assert hit(cached) == 64


def test_weights_that_another_program_began_with_hit_its_kv_after_an_update(model, wrap):
    cached, other = wrap(model, ram_size="16MiB"), make_model(seed=1)
    assert [hit(cached), hit(wrap(other))] == [0, 0]
    model.load_state_dict(other.state_dict())
    assert hit(cached) == 64


def test_the_checksum_for_accelerators_sees_each_change():
    words = torch.randint(1 << 62, (3 * 4093 + 5,), generator=torch.Generator().manual_seed(0))
    variants = [words]
    for one, other in [(0, 1), (0, 4093), (7, 2 * 4093 + 9), (0, -1), (-1, -2)]:
        variants.append(words.clone())
        variants[-1][[one, other]] = words[[other, one]]
    raw = [variant.view(torch.uint8) for variant in variants]
    raw += [raw[0][1:], raw[0][:3], raw[0][:0]]
    assert len({cross_sums(data).numpy().tobytes() for data in raw}) == len(raw)
    assert cross_sums(raw[0][1:]).equal(cross_sums(raw[0][1:].clone()))


def test_settings_that_change_kv_miss(model, wrap):
    cached = wrap(model)
    hit(cached)
    assert hit(wrap(make_model(rope_parameters={"rope_type": "default", "rope_theta": 500.0}))) == 0
    assert hit(wrap(make_model(rms_norm_eps=0.1))) == 0
    with torch.autocast("cpu", torch.bfloat16):
        assert [hit(cached, atol=0.3), hit(cached, atol=0.3)] == [0, 64]
    model.set_attn_implementation("eager")
    assert [hit(cached), hit(cached)] == [0, 64]
    model.set_attn_implementation("sdpa")
    assert hit(cached) == 64
    model.model.layers[0].self_attn.scaling = 1.0
    assert hit(cached) == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_model_misses_one_loaded_in_that_dtype(model, wrap, tmp_path, dtype):
    """The cast also rounds the RoPE table, which is in no checkpoint."""
    cached = wrap(model)
    model.save_pretrained(tmp_path / "model")
    hit(cached)
    model.to(dtype)
    assert [hit(cached, atol=0.3), hit(cached, atol=0.3)] == [0, 64]
    assert hit(wrap(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=dtype)), atol=0.3) == 0


def test_weights_that_cannot_be_read_need_a_weights_id(model, wrap):
    model.register_buffer("elsewhere", torch.empty(4, device="meta"))
    assert hit(wrap(model), bypass="weights") == 0
    assert [hit(wrap(model, weights_id=name)) for name in ("v1", "v1", "v2")] == [0, 64, 0]


def test_a_weights_id_ends_with_the_first_write_to_a_parameter(model, wrap):
    cached = wrap(model, weights_id="v1")
    hit(cached)
    model.load_state_dict(make_model(seed=1).state_dict())
    assert [hit(cached), hit(cached), hit(wrap(make_model(), weights_id="v1"))] == [0, 64, 64]


@pytest.mark.slow
def test_what_the_last_release_stored_still_hits(wrap, tmp_path):
    make_model().save_pretrained(tmp_path / "model")
    run_release(LATEST, "-c", PREFILL, tmp_path / "model", tmp_path / "store", *prompt()[0].tolist())
    assert hit(wrap(make_model().from_pretrained(tmp_path / "model"))) == 64


def lora(**options):
    return peft.LoraConfig(**{"target_modules": ["k_proj", "v_proj"], "init_lora_weights": False} | options)


def adapted(config=None, name="foo", seed=1):
    model = make_model()
    torch.manual_seed(seed)
    config = config or lora()
    config.task_type = "CAUSAL_LM"
    return peft.get_peft_model(model, config, adapter_name=name).eval()


def test_base_adapter_and_salt_of_one_name_share_nothing(model, wrap):
    plain, tuned = wrap(model), wrap(adapted())
    assert [(hit(plain), hit(tuned), hit(plain, cache_salt="foo")) for _ in range(2)] == [(0, 0, 0), (64, 64, 64)]
    assert tuned.chain(prompt()[0]).lora.name == "foo"
    assert tuned.chain(prompt()[0]).namespace == plain.chain(prompt()[0]).namespace


@pytest.mark.parametrize(
    "config",
    [
        lora(),
        lora(use_dora=True),
        lora(target_modules=["embed_tokens"], modules_to_save=["input_layernorm"]),
        peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[], init_ia3_weights=False),
    ],
    ids=["lora", "dora", "modules_to_save", "ia3"],
)
def test_an_adapter_counts_by_content_and_a_disabled_one_not_at_all(model, wrap, config):
    hit(wrap(model))
    cached = wrap(adapted(config))
    assert [hit(cached), hit(wrap(adapted(config))), hit(wrap(adapted(config, seed=2)))] == [0, 64, 0]
    for name, weight in cached.model.named_parameters():
        if ".foo" in name and ".1." not in name:
            weight.data.mul_(1.5)
            assert hit(cached) == 0, name
    with cached.model.disable_adapter():
        assert hit(cached) == 64


def test_only_the_active_adapters_count(wrap):
    cached = wrap(adapted())
    hit(cached)
    cached.model.add_adapter("bar", lora(target_modules=["q_proj", "v_proj"]))
    cached.model.eval()
    assert hit(cached) == 64
    cached.model.set_adapter("bar")
    assert [hit(cached), hit(cached)] == [0, 64]
    cached.model.base_model.set_adapter(["foo", "bar"])
    assert [hit(cached), hit(cached)] == [0, 64]
    cached.model.set_adapter("foo")
    with peft.helpers.rescale_adapter_scale(cached.model, 0.5):
        assert hit(cached) == 0
    assert hit(cached) == 64


def test_an_adapter_overwritten_on_disk_counts_as_it_was_loaded(wrap, tmp_path):
    def load():
        return wrap(peft.PeftModel.from_pretrained(make_model(), tmp_path / "adapter"))

    adapted(name="default").save_pretrained(tmp_path / "adapter")
    old, old_again = load(), load()
    adapted(name="default", seed=2).save_pretrained(tmp_path / "adapter")
    assert [hit(old), hit(load()), hit(old_again), hit(load())] == [0, 0, 64, 64]


def test_a_merged_adapter_is_never_taken_for_the_base(model, wrap):
    hit(wrap(model))
    cached = wrap(adapted())
    cached.model.merge_adapter()
    assert [hit(cached), hit(cached)] == [0, 64]
    unloaded = adapted().merge_and_unload()
    assert [hit(wrap(unloaded)), hit(wrap(unloaded))] == [0, 64]
    with cached.model.disable_adapter():
        assert hit(cached, bypass="weights") == 0


def test_an_adapter_added_through_transformers(model, wrap):
    cached = wrap(model)
    hit(cached)
    model.add_adapter(lora(), "foo")
    model.eval()
    assert [hit(cached), hit(cached)] == [0, 64]
    model.disable_adapters()
    assert hit(cached) == 64


def test_a_tuned_prompt_counts_as_embeddings(model, wrap):
    hit(wrap(model))
    tuned = [wrap(adapted(peft.PromptTuningConfig(num_virtual_tokens=12), seed=seed)) for seed in (1, 1, 2)]
    assert [hit(cached) for cached in tuned] == [0, 80, 0]


def test_a_tuned_prefix_and_adapters_chosen_per_row_are_bypassed(model, wrap):
    hit(wrap(model))
    assert hit(wrap(adapted()), adapter_names=["__base__"], bypass="arguments") == 0
    assert hit(wrap(adapted(peft.PrefixTuningConfig(num_virtual_tokens=4))), bypass="cache_kind") == 0
