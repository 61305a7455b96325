"""A model that changes while it runs: new weights go on in a new namespace, and new code stops the cache."""

import re

import pytest
import torch
from safetensors.torch import load_file

from tests.rig import BLOCK, Engine, random_tokens, tiny_model, variations
from tests.rig.engine import scheduler_of, to_vllm
from tests.vllm_connector.identity.support import HIT, TOKENS, ask_once, packs, uncached
from tests.vllm_connector.identity.test_requests import pictured
from tests.vllm_connector.support import needs_rig_kernels, outcome, warnings_in

pytestmark = [pytest.mark.engine, needs_rig_kernels]

OTHER = random_tokens(len(TOKENS), seed=1)
EXTENSION = {"worker_extension_cls": f"{__name__}.Trainer"}


class Trainer:
    """A worker extension, as training frameworks add."""

    def init_worker_extension(self):
        self.ready_before_the_model_is = True

    def train_on_the_last_rank(self):
        if self.rank == self.parallel_config.world_size - 1:
            train(self.get_model())

    def train_the_last_engines_experts(self):
        for name, weight in self.get_model().named_parameters():
            if "experts" in name and self.parallel_config.data_parallel_rank == 1:
                weight.data.mul_(-1)

    def count_parameters(self):
        return len(list(self.get_model().parameters()))


def train(model):
    model.model.layers[0].post_attention_layernorm.weight.data.mul_(0.7)


def train_all(llm):
    llm.apply_model(train)


def edit_one_value(worker):
    worker.get_model().model.layers[0].mlp.down_proj.weight.data[77, 13] += 30


def transfer(worker):
    from unittest.mock import MagicMock

    worker.worker.weight_transfer_engine = MagicMock(update_weights=lambda _: train(worker.get_model()))
    worker.start_weight_update()
    worker.update_weights({})
    worker.finish_weight_update()


def load(folder):
    def load_weights(worker):
        worker.get_model().load_weights(load_file(folder / "model.safetensors").items())

    return lambda llm: llm.collective_rpc(load_weights)


def five_updates():
    other = str(tiny_model(seed=1))
    return [
        lambda llm: llm.collective_rpc(edit_one_value),
        lambda llm: llm.collective_rpc("train_on_the_last_rank"),
        lambda llm: llm.collective_rpc("reload_weights", kwargs={"weights_path": other}),
        train_all,
        lambda llm: llm.collective_rpc(transfer),
    ]


def update_amid_requests(llm, update, *, resets=True, length=8):
    """One request is generating and one is loading. Return the tokens of each from before and after the update."""
    engine, tokens = llm.llm_engine, {"generating": [], "loading": []}

    def step():
        tokens.update({output.request_id: list(output.outputs[0].token_ids) for output in engine.step()})

    engine.add_request("generating", *to_vllm(OTHER, length)[:2])
    while len(tokens["generating"]) < 3:
        step()
    engine.add_request("loading", *to_vllm(TOKENS, 8)[:2])
    while not any(it.status.name == "WAITING_FOR_REMOTE_KVS" for it in scheduler_of(llm).requests.values()):
        assert not tokens["loading"], "it should have hit"
        step()
    before = dict(tokens)
    update(llm)
    assert not resets or llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    while engine.has_unfinished_requests():
        step()
    return [(before[name], tokens[name][len(before[name]) :]) for name in tokens]


def from_store(engine, prompt):
    engine.forget()
    return outcome(engine.ask(prompt))


def namespaces_in(log):
    return re.findall(r"kvoffload .* (?:in namespace|Its namespace is) (\w+)", log)


@pytest.mark.parametrize("ranks", [1, 2])
def test_five_updates_under_traffic(tmp_path, ranks):
    arguments = EXTENSION | {
        "tensor_parallel_size": ranks,
        "before": variations.async_scheduling if ranks == 1 else None,
    }
    with Engine(tiny_model(), tmp_path, **arguments) as engine:
        first, rounds = engine.ask(TOKENS).tokens, []
        for update in five_updates():
            engine.forget()
            (begun, rest), (_, answer) = engine.call(update_amid_requests, update)
            assert from_store(engine, TOKENS) == (HIT, answer)
            rounds.append((begun, rest, answer))
    assert len(set(namespaces_in(engine.log))) == 6
    assert not warnings_in(engine.log)
    assert len({tuple(first), *(tuple(answer) for *_, answer in rounds)}) == 6
    with Engine(tiny_model(), enable_prefix_caching=False, **arguments) as plain:
        for update, (begun, rest, answer) in zip(five_updates(), rounds, strict=True):
            plain.call(update)
            continued, fresh = plain.generate([OTHER + begun, TOKENS])
            assert (continued.tokens[: len(rest)], fresh.tokens) == (rest, answer)
    assert len(packs(tmp_path)) == 2 * ranks, "the two prompts, from before the first update"
    assert ranks > 1 or ask_once(tiny_model(), tmp_path) == (HIT, first)


