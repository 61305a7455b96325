"""The scheduler's side: the namespace that the workers' reports add up to, and what it knows of adapters and media."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from kvoffload.connector.refusals import Count, Refusal, Refusals
from kvoffload.connector.traits import merged_traits
from kvoffload.connector.weight_versions import version_namespace
from kvoffload.keys.fingerprint import model_label
from kvoffload.keys.namespace import Namespace
from kvoffload.keys.part import Part
from kvoffload_vllm.identity.adapter_digests import AdapterDigests
from kvoffload_vllm.identity.embeds import EmbedsDigests
from kvoffload_vllm.identity.encoder_outputs import EncoderOutputs
from kvoffload_vllm.identity.media import MediaDigests
from kvoffload_vllm.identity.model_state import UNCONFIRMED, ModelState
from kvoffload_vllm.identity.requests import RequestIdentity
from kvoffload_vllm.identity.worker import IdentityReport, IdentityUpdate
from kvoffload_vllm.versions import lookahead_tokens

_INLINE_BYTES = 1 << 20  # hashing this much takes less time than handing it to a thread
_PENDING_SECONDS = 2.0
_Result = TypeVar("_Result")


class SchedulerIdentity:
    def __init__(self, vllm_config: Any, count: Count, *, persists_versions: bool = False) -> None:
        self.lookahead = lookahead_tokens(vllm_config)
        self.current: Namespace | None = None
        self.refusal: Refusal | None = None  # of every request
        self.has_stopped = False  # so that no update of the weights lifts that refusal
        self.loaded: Namespace | None = None  # of the weights as they were loaded
        self.template: Namespace | None = None  # of their later versions, whether or not those loaded are known
        self.rope_limit: int | None = None  # a sequence of this length changes the KV of its whole step
        self.has_untold_change = False  # a worker has seen its weights change between two digests
        self.encoder_outputs = EncoderOutputs()
        self.refusals = Refusals(count)
        self.adapters = AdapterDigests(vllm_config.parallel_config.world_size)
        self.media = MediaDigests(self._hash, getattr(vllm_config, "ec_transfer_config", None) is None)
        self.embeds = EmbedsDigests(self._hash)
        self._model = model_label(str(vllm_config.model_config.served_model_name))
        self._config, self._persists_versions = vllm_config, persists_versions
        self._streams: list[RequestIdentity] = []
        self._hasher = ThreadPoolExecutor(1, thread_name_prefix="kvoffload-hash")

    def resume(self, count: Count) -> None:
        """Go on in a process that was restored from a checkpoint, once the workers have digested the model."""
        self.refusals, self.has_untold_change = Refusals(count), True

    def namespace(
        self,
        reports: Sequence[IdentityReport],
        block_tokens: int,
        parts: Iterable[Part],
        traits: Mapping[str, Any] | None = None,
    ) -> Namespace | None:
        """Settle the namespace from every rank's report, in rank order. None means no hits, and has been logged."""
        if refusal := next((it.refusal for it in reports if not it.traits), None) or self._check_rope(reports):
            self.refuse_all(refusal)
            return None
        self.adapters.memo_dir = reports[0].memo_dir
        merged = {**merged_traits([report.traits for report in reports]), **(traits or {})}
        self.template = Namespace(self._model, merged.pop("weights", "00"), block_tokens, traits=merged, parts=parts)
        self._refuse_for_now(next((report.refusal for report in reports if report.refusal), None))
        self.current = self.loaded = None if self.refusal else self.template
        return self.current

    def follow(self, states: Sequence[ModelState]) -> None:
        """Move to the namespace of what the ranks hold now, in rank order, or to none."""
        self.has_untold_change, self.current = False, None
        if final := next((state.refusal for state in states if state.is_final), None):
            self.refuse_all(final)
            return
        is_as_loaded = all(state.is_as_loaded for state in states)
        # A rank that the update has left as it was needs no fingerprint any more: its digest will do.
        refusals = (state.refusal for state in states if is_as_loaded or not state.is_as_loaded)
        versions = [state.version for state in states if state.version is not None]
        self._refuse_for_now(UNCONFIRMED if len(versions) < len(states) else next(filter(None, refusals), None))
        if self.template and not self.refusal:
            persist = self._persists_versions
            self.current = self.loaded if is_as_loaded else version_namespace(self.template, versions, persist=persist)

    def apply_updates(self, news: Iterable[IdentityUpdate]) -> None:
        for rank, adapter, found in news:
            if adapter is not None:
                self.adapters.apply_updates(rank, adapter, found)
            elif found == UNCONFIRMED:
                self.has_untold_change = True
            elif isinstance(found, Refusal):
                self.refuse_all(found)

    def admit(self, request: Any) -> RequestIdentity:
        """Call it for every new request, cached or not: all of them fill the engine's own prefix cache."""
        # A streamed prompt gains media with no word to the connector.
        self._streams = [stream for stream in self._streams if stream.note_media()]
        identity = RequestIdentity(self, request, deadline=time.monotonic() + _PENDING_SECONDS)
        if getattr(request, "resumable", False):
            self._streams.append(identity)
        return identity

    def refuse_all(self, refusal: Refusal) -> None:
        if not self.has_stopped:
            self._refuse_for_now(refusal)
            self.has_stopped = True

    def _refuse_for_now(self, refusal: Refusal | None) -> None:
        self.refusal = refusal
        if refusal:
            self.refusals.log(refusal)

    def _check_rope(self, reports: Sequence[IdentityReport]) -> Refusal | None:
        """Steps below the limit are cached, if the scheduler can tell which positions the model sees in them."""
        self.rope_limit = min((it.traits["rope_limit"] for it in reports if "rope_limit" in it.traits), default=None)
        if self.rope_limit is None:
            return None
        config = self._config
        # A padded batch holds the positions of earlier steps, and a drafter runs ahead.
        graphs = getattr(config.compilation_config.cudagraph_mode, "name", "NONE")
        is_padded = graphs != "NONE" or config.parallel_config.data_parallel_size > 1
        if self.rope_limit and not (is_padded or config.speculative_config):
            return None
        remedy = f" (--max-model-len {self.rope_limit} avoids that)" if self.rope_limit else ""
        return Refusal("dynamic_rope", f"this model's RoPE rescales by the longest sequence of each step{remedy}")

    def _hash(self, function: Callable[[], _Result], nbytes: int) -> Future[_Result]:
        if nbytes > _INLINE_BYTES:
            return self._hasher.submit(function)
        future: Future[_Result] = Future()
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)
        return future
