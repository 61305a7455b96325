"""A running OpenAI-compatible server as an engine. With one of our connectors it also tells tokens and keys."""

from pathlib import Path
from typing import Any

import msgspec

from kvoffload.warmup.client import Client, Refused
from kvoffload.warmup.engines import RECEIPT_FIELD, WARMUP_FIELD, Computed, EngineError, Keying, Served
from kvoffload.warmup.prompt import Prompt
from kvoffload.warmup.stored import split_hashes

_NO_SUCH_ROUTE = (403, 404, 405, 501)


class Server:
    def __init__(self, client: Client, model: str | None, store: Path | None = None) -> None:
        """Waits until the server is up."""
        self.store = store
        self._client = client
        self._tokenizes = True
        self._namespaces: dict[str | None, str] = {}
        self.served = self._list_models(model)

    def tokenize(self, prompt: Prompt) -> list[int] | None:
        if prompt.token_ids is not None or not self._tokenizes:
            return prompt.token_ids
        try:
            tokens = self._client.call("tokenize", {"model": prompt.model, **prompt.body()}).get("tokens")
        except Refused as refusal:
            if refusal.status not in _NO_SUCH_ROUTE:
                raise
            tokens = None
        self._tokenizes = isinstance(tokens, list) and len(tokens) > 0
        return tokens if self._tokenizes else None

    def keying(self, model: str) -> Keying | None:
        """Asked with a prompt that is too short to be stored."""
        receipt = _receipt(self._complete(Prompt(text="a", model=model), wants_receipt=True))
        if receipt is None:
            return None
        try:
            keying = msgspec.convert(receipt, Keying)
        except msgspec.ValidationError as error:
            raise EngineError(f"the server runs another release of kvoffload: {error}") from None
        self._namespaces[model] = keying.namespace
        return keying

    def compute(self, prompt: Prompt) -> Computed:
        # Other servers may refuse a field that they do not know.
        reply = self._complete(prompt, wants_receipt=prompt.model in self._namespaces)
        usage, hashes = reply.get("usage") or {}, None
        if receipt := _receipt(reply):
            if receipt["namespace"] != self._namespaces.get(prompt.model):
                raise EngineError("the server's namespace changed: warm each replica at its own address")
            hashes = split_hashes(bytes.fromhex(receipt["hashes"]))
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        held = (receipt.get(name, 0) for name in ("in_ram", "stored")) if receipt else (0, 0)
        return Computed(usage.get("prompt_tokens") or 0, cached or 0, hashes, *held)

    def _complete(self, prompt: Prompt, wants_receipt: bool) -> Any:
        body = {"model": prompt.model, **prompt.body(), "max_tokens": 1, "temperature": 0}
        if prompt.cache_salt:
            body["cache_salt"] = prompt.cache_salt
        parameters = {RECEIPT_FIELD: wants_receipt, WARMUP_FIELD: True}
        if self.served.is_sglang:
            body |= {"custom_params": parameters, "extra_key": prompt.extra_key}
            if prompt.model in self.served.adapters:  # it takes a bare name for that of the base model
                body["model"] = f"{self.served.bases[0]}:{prompt.model}"
        elif wants_receipt or self.served.is_vllm:
            body["kv_transfer_params"] = parameters
        return self._client.call("v1/completions" if prompt.messages is None else "v1/chat/completions", body)

    def _list_models(self, model: str | None) -> Served:
        try:
            listed = self._client.call("v1/models").get("data")
        except Refused as refusal:
            if model is None or refusal.status not in _NO_SUCH_ROUTE:
                raise EngineError(f"cannot list the server's models: {refusal}") from None
            return Served([model])
        cards = [card for card in listed or () if isinstance(card, dict) and isinstance(card.get("id"), str)]
        bases = [card["id"] for card in cards if not card.get("parent")]
        if not (bases or model):
            raise EngineError("the server lists no model: name one with --model")
        adapters = [card["id"] for card in cards if card.get("parent")]
        owners = [card.get("owned_by") for card in cards]
        return Served(bases or [str(model)], adapters, "vllm" in owners, "sglang" in owners)


def _receipt(reply: Any) -> Any:
    parameters = reply.get("kv_transfer_params") or reply.get("metadata")
    return parameters.get(RECEIPT_FIELD) if isinstance(parameters, dict) else None
