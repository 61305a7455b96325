"""What decides a hit on a real SGLang: weights, config, adapters, salts and media, and what is bypassed."""

import json
import shutil
import uuid

import pytest

from tests.rig import random_tokens, tiny_adapter, wait_until
from tests.sglang_connector.rig import BLOCK, Server, linker_config
from tests.sglang_connector.support import (
    FULL_HIT,
    LORA,
    PROMPT,
    await_blocks,
    computed,
    long_set,
    model,
    right,
)
from tests.warmup.support import pictured

pytestmark = pytest.mark.engine

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 512,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
}
DYNAMIC = {
    "json_model_override_args": {
        "max_position_embeddings": 512,
        "rope_parameters": {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 10000.0},
    }
}
OTHER_TRANSFORMERS = """
import transformers
transformers.__version__ = "5.99.0"
"""
# The rig has no DeepSeek V4.1, so its Llama gets the module in which that keeps what it builds from the tokenizer.
ENGRAM = """
import torch
from sglang.srt.layers.engram import EngramHasher
from sglang.srt.models.llama import LlamaModel
build = LlamaModel.__init__
def with_hasher(self, *args, **kwargs):
    build(self, *args, **kwargs)
    self.hasher = EngramHasher.__new__(EngramHasher)
    torch.nn.Module.__init__(self.hasher)
    self.hasher.register_buffer("token_map", torch.tensor({}), persistent=False)
LlamaModel.__init__ = with_hasher
"""
OWN_POSITIONS = """
import torch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.multimodal.modality import MultimodalInputFormat
def as_sent_by_a_client(self, request):
    request.multimodal_inputs.mm_items[0].format = MultimodalInputFormat.PROCESSOR_OUTPUT
    request.multimodal_inputs.mrope_positions = torch.zeros(3, len(request.origin_input_ids), dtype=torch.int64)
Scheduler._maybe_compute_mrope_positions = as_sent_by_a_client
"""
# The rig's attention is causal throughout, so its LLaVA borrows the method by which Gemma's image masks are known.
GEMMAS_MASKS = """
from sglang.srt.models import gemma3_mm, llava
llava.LlavaForConditionalGeneration.prepare_attn_masks = gemma3_mm.Gemma3ForConditionalGeneration.prepare_attn_masks
"""
UNKNOWN_POOL = """
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
MHATokenToKVPool.__name__ = "NewPool"
"""
DOUBLING = """
import builtins
builtins.doubling = lambda config: lambda module, inputs, output: output * 2
"""


def ask_with_image(server, seed):
    image = pictured(seed)[0]["content"][1]["image_url"]["url"]
    return server.ask([*PROMPT[:40], 259, *PROMPT[40:100]], image_data=image)


def test_other_weights_at_the_same_path_miss_and_say_why(path, tmp_path):
    folder = shutil.copytree(model(), tmp_path / "model")
    with Server(folder, path) as server:
        server.ask(PROMPT)
        await_blocks(path, 20)
    shutil.copyfile(model(seed=1) / "model.safetensors", folder / "model.safetensors")
    with Server(folder, path) as server:
        cached, output = server.ask(PROMPT)
        assert cached == 0 and output != right()
        assert "starts cold" in server.log and "differs in weights" in server.log
    with Server(model(), path, served_model_name="another") as server:
        assert server.ask(PROMPT) == (FULL_HIT, right())


