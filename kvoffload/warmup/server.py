"""A running OpenAI-compatible server as an engine. With one of our connectors it also tells tokens and keys."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from kvoffload.errors import InputError
from kvoffload.warmup.apis import ROUTES, TITLES, Api, one_token
from kvoffload.warmup.client import Client, Refused, key_from_environment
from kvoffload.warmup.clock import Clock
from kvoffload.warmup.engines import RECEIPT_FIELD, WARMUP_FIELD, Computed, EngineError, Keying, Served
from kvoffload.warmup.prompt import Prompt
from kvoffload.warmup.stored import split_hashes

_NO_SUCH_ROUTE = (403, 404, 405, 501)


@contextlib.contextmanager
def connected(url: str, model: str | None, clock: Clock, timeout: float) -> Iterator["Server"]:
    with contextlib.closing(Client(url, key_from_environment(), clock, timeout)) as client:
        yield Server(client, model)


class Server:
    def __init__(self, client: Client, model: str | None, store: Path | None = None) -> None:
        """Waits until the server is up."""
        self.store = store
        self._client = client
        self._lacks: set[str] = set()  # routes
        self._namespaces: dict[str | None, str] = {}
        self.served = self._list_models(model)

    def tokenize(self, prompt: Prompt) -> list[int] | None:
        """Ask the /render twin of the prompt's route, or for a chat or a text /tokenize. Neither computes anything."""
        if prompt.token_ids is not None:
            return prompt.token_ids
        body, tokens = {"model": prompt.model, **prompt.body()}, None
        if self.served.is_vllm:
            cheaply = one_token(prompt.api) | ({"mm_payload": "none"} if prompt.has_media else {})
            cheaply["kv_transfer_params"] = {WARMUP_FIELD: True}  # or the server's log would show it as traffic
            try:
                tokens = self._ask(f"{ROUTES[prompt.api]}/render", body | cheaply, "token_ids")
            except Refused:  # also for tools without a tool parser, or too long a prompt, which /tokenize takes
                if prompt.dialect:
                    raise
        if tokens is None and prompt.dialect is None:
            tokens = self._ask("tokenize", body, "tokens")
        return tokens if isinstance(tokens, list) else None

    def detokenize(self, tokens: list[int]) -> str | None:
        text = self._ask("detokenize", {"model": self.served.bases[0], "tokens": tokens}, "prompt")
        return text if isinstance(text, str) else None

    def keying(self, model: str) -> Keying | None:
        """Ask how the server keys a model's requests, with a prompt that is too short to be stored."""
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
        held = (receipt.get(name, 0) for name in ("in_ram", "stored")) if receipt else (0, 0)
        return Computed(*_token_counts(usage, prompt.api), hashes, *held)

    def _ask(self, route: str, body: dict[str, Any], field: str) -> Any:
        """Return a field of the reply, or None if the server has no such route."""
        if route in self._lacks:
            return None
        try:
            answer = self._client.call(route, body).get(field)
        except Refused as refusal:
            if refusal.status not in _NO_SUCH_ROUTE:
                raise
            answer = None
        if answer in (None, []):
            self._lacks.add(route)
            return None
        return answer

    def _complete(self, prompt: Prompt, wants_receipt: bool) -> Any:
        body = {"model": prompt.model, **prompt.body(), **one_token(prompt.api), "temperature": 0}
        if prompt.cache_salt:
            body["cache_salt"] = prompt.cache_salt
        parameters = {RECEIPT_FIELD: wants_receipt, WARMUP_FIELD: True}
        if self.served.is_sglang and prompt.dialect:
            raise InputError(f"with SGLang, only chats and texts can be warmed, and this is {TITLES[prompt.api]}")
        if self.served.is_sglang:
            body |= {"custom_params": parameters, "extra_key": prompt.extra_key}
            if prompt.model in self.served.adapters:  # it takes a bare name for that of the base model
                body["model"] = f"{self.served.bases[0]}:{prompt.model}"
        elif wants_receipt or self.served.is_vllm:
            body["kv_transfer_params"] = parameters
        return self._client.call(ROUTES[prompt.api], body)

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


def _token_counts(usage: dict[str, Any], api: Api) -> tuple[int, int]:
    """Return the number of the prompt's tokens, and how many of them were cached."""
    if api == "messages":  # which counts three parts of a prompt apart
        parts = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
        return sum(usage.get(name) or 0 for name in parts), usage.get(parts[-1]) or 0
    name = "input_tokens" if api == "responses" else "prompt_tokens"
    return usage.get(name) or 0, (usage.get(f"{name}_details") or {}).get("cached_tokens") or 0


def _receipt(reply: Any) -> Any:
    parameters = reply.get("kv_transfer_params") or reply.get("metadata")
    return parameters.get(RECEIPT_FIELD) if isinstance(parameters, dict) else None
