"""From a prompt to its keys in a stored namespace, by a server's tokens or with no engine running."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from kvoffload.errors import InputError
from kvoffload.keys import Chain, Lora, Namespace, fingerprint
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.live import all_usage
from kvoffload.warmup.apis import TITLES
from kvoffload.warmup.engines import connector, encode_shared
from kvoffload.warmup.prompt import Encoded, Prompt

if TYPE_CHECKING:
    from kvoffload.warmup.server import Server

_OTHER_TEMPLATE = (
    "The chat was rendered with the model's default template. If the server has another, pass --server URL."
)

# Nothing else in a namespace can change how a prompt is encoded.
_ENCODING_TRAITS = ("dtype", "multimodal_config", "hf_config")


class Chains:
    """Gives prompts their tokens and keys. Tokenizers are loaded when first needed, and never for token ids.

    `tokenizer` is the model's folder or hub id, for a namespace whose label is neither. `arguments` are the engine's
    flags that change tokens, such as `--chat-template`. `adapters` maps names to folders; others are known by what
    the store holds under their name. With a `server`, the tokens are that server's in every namespace.
    """

    def __init__(
        self,
        catalog: Catalog,
        *,
        tokenizer: str | None = None,
        arguments: Sequence[str] = (),
        adapters: Mapping[str, str] | None = None,
        server: "Server | None" = None,
    ) -> None:
        self.server = server
        self._rendered: tuple[Prompt, Encoded] | None = None  # the last, which each namespace asks for in turn
        self.tokenizer, self._arguments, self._adapters = tokenizer, tuple(arguments), dict(adapters or {})
        self._stored: dict[str, dict[str, set[str]]] = {}  # adapter name -> namespace id -> digests
        for row in all_usage(catalog):
            if row.adapter is not None and row.adapter_digest is not None:
                self._stored.setdefault(row.adapter, {}).setdefault(row.namespace, set()).add(row.adapter_digest)
        self._encoders: dict[object, Callable[[Prompt], Encoded]] = {}
        self._kinds: dict[str, tuple[str, str, str]] = {}
        self._digests: dict[tuple[str, str], str] = {}

    def chains(self, prompt: Prompt, namespace: Namespace) -> list[Chain]:
        """Return a prompt's chain, or one for each of `loras` if the prompt names an adapter."""
        encoded = self.encode(prompt, namespace)
        return [chain_of(namespace, encoded, lora, prompt.cache_salt) for lora in self.loras(prompt, namespace)]

    def encode(self, prompt: Prompt, namespace: Namespace) -> Encoded:
        """Return a prompt's tokens. Raises `InputError` if there is no tokenizer, or the engine would refuse it."""
        if self.server is None:
            encoded = encode_shared(lambda example: self._encoder(namespace)(example), prompt)
        elif prompt.has_media:
            encoded = self._with_media(prompt, namespace, self.server)
        else:
            encoded = self._from_server(prompt, self.server)
        return encoded._replace(extra_key=prompt.extra_key) if _engine_of(namespace) == "sglang" else encoded

    def template_hint(self, prompts: Iterable[Prompt]) -> str:
        """Return a sentence to append if any is a chat that got the default template, which a server may not use."""
        has_template = any(it.replace("_", "-").partition("=")[0] == "--chat-template" for it in self._arguments)
        is_in_doubt = self.server is None and not has_template and any(it.messages is not None for it in prompts)
        return f" {_OTHER_TEMPLATE}" if is_in_doubt else ""

    def other_models(self, prompt: Prompt, namespaces: Collection[Namespace]) -> list[Namespace]:
        """Return the namespaces of models that the server lacks, in which its tokens for a prompt may mean nothing."""
        if self.server is None or prompt.token_ids is not None:
            return []
        others = [namespace for namespace in namespaces if namespace.model not in self.server.served.bases]
        return others if len(others) < len(namespaces) else []  # a server may go by another name than its namespace

    def adapter(self, prompt: Prompt) -> str | None:
        """Return the name of a prompt's adapter: also its `model`, if the store or the caller knows that as one."""
        is_adapter = prompt.model in self._adapters or prompt.model in self._stored
        return prompt.adapter or (prompt.model if is_adapter else None)

    def loras(self, prompt: Prompt, namespace: Namespace) -> list[Lora | None]:
        """Return the adapter in its given folder, or each stored version of it, or [None] for the base model."""
        if (name := self.adapter(prompt)) is None:
            return [None]
        if name not in self._adapters:
            return [Lora(name, digest) for digest in sorted(self._stored.get(name, {}).get(namespace.id, ()))]
        if "engine" not in namespace.traits:
            return [Lora(name, fingerprint(self._adapters[name]))]
        if (key := (_engine_of(namespace), name)) not in self._digests:
            self._digests[key] = connector(key[0]).adapter_digest(self._adapters[name])
        return [Lora(name, self._digests[key])]

    def _from_server(self, prompt: Prompt, server: "Server") -> Encoded:
        def render(example: Prompt) -> Encoded:
            name = example.adapter or example.model
            served = replace(example, model=name if name in server.served else server.served.bases[0])
            if (tokens := server.tokenize(served)) is None:
                remedy = "start vLLM with --enable-scale-out, or give its flags in --engine-args in place of --server"
                raise InputError(f"the server has no route that gives the tokens of {TITLES[example.api]}: {remedy}")
            return Encoded(tokens)

        if self._rendered is None or self._rendered[0] is not prompt:
            self._rendered = prompt, encode_shared(render, prompt)
        return self._rendered[1]

    def _with_media(self, prompt: Prompt, namespace: Namespace, server: "Server") -> Encoded:
        """Encode with the engine's own code, which alone gives the keys of media, and check by the server's tokens."""
        encoded = encode_shared(self._encoder(namespace), prompt)
        if encoded.tokens != self._from_server(prompt, server).tokens:
            raise InputError("its media are encoded here, and not as the server does: give its flags in --engine-args")
        return encoded

    def _encoder(self, namespace: Namespace) -> Callable[[Prompt], Encoded]:
        if namespace.id not in self._kinds:
            config = namespace.traits.get("model")
            traits = [config.get(name) for name in _ENCODING_TRAITS] if isinstance(config, dict) else None
            self._kinds[namespace.id] = (_engine_of(namespace), self.tokenizer or namespace.model, repr(traits))
        engine, model, _ = kind = self._kinds[namespace.id]
        if kind not in self._encoders:
            try:
                self._encoders[kind] = connector(engine).encoder(model, self._arguments, namespace)
            except InputError as error:
                hint = "" if self.tokenizer else ": name the model's folder with --tokenizer, or give token ids"
                self._encoders[kind] = _refusing(f"cannot load the tokenizer of {model} ({error}){hint}")
        return self._encoders[kind]


def chain_of(namespace: Namespace, encoded: Encoded, lora: Lora | None, cache_salt: str | None) -> Chain:
    lookahead = namespace.traits.get("lookahead", 0)
    return namespace.chain(
        encoded.tokens,
        lora=lora,
        cache_salt=cache_salt,
        media=encoded.media,
        lookahead=lookahead,
        extra_key=encoded.extra_key,
    )


def _engine_of(namespace: Namespace) -> str:
    """Return the name of a namespace's engine. One that was made by hand is taken for transformers'."""
    return str(namespace.traits.get("engine") or "transformers").split()[0]


def _refusing(cause: str) -> Callable[[Prompt], Encoded]:
    def refuse(prompt: Prompt) -> Encoded:
        raise InputError(cause)

    return refuse
