"""The scheduler's side: the namespace that the workers' reports add up to, and what it knows of adapters and media."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from kvoffload.connector.refusals import Count, Refusal, Refusals
from kvoffload.connector.traits import merged_traits
from kvoffload.keys.fingerprint import model_label
from kvoffload.keys.namespace import Namespace
from kvoffload.keys.part import Part
from kvoffload_vllm.identity.adapter_digests import AdapterDigests
from kvoffload_vllm.identity.embeds import EmbedsDigests
from kvoffload_vllm.identity.media import MediaDigests
from kvoffload_vllm.identity.requests import RequestIdentity
from kvoffload_vllm.identity.worker import IdentityReport, IdentityUpdate
from kvoffload_vllm.versions import lookahead_tokens

_INLINE_BYTES = 1 << 20  # hashing this much takes less time than handing it to a thread
_PENDING_SECONDS = 2.0
_Result = TypeVar("_Result")


class SchedulerIdentity:
    def __init__(self, vllm_config: Any, count: Count) -> None:
        self.lookahead = lookahead_tokens(vllm_config)
        self.current: Namespace | None = None
        self.refusal: Refusal | None = None  # of every request
        self.refusals = Refusals(count)
        self.adapters = AdapterDigests(vllm_config.parallel_config.world_size)
        self.media = MediaDigests(self._hash, getattr(vllm_config, "ec_transfer_config", None) is None)
        self.embeds = EmbedsDigests(self._hash)
        self._model = model_label(str(vllm_config.model_config.served_model_name))
        self._streams: list[RequestIdentity] = []
        self._hasher = ThreadPoolExecutor(1, thread_name_prefix="kvoffload-hash")

    def namespace(
        self,
        reports: Sequence[IdentityReport],
        block_tokens: int,
        parts: Iterable[Part],
        traits: Mapping[str, Any] | None = None,
    ) -> Namespace | None:
        """Settle the namespace from every rank's report, in rank order. None means no hits, and has been logged."""
        if refusal := next((report.refusal for report in reports if report.refusal), None):
            self.refuse_all(refusal)
            return None
        self.adapters.memo_dir = reports[0].memo_dir
        merged = {**merged_traits([report.traits for report in reports]), **(traits or {})}
        self.current = Namespace(self._model, merged.pop("weights"), block_tokens, traits=merged, parts=parts)
        return self.current

    def apply_updates(self, news: Iterable[IdentityUpdate]) -> None:
        for rank, adapter, found in news:
            if adapter is not None:
                self.adapters.apply_updates(rank, adapter, found)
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
        if self.refusal is None:
            self.refusal = refusal
            self.refusals.log(refusal)

    def _hash(self, function: Callable[[], _Result], nbytes: int) -> Future[_Result]:
        if nbytes > _INLINE_BYTES:
            return self._hasher.submit(function)
        future: Future[_Result] = Future()
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)
        return future
