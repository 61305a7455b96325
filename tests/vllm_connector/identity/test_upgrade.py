"""An engine that hit under a release hits under the present code, unless its KV was in doubt."""

import functools
import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.cli.support import run
from tests.release import FIRST, LATEST, as_the_release
from tests.rig import Engine, tiny_model, variations
from tests.vllm_connector.identity.support import HIT, TOKENS, ask_once, copy_of, uncached
from tests.vllm_connector.support import needs_rig_kernels, warnings_in

pytestmark = pytest.mark.engine

NATIVE = {"hf_overrides": {"architectures": ["MistralForCausalLM"]}}  # Llama's arithmetic, in vLLM's own code


def write_as_the_release(model, store, settings=None, before=None, release=FIRST, **arguments):
    settings = {"store": str(store), **(settings or {})}
    connector = {"kv_connector": "KVOffloadConnector", "kv_role": "kv_both", "kv_connector_extra_config": settings}
    before = as_the_release(before, release)
    cached, tokens = ask_once(model, None, kv_transfer_config=connector, before=before, **arguments)
    assert cached == 0
    return tokens


@pytest.mark.parametrize(("kind", "release"), [("llama", FIRST), ("llava", FIRST), ("llava", LATEST)])
def test_a_plain_engine_hits_unless_a_variable_puts_its_kv_in_doubt(kind, release, tmp_path):
    ask = functools.partial(ask_once, tiny_model(kind), tmp_path, **(arguments := NATIVE if kind == "llama" else {}))
    tokens = write_as_the_release(tiny_model(kind), tmp_path, release=release, **arguments)
    assert ask() == (HIT, tokens)
    if kind == "llama":
        assert ask(env={"VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random"})[0] == 0


def test_files_and_variables_that_no_longer_count_keep_their_namespace_and_may_then_change(tmp_path):
    model, store = copy_of(tiny_model(), tmp_path / "model"), tmp_path / "store"
    shared, links = {"shared": f"file://{tmp_path}/shared"}, {"VLLM_LLAMA_FP8_SERVICE_HOST": "10.96.0.7"}
    (tmp_path / "shared").mkdir()
    (model / "values.yaml").write_text("replicas: 2")
    write_as_the_release(model, store, shared, env=links, **NATIVE)
    ask = functools.partial(ask_once, model, **NATIVE)
    assert ask(store, env=links) == (HIT, uncached())
    assert ask(tmp_path / "new node", settings=shared, env=links) == (HIT, uncached())
    (model / "values.yaml").write_text("replicas: 3")
    assert ask(store) == (HIT, uncached())
    copy_of(tiny_model(seed=1), model)
    assert ask(store) == (0, uncached(1))


@needs_rig_kernels
def test_the_releases_kv_of_llama4_is_in_doubt(tmp_path):
    arguments = variations.LLAMA4 | {"max_model_len": 40000}
    write_as_the_release(tiny_model("llama4"), tmp_path, **arguments | {"max_model_len": 2048})
    assert ask_once(tiny_model("llama4"), tmp_path, **arguments)[0] == 0


def test_a_namespace_under_a_weights_id_goes_to_the_first_weights_that_find_it(tmp_path):
    edited, store, settings = copy_of(tiny_model(), tmp_path / "edited"), tmp_path / "store", {"weights_id": "v1"}
    weights = load_file(edited / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][5, 7] += 30  # which the sample passes over
    save_file(weights, edited / "model.safetensors")
    env = {"VLLM_KIMI_K3_HYBRID_EP_MOE": "1"}  # which that release did not list
    write_as_the_release(tiny_model(), store, settings, release=LATEST, env=env, **NATIVE)
    hits = [
        ask_once(model, store, settings=settings, env=env, **NATIVE)[0]
        for model in (tiny_model(), edited, tiny_model())
    ]
    assert hits == [HIT, 0, HIT]


def take_the_tokenizer(*, reads):
    """Have the model keep its tokenizer, as Qwen3.5 does, or also build a table from it, as DeepSeek V4.1 does."""

    def patch():
        from vllm.model_executor.models.mistral import MistralForCausalLM
        from vllm.tokenizers import cached_tokenizer_from_config

        build = MistralForCausalLM.__init__

        @functools.wraps(build)
        def build_with_it(model, *, vllm_config, **kwargs):
            build(model, vllm_config=vllm_config, **kwargs)
            model.tokenizer = cached_tokenizer_from_config(vllm_config.model_config)
            model.token_map = sorted(model.tokenizer.get_vocab()) if reads else None

        MistralForCausalLM.__init__ = build_with_it

    return patch


def carry_over(store, **arguments):
    """Follow the cold start's warning, and return it."""
    with Engine(tiny_model(), store, **arguments) as engine:
        assert engine.ask(TOKENS[:70], 1).cached == 0
    (warning,) = (line for line in warnings_in(engine.log) if "starts cold" in line)
    run(*warning.partition("run: kvoffload ")[2].split())
    return warning


def test_the_transformers_backends_version_counts_and_a_command_carries_the_releases_kv_over(tmp_path):
    def upgrade_transformers():
        import transformers

        transformers.__version__ = "5.999.0"

    backend = {"model_impl": "transformers"}
    tokens = write_as_the_release(tiny_model(), tmp_path, release=LATEST, **backend)
    assert "differs in transformers (unset" in carry_over(tmp_path, **backend)
    assert ask_once(tiny_model(), tmp_path, **backend) == (HIT, tokens)
    assert ask_once(tiny_model(), tmp_path, before=upgrade_transformers, **backend)[0] == 0


def test_the_tokenizer_counts_only_where_the_model_builds_on_it(tmp_path):
    store, builds = tmp_path / "store", NATIVE | {"before": take_the_tokenizer(reads=True)}
    other = shutil.copytree(tiny_model(), tmp_path / "tokenizer")
    rules = json.loads((other / "tokenizer.json").read_text())
    vocabulary = rules["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(rules))

    tokens = write_as_the_release(tiny_model(), store, release=LATEST, **builds)
    keeps = NATIVE | {"before": take_the_tokenizer(reads=False)}
    assert ask_once(tiny_model(), store, tokenizer=str(other), **keeps) == (HIT, tokens)
    assert "differs in tokenizer (unset" in carry_over(store, **builds)
    assert ask_once(tiny_model(), store, **builds) == (HIT, tokens)
    assert ask_once(tiny_model(), store, tokenizer=str(other), **builds)[0] == 0
