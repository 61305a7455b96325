"""vLLM's `LLM` in a process of its own."""

import dataclasses
import time
from typing import Any

from tests.rig.environment import ENGINE_DEFAULTS
from tests.rig.forks import Fork

_llm = None  # Set in the forked process.
_adapter_ids = {}


@dataclasses.dataclass
class Prompt:
    """A request. A bare list of tokens or a string will do where nothing else is needed."""

    tokens: list[int] | str | None = None
    lora: tuple[str, Any] | None = None  # name and path; ids are given out in order of first use
    salt: str | None = None
    image: Any = None
    extra: dict = dataclasses.field(default_factory=dict)  # more keys of vLLM's prompt
    sampling: dict = dataclasses.field(default_factory=dict)  # more arguments of SamplingParams


@dataclasses.dataclass
class Answer:
    tokens: list[int]
    cached: int  # the engine's own count of prompt tokens that it did not compute
    text: str = dataclasses.field(compare=False, repr=False)


def connector_config(store, **settings):
    """The value of `kv_transfer_config` that a user would write. No hit depends on timing unless `load` is given."""
    settings = {"load": "always"} | settings
    return {
        "kv_connector": "KVOffloadConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": settings if store is None else {"store": str(store), **settings},
    }


def engine_arguments(store, settings, arguments):
    is_on = store is not None or (settings or {}).get("disk_size") == 0
    connector = {} if not is_on else {"kv_transfer_config": connector_config(store, **(settings or {}))}
    return ENGINE_DEFAULTS | connector | arguments


class Engine:
    """An engine with the connector on `store`, or with none. Other arguments go to `LLM`."""

    def __init__(self, model, store=None, *, settings=None, env=None, before=None, companions=(), **arguments):
        self._fork = Fork({"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | (env or {}), companions)
        self._running = True
        try:
            if before:
                self._fork.call(before)
            self._fork.call(_start, str(model), engine_arguments(store, settings, arguments))
        except BaseException:
            self.kill()
            raise

    @property
    def log(self):
        return self._fork.log

    def call(self, function, *args, **kwargs):
        """Run `function(llm, ...)` in the engine's process."""
        return self._fork.call(_apply, function, *args, **kwargs)

    def generate(self, prompts, max_tokens=8):
        """Answer several prompts at once, greedily."""
        return self.call(generate, prompts, max_tokens)

    def ask(self, prompt, max_tokens=8):
        return self.generate([prompt], max_tokens)[0]

    def time_to_first_token(self, prompt):
        """Seconds, measured inside the engine's process, and the answer."""
        return self.call(_time_to_first_token, prompt)

    def forget(self):
        """Empty the engine's own prefix cache."""
        assert self.call(lambda llm: llm.reset_prefix_cache())

    def close(self):
        """Shut down in good order, which lets the connector finish its saves."""
        try:
            if self._running:
                self.call(lambda llm: llm.llm_engine.engine_core.shutdown())
        finally:
            self.kill()

    def kill(self):
        self._running = False
        self._fork.kill()

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        if error is None:
            self.close()
        else:
            print(self.log[-6000:])
            self.kill()


def scheduler_of(llm):
    """vLLM's scheduler, for functions given to `Engine.call`."""
    return llm.llm_engine.engine_core.engine_core.scheduler


def to_vllm(prompt, max_tokens):
    """The prompt, the sampling parameters and the adapter, as vLLM takes them."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    if not isinstance(prompt, Prompt):
        prompt = Prompt(prompt)
    fields = {
        "prompt" if isinstance(prompt.tokens, str) else "prompt_token_ids": prompt.tokens,
        "cache_salt": prompt.salt,
        "multi_modal_data": None if prompt.image is None else {"image": prompt.image},
    }
    adapter = None
    if prompt.lora:
        name, path = prompt.lora
        adapter = LoRARequest(name, _adapter_ids.setdefault(name, len(_adapter_ids) + 1), str(path))
    sampling = SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True} | prompt.sampling)
    return {key: value for key, value in fields.items() if value is not None} | prompt.extra, sampling, adapter


def to_answer(output):
    return Answer(list(output.outputs[0].token_ids), output.num_cached_tokens, output.outputs[0].text)


def generate(llm, prompts, max_tokens=8):
    inputs, sampling, adapters = map(list, zip(*(to_vllm(prompt, max_tokens) for prompt in prompts), strict=True))
    return [to_answer(output) for output in llm.generate(inputs, sampling, lora_request=adapters, use_tqdm=False)]


def _time_to_first_token(llm, prompt):
    began = time.perf_counter()
    (answer,) = generate(llm, [prompt], 1)
    return time.perf_counter() - began, answer


def _start(model, arguments):
    global _llm
    from vllm import LLM

    _llm = LLM(model, **arguments)


def _apply(function, *args, **kwargs):
    return function(_llm, *args, **kwargs)
