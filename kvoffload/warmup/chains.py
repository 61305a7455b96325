"""From a prompt to its keys in a stored namespace, with no engine running."""

from collections.abc import Callable, Mapping, Sequence

from kvoffload.errors import InputError
from kvoffload.keys import Chain, Lora, Namespace, fingerprint
from kvoffload.store.admin import Catalog, all_usage
from kvoffload.warmup.engines import connector, encode_shared
from kvoffload.warmup.prompt import Encoded, Prompt

# Nothing else in a namespace can change how a prompt is encoded.
_ENCODING_TRAITS = ("dtype", "multimodal_config", "hf_config")


class Chains:
    """Tokenizers are loaded when first needed, and never for a prompt that is token ids.

    `tokenizer` is the model's folder or hub id, for a namespace whose label is neither. `arguments` are the engine's
    flags that change tokens, such as `--chat-template`. `adapters` maps names to folders; others are known by what
    the store holds under their name.
    """

    def __init__(
        self,
        catalog: Catalog,
        *,
        tokenizer: str | None = None,
        arguments: Sequence[str] = (),
        adapters: Mapping[str, str] | None = None,
    ) -> None:
        self._tokenizer, self._arguments, self._adapters = tokenizer, tuple(arguments), dict(adapters or {})
        self._stored: dict[str, dict[str, set[str]]] = {}  # adapter name -> namespace id -> digests
        for row in all_usage(catalog):
            if row.adapter is not None and row.adapter_digest is not None:
                self._stored.setdefault(row.adapter, {}).setdefault(row.namespace, set()).add(row.adapter_digest)
        self._encoders: dict[object, Callable[[Prompt], Encoded]] = {}
        self._kinds: dict[str, tuple[str, str, str]] = {}
        self._digests: dict[tuple[str, str], str] = {}

    def chains(self, prompt: Prompt, namespace: Namespace) -> list[Chain]:
        """One chain, or one for each of `loras` if the prompt names an adapter."""
        encoded = self.encode(prompt, namespace)
        return [chain_of(namespace, encoded, lora, prompt.cache_salt) for lora in self.loras(prompt, namespace)]

    def encode(self, prompt: Prompt, namespace: Namespace) -> Encoded:
        """Raises `InputError` if the tokenizer cannot be loaded, or if the engine would refuse the prompt."""
        encoded = encode_shared(lambda example: self._encoder(namespace)(example), prompt)
        return encoded._replace(extra_key=prompt.extra_key) if _engine_of(namespace) == "sglang" else encoded

    def adapter(self, prompt: Prompt) -> str | None:
        """A request names its adapter as its `model`, which is one if the store or the caller knows it as one."""
        is_adapter = prompt.model in self._adapters or prompt.model in self._stored
        return prompt.adapter or (prompt.model if is_adapter else None)

    def loras(self, prompt: Prompt, namespace: Namespace) -> list[Lora | None]:
        """[None] for the base model. Else the adapter in its given folder, or each version that the namespace holds."""
        if (name := self.adapter(prompt)) is None:
            return [None]
        if name not in self._adapters:
            return [Lora(name, digest) for digest in sorted(self._stored.get(name, {}).get(namespace.id, ()))]
        if "engine" not in namespace.traits:
            return [Lora(name, fingerprint(self._adapters[name]))]
        if (key := (_engine_of(namespace), name)) not in self._digests:
            self._digests[key] = connector(key[0]).adapter_digest(self._adapters[name])
        return [Lora(name, self._digests[key])]

    def _encoder(self, namespace: Namespace) -> Callable[[Prompt], Encoded]:
        if namespace.id not in self._kinds:
            config = namespace.traits.get("model")
            traits = [config.get(name) for name in _ENCODING_TRAITS] if isinstance(config, dict) else None
            self._kinds[namespace.id] = (_engine_of(namespace), self._tokenizer or namespace.model, repr(traits))
        engine, model, _ = kind = self._kinds[namespace.id]
        if kind not in self._encoders:
            try:
                self._encoders[kind] = connector(engine).encoder(model, self._arguments, namespace)
            except InputError as error:
                hint = "" if self._tokenizer else ": name the model's folder with --tokenizer, or give token ids"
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
    """A namespace that was made by hand is taken to hold a transformers tokenizer's tokens."""
    return str(namespace.traits.get("engine") or "transformers").split()[0]


def _refusing(cause: str) -> Callable[[Prompt], Encoded]:
    def refuse(prompt: Prompt) -> Encoded:
        raise InputError(cause)

    return refuse