def test_kv_that_mixes_two_versions_is_never_saved_and_a_trainer_in_the_process_is_seen(tmp_path):
    def model_of(llm):
        return llm.llm_engine.model_executor.driver_worker.get_model()

    weights = load_file(tiny_model(seed=1) / "model.safetensors")
    with Engine(tiny_model(), enable_prefix_caching=False) as plain, Engine(tiny_model(), tmp_path) as engine:
        engine.ask(TOKENS)
        engine.forget()
        (begun, rest), (_, answer) = engine.call(update_amid_requests, train_all, resets=False, length=BLOCK)
        plain.call(train_all)
        assert answer == plain.ask(TOKENS).tokens
        assert from_store(engine, OTHER + begun + rest) == (0, plain.ask(OTHER + begun + rest).tokens)

        for it in (plain, engine):  # as through shared memory: the reset is the only call
            it.call(lambda llm: train(model_of(llm)))
        assert [from_store(engine, TOKENS) for _ in range(2)] == [(n, plain.ask(TOKENS).tokens) for n in (0, HIT)]

        engine.forget()
        engine.call(lambda llm: bool(model_of(llm).load_weights(weights.items())))  # and no call at all
        assert outcome(engine.ask(TOKENS)) == (0, uncached(1))
        assert from_store(engine, TOKENS)[1] == uncached(1)
        assert from_store(engine, TOKENS) == (HIT, uncached(1))


def test_replicas_with_equal_weights_share_a_version_whatever_they_started_from(tmp_path):
    settings, update = {"persist_weight_versions": True}, load(tiny_model(seed=1))
    for cached, arguments in [(0, {}), (HIT, {"load_format": "dummy"})]:
        with Engine(tiny_model(), tmp_path, settings=settings, **arguments) as engine:
            engine.ask(OTHER)
            engine.call(update)
            assert from_store(engine, TOKENS) == (cached, uncached(1))


def deep_sleep(llm, reload):
    """A CPU worker ignores sleep, so what a GPU's would lose is lost by hand."""
    llm.sleep(level=2)
    llm.collective_rpc(lambda worker: [weight.data.zero_() is None for weight in worker.get_model().parameters()])
    llm.wake_up()
    if reload:
        llm.collective_rpc("reload_weights")


def steer(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out + torch.linspace(-3, 3, 128))


def test_sleep_and_harmless_calls_keep_the_cache_and_a_hook_stops_it(tmp_path):
    with Engine(tiny_model(), tmp_path, **EXTENSION) as engine:
        engine.ask(TOKENS)
        for harmless in [
            lambda llm: (llm.sleep(level=1), llm.wake_up(["weights"]), llm.reset_prefix_cache(), llm.wake_up()),
            lambda llm: (llm.collective_rpc("count_parameters"), llm.apply_model(lambda model: None)),
            lambda llm: deep_sleep(llm, reload=True),
        ]:
            engine.call(harmless)
            assert from_store(engine, TOKENS) == (HIT, uncached())
        engine.call(deep_sleep, reload=False)
        assert from_store(engine, TOKENS)[0] == 0
        engine.call(lambda llm: llm.collective_rpc("reload_weights"))
        assert from_store(engine, TOKENS) == (HIT, uncached())

        engine.forget()
        engine.call(lambda llm: llm.apply_model(steer))
        steered, _ = engine.generate([TOKENS, OTHER])
        assert steered.cached == 0 and steered.tokens != uncached()
        assert from_store(engine, OTHER)[0] == 0
    assert re.search(r"code_changed.*hooks of model.model.layers.0.mlp .* apply_model", warnings_in(engine.log)[0])
    assert len(packs(tmp_path)) == 1


def test_a_hook_that_is_there_from_the_start_keeps_the_cache_off(warm_store):
    def steer_at_load():
        from vllm.v1.worker.gpu_worker import Worker

        load_model = Worker.load_model
        Worker.load_model = lambda worker, **kwargs: (load_model(worker, **kwargs), steer(worker.get_model()))[0]

    before = packs(warm_store)
    with Engine(tiny_model(), warm_store, before=steer_at_load) as engine:
        engine.ask(TOKENS)
    assert "(code_changed): a forward hook on model.model.layers.0.mlp" in warnings_in(engine.log)[0]
    assert packs(warm_store) == before


def test_an_image_that_earlier_weights_encoded_is_not_saved_under_the_new(tmp_path):
    def train_the_projector(model):
        next(it for name, it in model.named_parameters() if "projector" in name).data.mul_(-1)

    prompt = pictured(0)
    with Engine(tiny_model("llava"), tmp_path) as engine:
        old = engine.ask(prompt).tokens
        engine.call(lambda llm: llm.apply_model(train_the_projector))
        assert [from_store(engine, prompt) for _ in range(2)] == [(0, old)] * 2, "vLLM keeps the encoder's output"
        engine.call(lambda llm: llm.llm_engine.reset_encoder_cache())
        (missed, new), (cached, again) = (from_store(engine, prompt) for _ in range(2))
    assert missed == 0 < cached
    assert new == again != old
