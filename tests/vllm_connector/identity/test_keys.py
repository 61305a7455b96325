"""What no engine here can run, against vLLM's real `Request` and config classes."""

import threading
from types import SimpleNamespace

import pytest
import torch

from kvoffload.connector.refusals import REMEDIES, Refusal
from kvoffload.connector.sample import sample_digest
from kvoffload.keys.part import Part
from kvoffload_vllm.identity import media, scheduler
from kvoffload_vllm.identity.adapters import AdapterName
from kvoffload_vllm.identity.scheduler import SchedulerIdentity
from kvoffload_vllm.identity.worker import IdentityReport, IdentityUpdate, WorkerIdentity
from tests.rig import Engine, run_forked, tiny_model, wait_until
from tests.rig.environment import ENGINE_DEFAULTS

pytestmark = pytest.mark.slow

BLOCK = 4
TOKENS = list(range(1, 17))


def identity_of(ranks=1, lookahead=0, reports=None, **config):
    config = SimpleNamespace(
        parallel_config=SimpleNamespace(world_size=ranks),
        model_config=SimpleNamespace(served_model_name="tiny"),
        num_hash_lookahead_tokens=lookahead,
        num_prefill_lookahead_tokens=lookahead,
        **config,
    )
    counted = []
    identity = SchedulerIdentity(config, counted.append)
    identity.counted = counted
    identity.namespace(reports or [IdentityReport({"weights": "ab"})] * ranks, BLOCK, [Part(block_shape=(8,))])
    return identity


def request(tokens=TOKENS, **fields):
    from vllm import SamplingParams
    from vllm.v1.request import Request

    return Request("id", tokens, SamplingParams(), None, **fields)


def keys(identity, tokens=TOKENS, **fields):
    who = identity.admit(request(tokens, **fields))
    wait_until(lambda: not who.pending)
    chain = who.chain(10**6)
    return None if chain is None else chain.keys


def shared(first, second):
    """How many leading keys agree. No later ones may."""
    agree = [a == b for a, b in zip(first, second, strict=True)]
    assert agree == sorted(agree, reverse=True)
    return sum(agree)


def rows(seed=0):
    return torch.randn(len(TOKENS), 8, generator=torch.Generator().manual_seed(seed))


def mixed(embeds, positions, tokens=TOKENS):
    is_token = [position not in positions for position in range(len(tokens))]
    return {
        "tokens": tokens,
        "prompt_embeds": embeds * ~torch.tensor(is_token)[:, None],
        "prompt_is_token_ids": is_token,
    }


def picture(pixels, identifier="id", offset=9, field="pixel_values", is_embed=None):
    from vllm.multimodal import inputs

    element = inputs.MultiModalFieldElem(pixels, inputs.MultiModalBatchedField())
    data = None if pixels is None else inputs.MultiModalKwargsItem({field: element})
    return [inputs.MultiModalFeatureSpec(data, "image", identifier, inputs.PlaceholderRange(offset, 2, is_embed))]


def test_embeddings_differ_from_the_first_block_that_does():
    identity, changed = identity_of(), rows()
    changed[9, 0] += 1
    first = keys(identity, None, prompt_embeds=rows())
    assert shared(first, keys(identity, None, prompt_embeds=rows())) == 4
    assert shared(first, keys(identity, None, prompt_embeds=changed)) == 2
    assert shared(first, keys(identity, [0] * len(TOKENS))) == 0


def test_generated_tokens_extend_a_chain_of_embeddings():
    growing = request(None, prompt_embeds=rows()[:14])
    who = identity_of().admit(growing)
    prompt = who.chain(14).keys
    growing.append_output_token_ids([5, 6, 7, 8, 9, 10])
    assert who.chain(20).keys[:3] == prompt
    assert who.chain(20).keys == identity_of().admit(growing).chain(20).keys
    assert (len(who.chain(20)), len(who.chain(8))) == (5, 2)


def test_a_mixed_prompt_shares_its_text_head_and_covers_its_mask():
    identity, alike = identity_of(), torch.ones(len(TOKENS), 8)
    first = keys(identity, **mixed(alike, [9]))
    assert shared(first, keys(identity)) == 2
    assert shared(first, keys(identity, **mixed(alike, [10]))) == 2
    assert shared(first, keys(identity, **mixed(alike * 2, [9]))) == 2
    assert not identity.counted


def test_keys_end_where_the_engines_own_hash_confuses_a_token_with_an_embedding():
    from vllm.utils.hashing import sha256_cbor
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash

    init_none_hash(sha256_cbor)
    hasher, identity = get_request_block_hasher(BLOCK, sha256_cbor), identity_of()
    tokens, embeds = [*TOKENS[:9], 0, *TOKENS[10:]], rows()
    embeds[9] = 0
    token_zero, zero_row = mixed(embeds, [2], tokens), mixed(embeds, [2, 9], tokens)
    assert hasher(request(**token_zero)) == hasher(request(**zero_row))
    assert len(keys(identity, **token_zero)) == len(keys(identity, **zero_row)) == 2
    assert identity.counted == ["bypass.embeds_ambiguous"] * 2

    innocent = mixed(rows(), [2, 9], tokens)
    assert len(keys(identity, **innocent)) == 4
    disguised = innocent | {"prompt_is_token_ids": token_zero["prompt_is_token_ids"]}
    assert hasher(request(**disguised)) == hasher(request(**innocent))
    assert keys(identity, **disguised) == keys(identity, **innocent) == []


