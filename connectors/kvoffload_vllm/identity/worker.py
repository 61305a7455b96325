"""A worker's word on what it computes with."""

import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from kvoffload.connector.files import Checkpoint
from kvoffload.connector.refusals import Count, Refusal, Refusals
from kvoffload.connector.rope import rope_limit
from kvoffload.connector.startup import fingerprint_memos
from kvoffload_vllm import hooks
from kvoffload_vllm.identity.adapters import AdapterName, Adapters, Claim
from kvoffload_vllm.identity.loaded_configs import loaded_config_traits
from kvoffload_vllm.identity.model_state import UNCONFIRMED, RunningModel
from kvoffload_vllm.identity.traits import engine_traits, why_not_causal
from kvoffload_vllm.identity.weights import Weights

_UNWATCHED = Refusal(
    "weights_unknown", "kvoffload's plugin did not see the model load (if VLLM_PLUGINS is set, add kvoffload to it)"
)
_STEP_FAILED = Refusal("step_failed", "a step of the engine did not run to its end")


class IdentityReport(NamedTuple):
    """One rank's share of the namespace. With a refusal, it has traits only if an update may lift that."""

    traits: dict[str, Any]
    refusal: Refusal | None = None
    memo_dir: Path | None = None
    # For finding the namespace that an earlier release gave this engine.
    checkpoints: Mapping[str, Checkpoint] = {}
    own_sample: str | None = None


class IdentityUpdate(NamedTuple):
    """What a rank has learned about an adapter or, with None for it, about all of its KV."""

    rank: int
    adapter: AdapterName | None
    found: str | Refusal  # `UNCONFIRMED` asks the scheduler to have the model digested


class WorkerIdentity:
    _current: ClassVar["weakref.ref[WorkerIdentity] | None"] = None

    def __init__(self, worker: Any, weights_id: str | None, memo_dir: Path | None) -> None:
        self.count: Count = lambda name: None
        self.loaded = False
        self.page_losses = 0  # times that the KV cache may have changed with no word from the scheduler
        self.weights = Weights(worker, weights_id, memo_dir)
        self.model = RunningModel(worker, self.weights)
        self._worker = worker
        self._memo_dir = memo_dir
        self.has_peers = worker is not None and worker.parallel_config.world_size > 1
        self._adapters = Adapters(memo_dir)
        self._refusals = Refusals(lambda name: self.count(name))
        self._max_model_len = 0
        self._report: IdentityReport | None = None
        self._failure: Refusal | None = None
        self._has_told_refusal = False

    @classmethod
    def begin(cls, worker: Any, settings: Any) -> "WorkerIdentity":
        identity = cls(worker, settings.weights_id, fingerprint_memos(settings))
        cls._current = weakref.ref(identity)  # the worker's hooks keep it alive, and must not be kept alive by it
        worker.kvoffload_identity = cls._current
        return identity

    @staticmethod
    def of(worker: Any) -> "WorkerIdentity":
        identity: WorkerIdentity = worker.kvoffload_identity()
        return identity

    @classmethod
    def current(cls) -> "WorkerIdentity":
        """Return the identity of this process's worker, or else one that refuses everything."""
        identity = cls._current() if cls._current else None
        if identity is None or not identity.loaded:
            identity = cls(None, None, None)
            identity.weights.stop = hooks.check() or _UNWATCHED
        return identity

    def note_loaded(self) -> None:
        self.loaded = True
        # RoPE has been built by now, and fitting the length to memory comes later.
        self._max_model_len = self._worker.vllm_config.model_config.max_model_len
        if manager := getattr(self._worker.model_runner, "lora_manager", None):
            self._adapters.watch(manager)

    def note_write(self, call: str) -> None:
        if self.loaded:
            self.model.note_write(call)

    def check_for_peers(self) -> None:
        """An engine with no request is not asked for a digest, and its experts compute for the other engines."""
        if self.weights.peers:
            self.model.check()

    def note_step(self, *, has_failed: bool) -> None:
        """Call it after each forward pass, before its saves."""
        if has_failed:
            self._failure = _STEP_FAILED

    def report(self, vllm_config: Any) -> IdentityReport:
        """Return this worker's report for the handshake. The first call waits for the fingerprint."""
        if self._report is None:
            self._report = self._make_report(vllm_config)
        return self._report

    def is_pending(self, claim: Claim | None) -> bool:
        """Whether a load should ask `allows` later, once an adapter's files have been read."""
        return claim is not None and self._adapters.is_pending(claim)

    def recheck(self, claim: Claim | None) -> Callable[[], bool] | None:
        """What `allows` leaves out for a save because it needs I/O, as a call for another thread."""
        if claim is None or not self.has_peers:
            return None
        check = self._adapters.files_check(claim)

        def is_valid() -> bool:
            if refusal := check():
                self._refusals.add(refusal)
            return refusal is None

        return is_valid

    def allows(self, claim: Claim | None, *, saving: bool) -> bool:
        """Whether KV under the scheduler's keys is what this worker computes, as of now."""
        refusal = self._failure or self.weights.stop or (None if self.model.is_as_told else UNCONFIRMED)
        refusal = refusal or (self._adapters.check(claim, saving) if claim else None)
        if refusal:
            self._refusals.add(refusal)
        return refusal is None

    def allows_late_copy(self, claim: Claim | None) -> bool:
        """Whether KV that was allowed when it was saved or loaded has come into no doubt since.

        A model that is only suspected of a change does not matter: the pages still hold the earlier weights' KV.
        """
        return not (self._failure or self.weights.stop) and (claim is None or self._adapters.is_bound_to(claim))

    def take_updates(self) -> list[IdentityUpdate]:
        """Return the changes of identity for `SchedulerIdentity.apply_updates`. Call it in every step."""
        news: dict[AdapterName | None, str | Refusal] = dict(self._adapters.take_updates().items())
        if (refusal := self._failure or self.weights.stop) and not self._has_told_refusal:
            self._has_told_refusal = True
            news[None] = refusal
        elif self.model.is_untold:
            news[None] = UNCONFIRMED
        return [IdentityUpdate(getattr(self._worker, "rank", 0), adapter, found) for adapter, found in news.items()]

    def _make_report(self, vllm_config: Any) -> IdentityReport:
        weights = self.weights
        if refusal := hooks.check() or weights.stop or (None if self.loaded else _UNWATCHED):
            return IdentityReport({}, refusal)
        try:
            if cause := why_not_causal(vllm_config):
                return IdentityReport({}, Refusal("not_causal", cause))
            traits = weights.traits() | engine_traits(vllm_config, self._max_model_len)
            traits |= loaded_config_traits(vllm_config, weights.models())
            traits |= weights.sources.traits(vllm_config, weights.models())
            if (limit := rope_limit(weights.models())) is not None and limit < self._max_model_len:
                traits["rope_limit"] = limit
            self.model.start()
        except Exception as error:  # a newer vLLM must still start
            return IdentityReport({}, Refusal("weights_unknown", f"the engine's config cannot be described: {error!r}"))
        if weights.stop:
            return IdentityReport({}, weights.stop)
        return IdentityReport(traits, weights.refusal, self._memo_dir, weights.checkpoints, weights.own_sample)
