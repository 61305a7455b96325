"""A request's keys, as far as nothing about it is in doubt."""

import time
from array import array
from typing import Any, Protocol

from kvoffload.connector.refusals import Refusal, Refusals
from kvoffload.keys.namespace import Chain, Namespace
from kvoffload.keys.partial import with_partial_block
from kvoffload.keys.tags import Lora, Media
from kvoffload_vllm.identity.adapter_digests import AdapterDigests
from kvoffload_vllm.identity.adapters import Claim, reads_fused_experts
from kvoffload_vllm.identity.embeds import EmbedsDigests
from kvoffload_vllm.identity.encoder_outputs import EncoderOutputs
from kvoffload_vllm.identity.fields import unlisted_field
from kvoffload_vllm.identity.media import MediaDigests

_AMBIGUOUS = Refusal("embeds_ambiguous", "the engine's own cache cannot tell a token from an embedding in this prompt")
_STALE_MEDIA = Refusal("media_stale", "the engine holds what its encoder made of a media item before an update")
_EARLY_CHAIN = "kvoffload_chain"
_STREAMING = Refusal("streaming_input", "a streamed prompt is cut and extended while it runs")


class EngineIdentity(Protocol):
    """What the scheduler knows of the engine, and of all its requests' adapters, media and embeddings."""

    lookahead: int
    current: Namespace | None
    refusal: Refusal | None
    rope_limit: int | None
    encoder_outputs: EncoderOutputs
    refusals: Refusals
    adapters: AdapterDigests
    media: MediaDigests
    embeds: EmbedsDigests


def early_chain(engine: EngineIdentity, request: Any) -> Chain | None:
    """The prompt's keys, if tokens and salt alone decide them. Any thread may ask; `RequestIdentity` reuses them."""
    is_plain = not (request.lora_request or request.mm_features or getattr(request, "resumable", False))
    if (namespace := engine.current) is None or engine.refusal or request.prompt_embeds is not None or not is_plain:
        return None
    salt = request.cache_salt
    chain = namespace.chain(request.prompt_token_ids, cache_salt=salt, lookahead=engine.lookahead)
    setattr(request, _EARLY_CHAIN, (chain, salt))
    return chain


def _why_bypassed(engine: EngineIdentity, request: Any) -> Refusal | None:
    if name := unlisted_field(request):
        return Refusal("unknown_field", f"a request uses a field that may change its KV: {name[:100]!r}")
    if engine.rope_limit is not None and request.num_prompt_tokens >= engine.rope_limit:
        return _rescaled(engine.rope_limit)
    return _STREAMING if getattr(request, "resumable", False) else None


def _rescaled(limit: int) -> Refusal:
    return Refusal(
        "dynamic_rope", f"a sequence of {limit} tokens or more rescales this model's RoPE for its whole step"
    )