def test_lookahead_reaches_tokens_media_and_embeddings_past_a_blocks_end():
    identity = identity_of(lookahead=1)
    plain = keys(identity)
    assert len(plain) == 3
    assert shared(plain, keys(identity, [*TOKENS[:8], 99, *TOKENS[9:]])) == 1
    assert shared(plain, keys(identity, mm_features=picture(rows(), offset=8))) == 1
    assert shared(plain, keys(identity, **mixed(rows(), [8]))) == 1
    assert keys(identity, mm_features=picture(None, "bare", offset=8)) == plain[:1]


def test_media_covers_field_names_and_which_placeholders_it_fills():
    identity, mask = identity_of(), torch.tensor([True, False])
    first = keys(identity, mm_features=picture(rows(), "a"))
    assert shared(first, keys(identity, mm_features=picture(rows(), "b"))) == 4
    assert shared(first, keys(identity, mm_features=picture(rows(), "c", field="image_embeds"))) == 2
    assert shared(first, keys(identity, mm_features=picture(rows(), "d", is_embed=mask))) == 2


@pytest.mark.parametrize("item", [{"pixels": None}, {"pixels": 4096, "field": "address"}, {"pixels": "a path"}])
def test_keys_end_before_media_without_data_and_its_id_stays_doubtful(item, caplog):
    identity = identity_of()
    assert keys(identity, mm_features=picture(**item)) == keys(identity)[:2]
    assert len(keys(identity, mm_features=picture(rows()))) == 2
    assert identity.counted == ["bypass.media_unknown"] * 2
    assert caplog.text.count(REMEDIES["media_unknown"]) == 1


def test_media_that_another_engine_encodes_is_unknown():
    assert len(keys(identity_of(ec_transfer_config=object()), mm_features=picture(rows()))) == 2


def test_large_media_is_hashed_aside_and_holds_back_all_who_share_its_id(monkeypatch):
    monkeypatch.setattr(scheduler, "_PENDING_SECONDS", 3600)
    identity, release = identity_of(), threading.Event()
    early = identity.admit(request(mm_features=picture(rows())))
    assert len(early.chain(16, saving=True)) == 4
    identity._hasher.submit(release.wait)
    late = identity.admit(request(mm_features=picture(torch.zeros(1 << 20))))
    monkeypatch.setattr(scheduler, "_PENDING_SECONDS", -1)
    overdue = identity.admit(request(mm_features=picture(torch.zeros(1 << 20), "other")))
    waiting = late.pending, overdue.pending, len(overdue.chain(16)), len(early.chain(16, saving=True))
    release.set()
    assert waiting == (True, False, 2, 2)
    wait_until(lambda: not late.pending)
    assert len(late.chain(16)) == len(early.chain(16, saving=True)) == 2
    assert identity.counted == ["bypass.media_id_reused"] * 2


def test_only_recent_media_ids_are_remembered(monkeypatch):
    monkeypatch.setattr(media, "REMEMBERED_IDS", 2)
    identity = identity_of()
    for identifier in "abac":
        keys(identity, mm_features=picture(rows(), identifier))
    assert [len(keys(identity, mm_features=picture(rows(1), identifier))) for identifier in "ab"] == [2, 4]


def test_a_streamed_prompt_has_no_keys_and_its_later_media_is_still_seen():
    identity, stream = identity_of(), request(resumable=True)
    assert identity.admit(stream).chain(16) is None
    stream.mm_features += picture(rows())
    assert len(keys(identity, mm_features=picture(rows(1)))) == 2
    assert identity.counted == ["bypass.streaming_input", "bypass.media_id_reused"]


def adapter(folder, lora_id=1, **options):
    from vllm.lora.request import LoRARequest

    folder.mkdir(exist_ok=True)
    (folder / "adapter_model.safetensors").write_text(folder.name)
    return LoRARequest("foo", lora_id, str(folder), **options)


def test_several_ranks_save_only_what_all_of_them_loaded(tmp_path):
    lora = adapter(tmp_path / "a")
    for second_rank, agreed in [(None, True), ("cd", False)]:
        identity = identity_of(ranks=2)
        who = identity.admit(request(lora_request=lora))
        wait_until(lambda: who.chain(16))  # noqa: B023
        identity.apply_updates([IdentityUpdate(0, AdapterName.of(lora), who.claim.digest)])
        assert who.chain(16, saving=True) is None
        identity.apply_updates([IdentityUpdate(1, AdapterName.of(lora), second_rank or who.claim.digest)])
        assert bool(who.chain(16, saving=True)) == bool(who.chain(16)) == agreed