@pytest.mark.parametrize(
    "arguments",
    [
        {"json_model_override_args": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}},
        pytest.param({"dtype": "bfloat16"}, marks=long_set),
        pytest.param({"page_size": 16}, marks=long_set),
        pytest.param({"env": {"SGLANG_SOME_NEW_KERNEL": "1"}}, marks=long_set),
        pytest.param({"env": {"SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION": "1"}}, marks=long_set),
        pytest.param({"env": {"USE_TRITON_W8A8_FP8_KERNEL": "1"}}, marks=long_set),
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_what_decides_the_kv_decides_the_namespace(warm_store, arguments):
    with Server(model(), warm_store, **arguments) as server:
        assert server.ask(PROMPT, 1).cached == 0 and server.from_store(PROMPT, 1).cached == FULL_HIT


def test_an_adapter_is_its_content_and_no_salt_or_extra_key_passes_for_it(path, tmp_path):
    adapter = tiny_adapter(tmp_path / "sql")
    with Server(model(), path, lora_paths=[f"sql={adapter}"], **LORA) as server:
        adapted = computed(server, PROMPT, lora_path="sql")
        assert adapted != right()
        its_id = uuid.uuid5(uuid.NAMESPACE_URL, f"sql\0{adapter}").hex
        # In SGLang's own cache the first two are one and the same, unless the connector keeps them apart.
        lookalikes = [{"extra_key": its_id}, {"extra_key": "sql"}, {"cache_salt": "sql"}, {"cache_salt": its_id}, {}]
        assert server.ask(PROMPT, **lookalikes[0]) == (0, right())
        assert server.ask(PROMPT, lora_path="sql") == (0, adapted)
        assert server.ask(PROMPT, lora_path="sql", extra_key="sql") == (0, adapted)
        for fields in lookalikes[1:]:
            assert server.ask(PROMPT, **fields) == (0, right())
        await_blocks(path, 7 * 20)
    copy = shutil.copytree(adapter, tmp_path / "copy")
    tiny_adapter(adapter, seed=1)
    with Server(model(), path, lora_paths=[f"sql={adapter}"], **LORA) as server:
        for fields in lookalikes:
            assert server.ask(PROMPT, **fields) == (FULL_HIT, right())
        cached, output = server.ask(PROMPT, lora_path="sql")
        assert cached == 0 and output != adapted
        # One that is loaded later has a random id.
        server.post("/unload_lora_adapter", lora_name="sql")
        server.post("/load_lora_adapter", lora_name="sql", lora_path=str(copy))
        tiny_adapter(copy, seed=2)
        assert server.ask(PROMPT, lora_path="sql") == (FULL_HIT, adapted)
        assert server.ask(PROMPT, lora_path="sql", extra_key="sql") == (FULL_HIT, adapted)


@long_set
def test_a_forward_hook_decides_the_namespace(warm_store):
    hooks = json.dumps([{"target_modules": ["model.embed_tokens"], "hook_factory": "builtins:doubling"}])
    with Server(model(), warm_store, prelude=DOUBLING, forward_hooks=hooks) as server:
        cached, output = server.ask(PROMPT)
        assert cached == 0 and output != right()
        assert server.from_store(PROMPT) == (FULL_HIT, output)
        await_blocks(warm_store, 40)
    with Server(model(), warm_store, prelude=DOUBLING.replace("* 2", "* 3"), forward_hooks=hooks) as server:
        assert server.ask(PROMPT).cached == 0


@long_set
def test_harmless_flags_and_variables_keep_the_namespace(warm_store):
    variables = {"SGLANG_SERVICE_HOST": "10.0.0.1", "SGLANG_PORT_80_TCP": "x", "SGLANG_INIT_NEW_TOKEN_RATIO": "0.5"}
    with Server(model(), warm_store, env=variables, schedule_policy="lpm", random_seed=7) as server:
        assert server.ask(PROMPT) == (FULL_HIT, right())


def test_an_adapter_that_is_applied_in_part_is_bypassed(path, tmp_path):
    adapter = tiny_adapter(tmp_path / "sql")
    config = json.loads((adapter / "adapter_config.json").read_text()) | {"target_modules": "all-linear"}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    with Server(model(), path, lora_paths=[f"sql={adapter}"], lora_target_modules=["qkv_proj"], **LORA) as server:
        assert server.ask(PROMPT, lora_path="sql").output != right()
        await_blocks(path, 20)
    with Server(model(), path, lora_paths=[f"sql={adapter}"], lora_target_modules=["o_proj"], **LORA) as server:
        assert server.ask(PROMPT, lora_path="sql") == (0, right())
        server.await_metric("bypasses_total", 1, reason="adapter_unknown")
        assert "has weights outside --lora-target-modules" in server.log


@pytest.mark.parametrize(
    ("kind", "arguments", "words"),
    [
        ("llama", {"load_format": "dummy"}, "vouch for them with weights_id"),
        ("gemma3", {}, "set --page-size 16"),
        ("llama", {"json_model_override_args": {"rope_parameters": LONGROPE}}, "set --context-length 512"),
        ("llama", DYNAMIC | {"model_impl": "transformers"}, "set --context-length 512"),
        pytest.param("llama", {"prelude": UNKNOWN_POOL}, "cannot restore a NewPool", marks=long_set),
        pytest.param("llama", {"env": {"SGLANG_PLUGINS": "other"}}, "add kvoffload to it", marks=long_set),
    ],
    ids=["unknown weights", "small pages", "longrope", "dynamic rope", "unknown pool", "no plugin"],
)
def test_an_engine_that_cannot_be_served_says_so_once_and_serves_uncached(path, kind, arguments, words):
    with Server(model(kind), path, **arguments) as server:
        first = server.ask(PROMPT)
        assert server.ask(PROMPT).cached == len(PROMPT) - 1
        assert server.from_store(PROMPT) == (0, first.output)
        assert server.log.count("serves uncached") == server.log.count(words) == 1
        assert server.metric("stopped", reason="unsupported") == 1
        assert server.metric("bypasses_total", reason="unsupported") == (0 if "env" in arguments else 3)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"load_mode": "layer_wise"}, "does not support load_mode='layer_wise'"),
        pytest.param({"linker_extra_config": {"ram": "1GiB"}}, "ram_size", marks=long_set),
        pytest.param({"linker_extra_config": {}}, "needs a folder", marks=long_set),
    ],
    ids=["load mode", "misspelled setting", "no folder"],
)
def test_a_wrong_config_stops_the_engine(path, change, words):
    with pytest.raises(RuntimeError, match=words):
        Server(model(), path, unified_cache_external_linker_config=linker_config(path) | change)


