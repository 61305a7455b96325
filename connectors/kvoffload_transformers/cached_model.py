"""A model whose `generate()` loads and saves the KV of its prompts."""

import functools
import inspect
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import GenerationMixin

from kvoffload import Chain, InputError, Store, StoreError
from kvoffload.keys.hashing import pack_tokens, unpack_tokens
from kvoffload_transformers.bypass import Bypass, Reason
from kvoffload_transformers.exchange import Exchange
from kvoffload_transformers.identity import Identifier
from kvoffload_transformers.inputs import prompt_length, read_prompt, read_request, with_withheld_media
from kvoffload_transformers.interception import first_forward
from kvoffload_transformers.prefill import Prefill

_log = logging.getLogger("kvoffload.transformers")


@dataclass(frozen=True)
class Usage:
    """What the cache did for one call. In a batch, the counts are those of each row."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    bypass: Reason | None = None  # why the call ran without the cache, if it did


@dataclass(eq=False)
class _Call:
    prompt_tokens: int
    bypass: Reason | None = None
    prefill: Prefill | None = None
    is_alone: bool = True  # no other call has run beside it


class CachedModel:
    """Wraps a causal language model, a vision-language model or a PEFT model, and leaves it as it is between calls.

    `store` is a folder or an open `Store`, and `settings` are those of `Store`. Bad ones raise `InputError`. With an
    unusable volume, `store` is None afterwards and every call runs uncached.
    """

    def __init__(self, model: Any, store: str | os.PathLike[str] | Store | None = None, **settings: object) -> None:
        self.model, self._inner = model, _unwrapped(model)
        self.last = Usage()
        self._warned: set[Reason] = set()
        self._calls: list[_Call] = []  # under way
        self._owns_store = not isinstance(store, Store)
        self.store: Store | None = None
        if isinstance(store, Store):
            if settings:
                raise InputError(f"the store is already open, so give {min(settings)} to Store() instead")
            self.store = store
        else:
            with self._guard(_Call(0), passing=InputError):
                self.store = Store(store, **settings)
        self._identifier = Identifier(self._inner, self.store.settings.weights_id if self.store else None)
        self._exchange = Exchange(self.store) if self.store else None
        # Hashing the weights is part of the start, not of the first call. That call reports whatever goes wrong.
        with suppress(Exception):
            self._open_exchange()
            read_request(self._inner, {})
            namespace, _ = self._identifier.namespace(self._identifier.identify(), 0)
            if self.store:
                self.store.preload(namespace)

    def generate(self, inputs: Any = None, *, cache_salt: str | None = None, **kwargs: Any) -> Any:
        """Call `model.generate()`, sharing KV with calls of the same `cache_salt`. `last` tells what was reused."""
        return self._generate(kwargs if inputs is None else {"inputs": inputs, **kwargs}, cache_salt, wait=False)[0]

    def prefill(self, tokens: Sequence[int] | torch.Tensor, *, cache_salt: str | None = None) -> Usage:
        """Computes and saves one prompt's KV. Unlike `generate`, it waits for room in the store's queue."""
        ids = torch.tensor([unpack_tokens(pack_tokens(tokens))], device=self._inner.device)
        if not ids.numel():
            raise InputError("the prompt is empty")
        arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 1, "num_beams": 1}
        return self._generate(arguments, cache_salt, wait=True)[1]

    def chain(self, tokens: Sequence[int] | torch.Tensor, *, cache_salt: str | None = None) -> Chain:
        """The keys of a text prompt for the model as it is now, for `store.lookup`."""
        try:
            read_request(self._inner, {})
            if getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False):
                raise Bypass("model", "its adapter adds to the prompt, so token ids do not give its keys")
            identity = self._identifier.identify()
            namespace, _ = self._identifier.namespace(identity, len(tokens))
        except Bypass as bypass:
            raise InputError(f"this model's KV is not cached: {bypass}") from None
        if self._exchange:
            namespace = self._exchange.versions.namespace(namespace, identity.traits)
        return namespace.chain(tokens, lora=identity.lora, cache_salt=cache_salt)

    def close(self) -> None:
        """Finishes queued saves and closes the store, unless the caller opened it. It also runs at exit."""
        self._exchange = None
        if self.store and self._owns_store:
            self.store.close()

    def __getattr__(self, name: str) -> Any:
        """Return the model's attribute, so that this can stand in for it, as in `transformers.pipeline()`."""
        if name == "model" or name.startswith("__"):  # before `__init__` has run, as in a copy
            raise AttributeError(name)
        if not inspect.ismethod(value := getattr(self.model, name)):
            return value

        @functools.wraps(value)
        def keeping_the_cache(*args: Any, **kwargs: Any) -> Any:
            result = value(*args, **kwargs)
            return self if result is self.model else result  # as from to(), half() and eval()

        return keeping_the_cache

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model's forward pass, which uses no cache."""
        return self.model(*args, **kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _generate(self, arguments: dict[str, Any], salt: str | None, *, wait: bool) -> tuple[Any, Usage]:
        if not (salt is None or isinstance(salt, str)):
            raise InputError(f"cache_salt must be text, not {type(salt).__name__}")
        if "inputs" in arguments and "input_ids" not in arguments and self._inner.main_input_name == "input_ids":
            arguments["input_ids"] = arguments.pop("inputs")  # PEFT's prompt tuning knows it by no other name
        call = _Call(prompt_length(arguments))
        with self._guard(call):
            exchange = self._open_exchange()
            request = read_request(self._inner, arguments)

        def before(inputs: dict[str, Any]) -> dict[str, Any]:
            inputs = with_withheld_media(request, inputs, self._inner.device)
            with self._guard(call):
                prompt = read_prompt(self._inner, request, inputs)
                call.prompt_tokens = prompt.length
                call.prefill = Prefill(self._identifier, exchange, prompt, inputs, salt)
                return call.prefill.load()
            return inputs

        def after() -> None:
            if call.prefill and not call.bypass:
                with self._guard(call):
                    call.prefill.save(wait=wait, is_alone=call.is_alone)

        self._calls.append(call)
        if len(calls := self._calls.copy()) > 1:
            for each in calls:
                each.is_alone = False
        try:
            if call.bypass:
                output = self.model.generate(**arguments)
            else:
                with first_forward(self._inner, before, after):
                    output = self.model.generate(**{k: v for k, v in arguments.items() if k not in request.withheld})
                if not call.prefill and not call.bypass:
                    self._note(call, "model", "its generate() does not call the model itself")
        finally:
            self._calls.remove(call)
            if call.prefill:
                call.prefill.close()
            cached_tokens = call.prefill.cached_tokens if call.prefill else 0
            self.last = usage = Usage(call.prompt_tokens, cached_tokens, call.bypass)
        return output, usage

    def _open_exchange(self) -> Exchange:
        if self.store is None or self._exchange is None:
            raise Bypass("store", "the store is closed or could not be opened")
        if self.store.mode == "off":
            raise Bypass("off", "the store's mode is off")
        return self._exchange

    @contextmanager
    def _guard(self, call: _Call, passing: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        """Turn a failure of the cache into a bypass, so that it never reaches the caller."""
        try:
            yield
        except passing:
            raise
        except Bypass as bypass:
            self._note(call, bypass.reason, str(bypass))
        except StoreError as error:
            self._note(call, "store", str(error))
        except Exception as error:
            _log.debug("the cache failed", exc_info=True)
            self._note(call, "error", repr(error))

    def _note(self, call: _Call, reason: Reason, detail: str) -> None:
        call.bypass = reason
        if self.store:
            self.store.counters.add(f"bypass.{reason}")
        if reason not in self._warned:
            self._warned.add(reason)
            _log.warning("generating without the cache: %s (bypass.%s)", detail, reason)


def _unwrapped(model: Any) -> Any:
    """Return the transformers model whose forward pass `generate()` calls, inside torch.compile and PEFT."""
    inner = getattr(model, "_orig_mod", model)
    inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
    if not isinstance(inner, GenerationMixin) or not isinstance(inner, torch.nn.Module):
        raise InputError(f"model must be a loaded transformers model that can generate, not a {type(model).__name__}")
    return inner
