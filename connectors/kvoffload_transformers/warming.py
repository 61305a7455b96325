"""transformers for `kvoffload warm`, `explain`, `purge` and `pin`."""

import argparse
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from kvoffload import InputError, Namespace, Store
from kvoffload.warmup.clock import Clock
from kvoffload.warmup.engines import Computed, Keying, Served, as_input_error
from kvoffload.warmup.prompt import Encoded, Prompt
from kvoffload.warmup.tokenizing import local_encoder, set_template, tokenize
from kvoffload_transformers.cached_model import CachedModel
from kvoffload_transformers.loading import load_model


class _Flags(argparse.ArgumentParser):
    """The engine arguments that `warm --engine transformers` takes, spelled as `vllm serve` spells them."""

    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("--dtype", default="auto")
        self.add_argument("--attn-implementation")
        self.add_argument("--chat-template", type=Path)
        self.add_argument("--lora-modules", nargs="+", action="extend", default=[], metavar="NAME=PATH")

    def error(self, message: str) -> NoReturn:
        known = "--dtype, --attn-implementation, --chat-template and --lora-modules"
        raise InputError(f"{message}; the transformers engine takes {known}")


def adapter_digest(path: str) -> str:
    raise InputError("transformers knows an adapter by its tensors in memory, not by its folder: give only its name")


def encoder(model: str, arguments: Sequence[str], namespace: Namespace) -> Callable[[Prompt], Encoded]:
    return local_encoder(model, _Flags().parse_args(arguments).chat_template)


@contextlib.contextmanager
def start(model: str, arguments: Sequence[str], store: Path | None, clock: Clock) -> Iterator["_Engine"]:
    flags = _Flags().parse_args(arguments)
    if not all(name and path for name, _, path in (module.partition("=") for module in flags.lora_modules)):
        raise InputError("--lora-modules takes NAME=PATH")
    adapters = dict(module.split("=", 1) for module in flags.lora_modules)
    with Store(store, ram_size=0, disk_writes_per_day="unlimited") as opened:
        loaded, tokenizer = load_model(model, flags.dtype)
        set_template(tokenizer, flags.chat_template)
        if flags.attn_implementation:
            with as_input_error("--attn-implementation"):
                loaded.set_attn_implementation(flags.attn_implementation)
        for number, (name, path) in enumerate(adapters.items()):
            with as_input_error(f"cannot load the adapter {name}"):
                if number:
                    loaded.load_adapter(path, adapter_name=name)
                else:
                    from peft import PeftModel

                    loaded = PeftModel.from_pretrained(loaded, path, adapter_name=name)
        yield _Engine(CachedModel(loaded.eval(), opened), tokenizer, Served([model], list(adapters)), opened)


class _Engine:
    def __init__(self, cached: CachedModel, tokenizer: Any, served: Served, store: Store) -> None:
        self.served = served
        self.store: Path | None = store.path
        self._cached, self._tokenizer, self._store = cached, tokenizer, store
        self._lock = threading.Lock()  # one adapter is active at a time

    def tokenize(self, prompt: Prompt) -> list[int]:
        return tokenize(self._tokenizer, prompt)

    def compute(self, prompt: Prompt) -> Computed:
        tokens, model = self.tokenize(prompt), self._cached.model
        if max(tokens) >= (vocabulary := model.get_input_embeddings().num_embeddings):
            raise InputError(f"token id {max(tokens)} is not in the model's vocabulary of {vocabulary}")
        limit = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        if limit and len(tokens) >= limit:
            raise InputError(f"its {len(tokens)} tokens leave no room in the model's context of {limit}")
        with self._using(prompt.model), as_input_error("the model failed on it"):
            chain = self._cached.chain(tokens, cache_salt=prompt.cache_salt)
            usage = self._cached.prefill(tokens, cache_salt=prompt.cache_salt)
        if usage.bypass:
            raise InputError(f"its KV is not cached (bypass.{usage.bypass})")
        return Computed(usage.prompt_tokens, usage.cached_tokens, chain.hashes)

    def keying(self, model: str) -> Keying:
        with self._using(model):
            chain = self._cached.chain([])
        namespace = chain.namespace
        block_bytes = sum(part.block_bytes for part in namespace.parts)
        return Keying(namespace.id, namespace.block_tokens, block_bytes, 0, chain.lora, self._store.mode == "on")

    @contextlib.contextmanager
    def _using(self, name: str | None) -> Iterator[None]:
        model, adapter = self._cached.model, name if name in self.served.adapters else None
        with self._lock, model.disable_adapter() if self.served.adapters and not adapter else contextlib.nullcontext():
            if adapter:
                model.set_adapter(adapter)
            yield