class RequestIdentity:
    def __init__(self, engine: EngineIdentity, request: Any, deadline: float) -> None:
        self.claim: Claim | None = None
        self._engine = engine
        self._request = request
        self._deadline = deadline
        self._namespace = engine.current
        # Since it arrived, the weights may have changed, and a scheduler may have salted it.
        early, salt = vars(request).pop(_EARLY_CHAIN, (None, None))
        is_current = early is not None and (early.namespace, salt) == (engine.current, request.cache_salt)
        self._chain: Chain | None = early if is_current else None
        self._bypass = _why_bypassed(engine, request)
        self._tokens = array("I")  # so that each new block does not convert the whole prompt again
        self._counted: set[str] = set()
        self._noted_media = 0
        self._adapter = self._embeds = None
        if engine.current is None or engine.refusal:
            return
        if request.lora_request:
            self._adapter = engine.adapters.note(request.lora_request)
        if request.prompt_embeds is not None:
            self._embeds = engine.embeds.note(request, engine.current.block_tokens, engine.lookahead)
        self.note_media()

    @property
    def pending(self) -> bool:
        """Whether a lookup should wait for digests. It never has to for long: it may miss instead."""
        return self.is_hashing and time.monotonic() <= self._deadline

    @property
    def is_hashing(self) -> bool:
        engine = self._engine
        if engine.current is None or engine.refusal:
            return False
        return (
            (self._adapter is not None and engine.adapters.digest(self._adapter) is None)
            or (self._embeds is not None and not self._embeds.done())
            or any(engine.media.content(feature) is None for feature in self._request.mm_features)
        )

    def chain(self, num_tokens: int, *, saving: bool = False) -> Chain | None:
        """The keys that the first `num_tokens` tokens decide, ending before anything doubtful or not yet known."""
        engine, request = self._engine, self._request
        if engine.refusal:
            self._refuse(engine.refusal)
        if engine.refusal or engine.current is None or engine.current != self._namespace:
            return None
        if self._bypass:
            self._refuse(self._bypass)
            return None
        if self._adapter is not None and not self._claim_adapter(saving):
            return None
        media, media_end = self._media()
        digests, embeds_end = self._embeddings()
        num_tokens = min(num_tokens, request.num_tokens, media_end, embeds_end)
        blocks = max(0, num_tokens - engine.lookahead) // engine.current.block_tokens
        if self._chain is None or len(self._chain) < blocks:
            self._chain = self._extended(engine.current, num_tokens, media, digests)
        return self._chain if len(self._chain) == blocks else self._chain.head(blocks)

    def chain_to(self, end: int, *, saving: bool = False) -> Chain | None:
        """The keys of exactly the first `end` tokens, or None if they are not known. The last block may be partial."""
        known = end + self._engine.lookahead
        if not (chain := self.chain(known, saving=saving)) or len(chain) != end // chain.namespace.block_tokens:
            return None
        if (start := len(chain) * chain.namespace.block_tokens) == end:
            return chain
        media, media_end = self._media()
        if self._embeds is not None or media_end < known:  # embeddings are digested by whole blocks
            return None
        return with_partial_block(chain, self._request.all_token_ids[start:known], media, self._engine.lookahead)

    def computes_by_its_keys(self) -> bool:
        """As it starts: whether the KV that it computes may be saved, and built on by other requests."""
        if is_stale := self._engine.encoder_outputs.any_stale(self._request.mm_features):
            self._refuse(_STALE_MEDIA)
        return not (is_stale or self._bypass)

    def is_sound_beside(self, longest: int) -> bool:
        """Return whether its KV is still a function of its prefix, in a step whose longest sequence is this."""
        limit = self._engine.rope_limit
        if limit is not None and longest >= limit:
            self._refuse(_rescaled(limit))
            return False
        return True

    def note_media(self) -> bool:
        """Have the media items that are new hashed. Returns whether more may come."""
        for feature in self._request.mm_features[self._noted_media :]:
            self._engine.media.note(feature)
        self._noted_media = len(self._request.mm_features)
        return not self._request.is_finished()

    def _extended(
        self, namespace: Namespace, num_tokens: int, media: list[Media], digests: list[str | None] | None
    ) -> Chain:
        if digests is not None:
            digests = digests + [None] * (num_tokens // namespace.block_tokens - len(digests))
        self._tokens.extend(self._request.all_token_ids[len(self._tokens) : num_tokens])
        return namespace.chain(
            self._tokens[:num_tokens],
            lora=Lora(self.claim.adapter.name, self.claim.digest) if self.claim else None,
            cache_salt=self._request.cache_salt,
            media=media,
            prompt_embeds=digests,
            lookahead=self._engine.lookahead,
            resume=self._chain,
        )

    def _claim_adapter(self, saving: bool) -> bool:
        assert self._adapter is not None
        digest = self._engine.adapters.digest(self._adapter)
        if isinstance(digest, Refusal):
            self._refuse(digest)
        if not isinstance(digest, str):
            return False
        if self.claim is None or self.claim.digest != digest:
            # A wrong prediction loaded nothing, since the workers refused it, so the request starts afresh.
            lora = self._request.lora_request
            self.claim, self._chain = Claim(self._adapter, lora.lora_int_id, reads_fused_experts(lora), digest), None
        return not saving or self._engine.adapters.is_agreed(self._adapter)

    def _media(self) -> tuple[list[Media], int]:
        """The items with known content, and the position of the first without."""
        items, end = [], self._request.num_tokens
        for feature in self._request.mm_features:
            content, position = self._engine.media.content(feature), feature.mm_position
            if isinstance(content, str):
                items.append(Media(content, position.offset, max(1, position.length)))
                continue
            end = min(end, position.offset)
            if content is not None:
                self._refuse(content)
        return items, end

    def _embeddings(self) -> tuple[list[str | None] | None, int]:
        """A digest or None for each block of the prompt, and the position at which they stop being valid."""
        if self._embeds is None:
            return None, self._request.num_tokens
        if not self._embeds.done():
            return None, 0
        if self._embeds.exception() or self._engine.embeds.all_doubtful:
            self._refuse(_AMBIGUOUS)
            return None, 0
        digests, first_doubtful = self._embeds.result()
        if first_doubtful is None:
            return digests, self._request.num_tokens
        self._refuse(_AMBIGUOUS)
        return digests, first_doubtful

    def _refuse(self, refusal: Refusal) -> None:
        if refusal.reason not in self._counted:
            self._counted.add(refusal.reason)
            self._engine.refusals.add(refusal)
