"""Whatever a request or its neighbours in a step do to KV is in its keys, or that KV is not saved."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.rig import BLOCK, Engine, Prompt, random_tokens, run_forked, tiny_model
from tests.vllm_connector.identity.support import HIT, TOKENS, uncached
from tests.vllm_connector.support import needs_rig_kernels, outcome, warnings_in

pytestmark = pytest.mark.engine

# Keys that vLLM reads and that change KV.
BYPASSED = {"mrope_position_delta"}


def unlisted_fields():
    import vllm
    from vllm import PoolingParams, SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
    from vllm.v1.request import Request

    from kvoffload_vllm.identity.fields import FIELDS, unlisted_in

    classes = Request, SamplingParams, PoolingParams, LoRARequest, MultiModalFeatureSpec, PlaceholderRange
    unlisted = {f"{cls.__name__}.{name}" for cls in classes for name in unlisted_in(cls, cls.__name__)}
    read = set()
    for path in Path(vllm.__file__).parent.rglob("*.py"):
        if "kv_transfer_params" in (source := path.read_text()):
            constants = dict(re.findall(r'^(\w+) = "(\w+)"$', source, re.MULTILINE))
            keys = re.findall(r'\b(?:kv_transfer_|kv_)?params(?:\.get\(\s*|\.pop\(|\[)(?:"(\w+)"|([A-Z_]+))', source)
            read |= {literal or constants.get(constant) for literal, constant in keys} - {None}
    return unlisted, {name for name in read if not FIELDS["kv_transfer_params"].lists(name)}, len(read)


def test_every_field_of_the_installed_engine_is_listed():
    in_classes, in_transfer_parameters, read = run_forked(unlisted_fields)
    assert (in_classes, in_transfer_parameters) == (set(), BYPASSED)
    assert read > 20, "vLLM reads these in a way that this test no longer finds"


def with_extra(tokens, **extra_args):
    return Prompt(tokens, sampling={"extra_args": extra_args})


def add_a_field():
    """As a newer vLLM might. Here a seed of 7 sets it."""
    import functools
    import inspect

    from vllm.v1.request import Request

    build, signature = Request.__init__, inspect.signature(Request.__init__)

    @functools.wraps(build)
    def build_with_it(request, *args, **kwargs):
        build(request, *args, **kwargs)
        request.steering = 0 if request.sampling_params.seed == 7 else None

    new = inspect.Parameter("steering", inspect.Parameter.KEYWORD_ONLY, default=None)
    build_with_it.__signature__ = signature.replace(parameters=[*signature.parameters.values(), new])
    Request.__init__ = build_with_it


def test_a_request_with_an_unlisted_field_is_bypassed_and_nothing_built_on_its_blocks_is_saved(tmp_path):
    unlisted = {
        "kv_transfer_params.mrope_position_delta": {"extra_args": {"kv_transfer_params": {"mrope_position_delta": -9}}},
        "kv_transfer_params.new": {"extra_args": {"kv_transfer_params": {"new": 0}}},
        "extra_args.prefix_lm_len": {"extra_args": {"prefix_lm_len": 9}},
        "steering": {"seed": 7},
    }
    idle = {"mrope_position_delta": 0, "new": None, "lmcache.tag.user": "x", "remote_host": "h"}
    with Engine(tiny_model(), tmp_path, before=add_a_field) as engine:
        engine.ask(TOKENS)
        for seed, sampling in enumerate(unlisted.values(), 1):
            prefix = random_tokens(2 * BLOCK, seed)
            engine.forget()
            assert engine.ask(Prompt(TOKENS, sampling=sampling)).cached == 0
            engine.ask(Prompt([*prefix, 1], sampling=sampling))
            assert engine.ask(prefix + TOKENS).cached == 2 * BLOCK, "from the engine's own cache"
            engine.forget()
            assert engine.ask(prefix + TOKENS).cached == 0
        engine.forget()
        assert outcome(engine.ask(with_extra(TOKENS, kv_transfer_params=idle))) == (HIT, uncached())
    assert set(re.findall(r"\(unknown_field\): .* '(.*)'", "\n".join(warnings_in(engine.log)))) == set(unlisted)


@needs_rig_kernels
def test_with_dynamic_rope_only_steps_below_the_trained_length_are_saved(tmp_path):
    model, store = shutil.copytree(tiny_model(), tmp_path / "model"), tmp_path / "store"
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 256, "rope_parameters": rope}
    (model / "config.json").write_text(json.dumps(config))
    long, neighbour, growing = random_tokens(700, 1), random_tokens(len(TOKENS), 2), random_tokens(250, 3)
    prompts = [long[: len(TOKENS)], neighbour, TOKENS + long, TOKENS]
    arguments = {"max_model_len": 1024, "model_impl": "transformers"}
    with Engine(model, enable_prefix_caching=False, **arguments) as plain:
        expected = [plain.ask(prompt).tokens for prompt in prompts]
    with Engine(model, store, **arguments) as engine:
        engine.ask(TOKENS)
        grown = growing + engine.ask(growing, 2 * BLOCK).tokens
        engine.generate([long, neighbour], 1)
        answers = []
        for prompt in prompts:
            engine.forget()
            answers.append(outcome(engine.ask(prompt)))
        assert engine.ask(grown[:255]).cached == 224
    assert answers == list(zip([0, 0, 0, HIT], expected, strict=True))
    assert any("(dynamic_rope)" in line and "256" in line for line in warnings_in(engine.log))
