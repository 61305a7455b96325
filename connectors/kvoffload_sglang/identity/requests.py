"""A request's keys, unless anything about it is in doubt."""

import copy
from array import array
from typing import Any

import numpy as np
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_mm

from kvoffload.connector.refusals import Refusal
from kvoffload.errors import InputError
from kvoffload.keys import Chain, Lora, Media, Namespace
from kvoffload_sglang.identity import fields
from kvoffload_sglang.identity.causality import attends_within_images
from kvoffload_sglang.identity.model import Model
from kvoffload_sglang.identity.updates import Updates
from kvoffload_sglang.peers import Peers

_SCOPED_BY_MEDIA = "sglang-mm-v1:"  # begins the salt of a request whose every token may depend on its media
_NOT_TOKENS_ALONE = (
    "input_embeds",
    "positional_embed_overrides",
    "token_type_ids",
    "multi_item_delimiter_indices",
    "uocr_doc",
)


class Keys:
    """What decides one request's KV, as it was when the request came. SGLang edits it later, as on an abort."""

    def __init__(self, namespace: Namespace, prompt: "array[int]", tokens: "array[int]", **tags: Any) -> None:
        """`tokens` are those of the prompt, with zeros for media."""
        self._namespace, self._prompt, self._tokens, self._tags = namespace, prompt, tokens, tags
        self._chain = namespace.chain(tokens, **tags)

    def chain(self, request: Any) -> Chain:
        """Return the chain of the request's prompt and output so far, which is empty if SGLang replaced the prompt."""
        if request.origin_input_ids != self._prompt:
            return self._chain.head(0)
        if (len(self._tokens) + len(request.output_ids)) // self._namespace.block_tokens > len(self._chain):
            self._chain = self._namespace.chain(self._tokens + request.output_ids, **self._tags, resume=self._chain)
        return self._chain


class RequestKeys:
    """Makes each request's keys, or says why it has none. Its answers are the same on all ranks."""

    def __init__(self, updates: Updates, model: Model, peers: Peers) -> None:
        self._updates, self._adapters, self._peers = updates, model.adapters, peers
        self._attends_within_images = attends_within_images(model.runner.model)
        self._agreed: dict[str, Lora | Refusal] = {}
        self._agreed_loads = 0

    def agree_on_adapters(self) -> None:
        """Compare the ranks' adapter digests if an adapter has been loaded since. All ranks must call it."""
        if self._agreed_loads != self._adapters.loads:
            self._agreed_loads, ranks = self._adapters.loads, self._peers.gather(self._adapters.identities())
            differs = Refusal("adapter_changed", "an adapter differs between ranks")
            self._agreed = {
                name: found if all(rank.get(name) == found for rank in ranks) else differs
                for name, found in ranks[0].items()
            }

    def needs_own_branch(self, request: Any, found: Keys | Refusal | None) -> bool:
        """Return whether SGLang's tree could hand this request's KV to one with other keys, which would then save it.

        That holds if its tokens do not decide its KV, or if its `extra_key` ends like the one that SGLang gives an
        adapter's requests.
        """
        if isinstance(found, Refusal) and found.reason in ("not_causal", "unknown_field"):
            return True
        return not request.lora_id and bool(request.extra_key) and request.extra_key.endswith(tuple(self._agreed))

    def of(self, request: Any, salt: str | None) -> Keys | Refusal:
        """Return the request's keys, or the reason to bypass it. `salt` is SGLang's, without a partition's suffix."""
        if refusal := fields.refusal_of(request):
            return refusal
        if request.bidir_prefix_len >= 0 or any(getattr(request, name) is not None for name in _NOT_TOKENS_ALONE):
            return Refusal("not_causal", "a request's KV does not follow from its tokens, one after another")
        if request.session is not None or request.inherits_session_context:
            return Refusal("streaming_input", "a session's prompt may be cut and extended")
        unseen = Refusal("adapter_unknown", "an adapter was not seen being loaded")
        if isinstance(lora := self._agreed.get(request.lora_id, unseen) if request.lora_id else None, Refusal):
            return lora
        prompt = copy.copy(request.origin_input_ids)
        tokens, media = array("q", prompt), []
        if request.multimodal_inputs and request.multimodal_inputs.mm_items:
            if get_mm().trust_mm_content_hashes or envs.SGLANG_MM_SKIP_COMPUTE_HASH.get():
                return Refusal("media_unknown", "SGLang does not hash the media itself")
            if self._attends_within_images and request.multimodal_inputs.contains_image_inputs():
                return Refusal("not_causal", "this model's KV for an image depends on where a hit or a step cuts it")
            if self._updates.has_stale_media:
                return Refusal("media_stale", "SGLang may hold what the old weights made of some media")
            is_scoped = (salt or "").startswith(_SCOPED_BY_MEDIA)
            media = _take_media(np.frombuffer(tokens, np.int64), request.multimodal_inputs.mm_items, is_scoped)
        try:
            extra_key = (request.extra_key or "").removesuffix(request.lora_id or "")
            tags = {"lora": lora, "cache_salt": request._user_cache_salt, "extra_key": extra_key, "media": media}
            return Keys(self._updates.namespace, prompt, tokens, **tags)
        except InputError:
            return Refusal("not_causal", "a request has a token id, a salt or an extra key that is not valid")


def _take_media(tokens: Any, items: list[Any], is_scoped: bool) -> list[Media]:
    """Return the places and digests of the media, and zero their placeholders in `tokens`.

    SGLang's digest covers the processed input and the processor's settings, and a client cannot choose it.
    """
    places = [np.isin(tokens, item.padding_values()) for item in items]
    media = []
    for item, place in zip(items, places, strict=True):
        tokens[place] = 0
        edges = np.flatnonzero(np.diff(place, prepend=False, append=False)).reshape(-1, 2).tolist()
        media += [Media(item.cache_key.hex(), start, stop - start) for start, stop in edges]
        if is_scoped or not edges:
            media.append(Media(item.cache_key.hex(), 0, len(media) + 1))  # the length tells their order
    return media
