"""Which version of the weights a worker computes with, and whether the scheduler knows that."""

import re
import time
from typing import Any, NamedTuple

from kvoffload.connector.refusals import Refusal
from kvoffload.connector.rope import is_rescaled_table
from kvoffload.connector.traits import any_of
from kvoffload_vllm.identity.weights import Weights

UNCONFIRMED = Refusal("unconfirmed", "the weights are being changed, or were with no word to the scheduler")
_PEER_STOPPED = Refusal("weights_changed", "the experts of another data-parallel rank cannot be told apart any more")
_PEER_SECONDS = 10.0
_AS_LOADED, _IN_DOUBT, _STOPPED = "loaded ", "in doubt", "stopped"

# Buffers that vLLM's models fill in each step. One that is missing here costs a new namespace at each check.
_SCRATCH: re.Pattern[str] = any_of("""
    .*topk_(indices|completion_counter).* (route_)?counters? (valid_)?counts decode_requests draft_tokens cu_seqlens_q
    mrope_positions per_layer_inputs deepstack_input_embeds _drafter_hidden_states _intermediate_hidden_states_buffer
    _buffer _prefetched_lookup peer_ptrs freqs_cache
""")


class ModelState(NamedTuple):
    """One rank's answer to the scheduler."""

    version: str | None  # None while it is asleep or amid an update
    is_as_loaded: bool = False
    refusal: Refusal | None = None
    is_final: bool = False  # no later update lifts the refusal


class RunningModel:
    def __init__(self, worker: Any, weights: Weights) -> None:
        self._worker, self._weights = worker, weights
        self._told_peers: list[str] | None = None  # their states in the last answer, unless all were as loaded
        self._is_untold = False
        self._posted = ""

    def start(self) -> None:
        from vllm.platforms import current_platform

        platform = type(current_platform).__module__.partition(".")[0]
        packages = ("vllm", platform, "transformers", "transformers_modules", "compressed_tensors")
        self._weights.start_watch(packages, _is_scratch)
        self._post()

    @property
    def is_as_told(self) -> bool:
        """Whether the scheduler's last question still has the same answer, or it knows that it must ask again."""
        if self._weights.peers and not self._is_untold:
            self._is_untold = _unless_as_loaded(self._weights.peers.states()) != self._told_peers
        return not self._is_untold

    @property
    def is_untold(self) -> bool:
        return self._is_untold

    def suspect(self, call: str) -> None:
        """The scheduler is about to pass on a call that may change the model."""
        parallel = self._worker.parallel_config
        if parallel.enable_elastic_ep and call not in ("sleep", "wake_up"):  # whose peers cannot be asked
            self._weights.changed(call)
        self._weights.suspect(call)
        self._post()

    def note_write(self, call: str) -> None:
        """Weights are about to be written, perhaps by a trainer in this process, which the scheduler cannot see."""
        self._is_untold |= not self._weights.is_in_doubt
        self._weights.note_write(call)
        self._post()

    def check(self) -> None:
        if not getattr(self._worker, "_weight_update_active", False):  # or some layers are on no device
            self._weights.check()
        self._post()

    def tell(self, *, may_wait: bool) -> ModelState:
        """Digest the model for the scheduler. Expert peers digest theirs as they begin the same step."""
        weights, deadline = self._weights, time.monotonic() + _PEER_SECONDS
        weights.doubt("a reset of the prefix cache")
        self.check()
        while _IN_DOUBT in (states := weights.peers.states() if weights.peers else [self._posted]):
            if weights.is_in_doubt or not may_wait:
                return ModelState(None)
            if time.monotonic() > deadline:
                break
            time.sleep(0.002)
        if weights.stop or {_IN_DOUBT, _STOPPED} & set(states):
            return ModelState(None, refusal=weights.stop or _PEER_STOPPED, is_final=True)
        self._told_peers, self._is_untold = _unless_as_loaded(states), False
        version = " ".join(state.removeprefix(_AS_LOADED) for state in states)
        return ModelState(version, self._told_peers is None, weights.refusal)

    def _post(self) -> None:
        weights = self._weights
        known = _AS_LOADED * weights.is_as_loaded + weights.version
        state = _STOPPED if weights.stop else _IN_DOUBT if weights.is_in_doubt else known
        if weights.peers and state != self._posted:
            weights.peers.post(state)
        self._posted = state


def _unless_as_loaded(states: list[str]) -> list[str] | None:
    return None if all(state.startswith(_AS_LOADED) for state in states) else states


def _is_scratch(module: Any, name: str) -> bool:
    return bool(_SCRATCH.fullmatch(name)) or is_rescaled_table(module, name)
