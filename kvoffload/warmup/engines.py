"""What warming needs of an engine. Connectors offer it as a module under the `kvoffload.engines` entry point."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import NamedTuple, Protocol, cast

from kvoffload.errors import InputError, KVOffloadError, suggestion
from kvoffload.keys import KEY_SCHEMA, Lora, Namespace
from kvoffload.keys.hashing import hash_blocks, pack_tokens
from kvoffload.warmup.clock import Clock
from kvoffload.warmup.prompt import Encoded, Prompt, common_length

# A request that sets this gets back its `Keying` and its block hashes. Both go in vLLM's `kv_transfer_params`. SGLang
# takes it in `custom_params`, and answers in `metadata`.
RECEIPT_FIELD = "kvoffload_receipt"
WARMUP_FIELD = "kvoffload_warmup"  # marks a request that counts as no hit and no miss


def is_warmup(transfer_parameters: object) -> bool:
    """Whether a request's `kv_transfer_params` show that kvoffload itself sent it."""
    return isinstance(transfer_parameters, dict) and WARMUP_FIELD in transfer_parameters


class EngineError(KVOffloadError):
    """The engine can warm nothing more. A fault of one prompt is an `InputError` instead."""


@dataclass(frozen=True)
class Keying:
    """How a running engine keys and stores requests for its base model, or for one adapter."""

    namespace: str
    block_tokens: int
    block_bytes: int  # over all parts
    lookahead: int = 0
    lora: Lora | None = None
    saves: bool = True
    has_disk: bool = True
    spans_hosts: bool = False  # so that no one store shows what it has
    has_extra_key: bool = False  # whether the engine knows that field of a request

    def hashes(self, tokens: Sequence[int], cache_salt: str | None, extra_key: str | None = None) -> tuple[bytes, ...]:
        return hash_blocks(
            pack_tokens(tokens),
            self.block_tokens,
            KEY_SCHEMA,
            lora=self.lora,
            cache_salt=cache_salt,
            media=(),
            prompt_embeds=None,
            lookahead=self.lookahead,
            known=(),
            extra_key=extra_key if self.has_extra_key else None,
        )


class Computed(NamedTuple):
    tokens: int
    cached_tokens: int = 0  # by the engine's own count, where it gives one
    hashes: tuple[bytes, ...] | None = None  # the keys that it used, where it says
    in_ram: int = 0  # how many of those blocks its RAM tier had when the request ended
    stored: int = 0  # and how many its tiers had when it began


@dataclass(frozen=True)
class Served:
    """The names that requests may give as their `model`."""

    bases: list[str]
    adapters: list[str] = field(default_factory=list)
    is_vllm: bool = False  # which, unlike other servers, can always be asked for a receipt
    is_sglang: bool = False  # and so can this

    def __contains__(self, name: object) -> bool:
        return name in self.bases or name in self.adapters

    def __str__(self) -> str:
        return ", ".join([*self.bases, *self.adapters][:20])


class Engine(Protocol):
    """A running engine. The prompts it gets are complete, and their `model` is a name that it serves."""

    served: Served
    store: Path | None  # where it saves, if we started it

    def tokenize(self, prompt: Prompt) -> list[int] | None:
        """Return a prompt's tokens, or None if this engine cannot say."""

    def keying(self, model: str) -> Keying | None:
        """Return how a model's requests are keyed, or None if this engine does not store its KV with kvoffload."""

    def compute(self, prompt: Prompt) -> Computed: ...


class Connector(Protocol):
    def start(
        self, model: str, arguments: Sequence[str], store: Path | None, clock: Clock
    ) -> contextlib.AbstractContextManager[Engine]:
        """Start an engine. Leaving the context finishes its saves and stops it."""

    def encoder(self, model: str, arguments: Sequence[str], namespace: Namespace) -> Callable[[Prompt], Encoded]:
        """Return a function that encodes complete prompts as this namespace's engine does. It loads no weights."""

    def adapter_digest(self, path: str) -> str:
        """Return the digest by which the engine would key the adapter in these files."""


def connector(name: str) -> Connector:
    found = entry_points(group="kvoffload.engines")
    if name not in found.names:
        raise InputError(f"unknown engine {name!r}: {suggestion(name, found.names)}")
    try:
        return cast(Connector, found[name].load())
    except ImportError as error:
        raise InputError(f"the {name} engine cannot be used here: {error}") from None


@contextlib.contextmanager
def as_input_error(what: str = "") -> Iterator[None]:
    """Turn any error of an engine, a template, a tokenizer or the hub into an `InputError` of one line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"{what}: {cause}" if what else cause) from error


def encode_shared(encode: Callable[[Prompt], Encoded], prompt: Prompt) -> Encoded:
    """Return a prompt's tokens, or for the start of later prompts, the tokens that all of them begin with."""
    if prompt.token_ids is not None:
        return Encoded(prompt.token_ids)
    first, *others = map(encode, prompt.examples())
    length = min((common_length(first.tokens, other.tokens) for other in others), default=len(first.tokens))
    return Encoded(first.tokens[:length], tuple(item for item in first.media if item.offset < length))