@long_set
def test_longrope_is_served_within_its_original_length(path):
    arguments = {"json_model_override_args": {"rope_parameters": LONGROPE}, "context_length": 512}
    with Server(model(), path, **arguments) as server:
        expected = computed(server, PROMPT)
        server.ask(PROMPT)
        assert server.from_store(PROMPT) == (FULL_HIT, expected)


@long_set
@pytest.mark.parametrize(
    "arguments",
    [{"model_impl": "sglang"}, {"model_impl": "transformers", "context_length": 512}],
    ids=["own", "backend"],
)
def test_dynamic_rope_is_served_where_it_is_one_fixed_table(path, arguments):
    with Server(model(), path, **DYNAMIC, **arguments) as server:
        expected = computed(server, PROMPT)
        server.ask(PROMPT + random_tokens(arguments.get("context_length", 2000) - len(PROMPT) - 20, seed=1))
        assert server.from_store(PROMPT) == (FULL_HIT, expected)


@long_set
def test_the_transformers_version_counts_only_where_it_supplies_the_model(warm_store):
    with Server(model(), warm_store, prelude=OTHER_TRANSFORMERS) as server:
        assert server.ask(PROMPT) == (FULL_HIT, right())
    hits = []
    for prelude in ("", OTHER_TRANSFORMERS, ""):
        with Server(model(), warm_store, prelude=prelude, model_impl="transformers") as server:
            hits.append(server.ask(PROMPT).cached)
            await_blocks(warm_store, 20 * min(len(hits) + 1, 3))
    assert hits == [0, 0, FULL_HIT]


@long_set
def test_a_table_that_is_built_from_the_tokenizer_counts(path):
    hits = []
    for table in ([0, 1], [1, 0], [0, 1]):
        with Server(model(), path, prelude=ENGRAM.format(table)) as server:
            hits.append(server.ask(PROMPT).cached)
            await_blocks(path, 20 * min(len(hits), 2))
    assert hits == [0, 0, FULL_HIT]


@long_set
def test_processed_media_with_positions_of_their_own_are_bypassed(path):
    with Server(model("llava"), path, prelude=OWN_POSITIONS) as server:
        ask_with_image(server, 0)
        assert server.ask(PROMPT).cached == 0
        server.await_metric("bypasses_total", 1, reason="unknown_field")


@long_set
def test_media_are_bypassed_from_an_update_until_a_flush(path):
    with Server(model("llava"), path) as server:
        ask_with_image(server, 0)
        server.post("/update_weights_from_disk", model_path=str(model("llava", seed=1)), flush_cache=False)
        assert ask_with_image(server, 0).cached == 0
        server.await_metric("bypasses_total", 1, reason="media_stale")
        server.flush()
        cached, output = ask_with_image(server, 0)
        server.flush()
        assert (cached, ask_with_image(server, 0)) == (0, (10 * BLOCK, output))


@long_set
def test_images_are_keyed_by_their_content(path):
    with Server(model("llava"), path) as server:
        cached, first = ask_with_image(server, 0)
        await_blocks(path, 10)
    with Server(model("llava"), path) as server:
        assert (cached, ask_with_image(server, 0)) == (0, (10 * BLOCK, first))
        server.flush()
        cached, other = ask_with_image(server, 1)
        assert cached <= 2 * BLOCK and other != first


@long_set
def test_images_that_attend_in_both_directions_are_bypassed(path):
    with Server(model("llava"), path, prelude=GEMMAS_MASKS) as server:
        first = ask_with_image(server, 0)
        server.ask(PROMPT)
        server.flush()
        assert ask_with_image(server, 0) == (0, first.output)
        server.await_metric("bypasses_total", 2, reason="not_causal")
        assert server.from_store(PROMPT).cached == FULL_HIT


@long_set
def test_a_linker_that_is_attached_again_trusts_nothing_in_the_tree(warm_store):
    with Server(model(), warm_store) as server:
        assert server.client.delete("/unified-cache/external-linker").is_success
        assert server.ask(PROMPT) == (0, right())
        wait_until(lambda: server.client.put("/unified-cache/external-linker").is_success, 10)
        assert server.ask(PROMPT) == (FULL_HIT, right())