def test_one_id_for_two_paths_is_refused_and_two_ids_are_not(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "_PENDING_SECONDS", 3600)
    identity = identity_of()
    first = keys(identity, lora_request=adapter(tmp_path / "a"))
    assert shared(first, keys(identity, lora_request=adapter(tmp_path / "b", 2))) == 0
    assert shared(first, keys(identity_of(), lora_request=adapter(tmp_path / "a", is_3d_lora_weight=True))) == 0
    assert keys(identity, lora_request=adapter(tmp_path / "c")) is None
    assert keys(identity, lora_request=adapter(tmp_path / "a")) is None


def test_every_ranks_report_counts():
    ours, theirs = IdentityReport({"weights": "ab", "device": "x"}), IdentityReport({"weights": "cd", "device": "x"})
    assert identity_of(reports=[ours, ours]).current != identity_of(reports=[ours, theirs]).current
    identity = identity_of(reports=[ours, IdentityReport({}, Refusal("weights_unknown", "they were streamed"))])
    assert (identity.current, keys(identity), identity.counted) == (None, None, ["bypass.weights_unknown"])


def test_a_worker_that_the_plugin_did_not_watch_refuses():
    unwatched = WorkerIdentity.current()
    assert "VLLM_PLUGINS" in unwatched.report(None).refusal.cause
    assert not unwatched.allows(None, saving=True)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.int32])
@pytest.mark.parametrize("shape", [(), (3,), (300, 200)])
def test_the_sample_sees_values_in_any_dtype_and_order(dtype, shape):
    def digest(tensor):
        return sample_digest([torch.nn.ParameterList([torch.nn.Parameter(tensor.to(dtype), requires_grad=False)])])

    values = torch.randint(1, 8, shape, generator=torch.Generator().manual_seed(0))
    assert digest(values) == digest(values.t().contiguous().t()) != digest(values * 2)


def traits_after_each_change(llm):
    import os

    from kvoffload_vllm.identity.traits import engine_traits

    config = llm.llm_engine.vllm_config
    layer = next(iter(config.compilation_config.static_forward_context.values()))
    found = [engine_traits(config, 2048)]
    for owner, name, value in [
        (config.model_config, "quantization", "fp8"),
        (config.cache_config, "cache_dtype", "fp8"),
        (config.cache_config, "kv_cache_layout", "BLNHC"),
        (config.cache_config, "a_field_of_a_later_release", 1),
        (config.attention_config, "flash_attn_version", 3),
        (config.parallel_config, "decode_context_parallel_size", 2),
        (config.model_config.hf_config, "sliding_window", 64),
        (layer, "_k_scale", torch.tensor(0.5)),
        (layer, "get_attn_backend", lambda: SimpleNamespace(get_name=lambda: "FLASHINFER")),
        (__import__("vllm"), "__version__", "0.99.0"),
        (os, "environ", {"VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": "1"}),
        (config.model_config.hf_config, "rope_parameters", {"rope_type": "longrope"}),
    ]:
        setattr(owner, name, value)
        found.append(engine_traits(config, 2048))
    return [*found, engine_traits(config, 8192)]


@pytest.mark.engine
def test_settings_that_need_a_gpu_each_change_the_traits():
    with Engine(tiny_model()) as engine:
        found = engine.call(traits_after_each_change)
    assert len({repr(traits) for traits in found}) == len(found)


def describe_configs(model, draft):
    from vllm.config import SpeculativeConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models import config as hooks

    from kvoffload_vllm.identity.traits import engine_traits, why_not_causal

    config = EngineArgs(model, **ENGINE_DEFAULTS, enable_prefix_caching=False).create_engine_config()
    found = {"plain": engine_traits(config, 2048), "causal": why_not_causal(config)}
    for name, options in {
        "ngram": {"method": "ngram", "prompt_lookup_max": 2},
        "draft": {"method": "draft_model", "model": draft},
        "moved draft": {"method": "draft_model", "model": model},
    }.items():
        targets = {"target_model_config": config.model_config, "target_parallel_config": config.parallel_config}
        config.speculative_config = SpeculativeConfig(num_speculative_tokens=2, **targets, **options)
        found[name] = engine_traits(config, 2048)
    config.speculative_config = None
    hooks.MODELS_CONFIG_MAP[config.model_config.architecture] = SimpleNamespace(
        verify_and_update_config=lambda config: setattr(config.cache_config, "enable_prefix_caching", False)
    )
    return found | {"prefix LM": why_not_causal(config), "left alone": not config.cache_config.enable_prefix_caching}


@pytest.mark.engine
def test_draft_configs_and_models_that_forbid_prefix_caching():
    found = run_forked(describe_configs, str(tiny_model()), str(tiny_model(seed=1)))
    assert found["plain"] == found["ngram"] != found["draft"] == found["moved draft"]
    assert found["causal"] is None
    assert "prefix caching off" in found["prefix LM"]
    assert found["left alone"]
