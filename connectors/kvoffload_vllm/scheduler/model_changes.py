"""Follows a model that changes while it runs, from the scheduler's process, through which every call to it passes.

After a call that could have changed it, all workers digest it before the engine looks up or computes anything. Calls
reach them in order, so each step runs on the weights that its keys were made for.
"""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from vllm.v1.request import RequestStatus

from kvoffload.connector.guard import Guard
from kvoffload.connector.request import Phase
from kvoffload.connector.traits import any_of
from kvoffload_vllm import hooks, multi_connector
from kvoffload_vllm.hooks import Around
from kvoffload_vllm.identity.model_state import ModelState
from kvoffload_vllm.identity.scheduler import SchedulerIdentity
from kvoffload_vllm.identity.worker import WorkerIdentity
from kvoffload_vllm.scheduler.provenance import Provenance
from kvoffload_vllm.scheduler.request_state import RequestState

logger = logging.getLogger("kvoffload")

_AWAIT_STEPS = "kvoffload_await_steps"

# vLLM's own calls that leave the model as it is. Any other is a reason to digest it.
_HARMLESS_CALLS = any_of("""
    execute_model sample_tokens take_draft_token_ids execute_dummy_batch probe_forward check_health synchronize_device
    (add|remove|pin)_lora list_loras reset_(mm|encoder)_cache flush_aux_output profile shutdown
    get_supported_tasks get_kv_connector_handshake_metadata get_encoder_timing_stats compute_weight_checksums
    notify_kv_cache_ready set_kv_cache_reclaimable has_incomplete_weight_update supports_draft_weight_updates
    checkpoint_(prepare|restore) handle_ft_command elastic_ep_execute
""")


class ModelChanges:
    def __init__(
        self,
        executor: Any,
        manager: Any,
        identity: SchedulerIdentity,
        provenance: Provenance,
        requests: Mapping[str, RequestState],
        guard: Guard,
        on_disowned: Callable[[RequestState], None],
    ) -> None:
        """`on_disowned` hears of each request whose KV so far belongs to weights that are gone."""
        self._manager, self._identity, self._provenance, self._requests = manager, identity, provenance, requests
        self._guard, self._on_disowned = guard, on_disowned
        self._is_in_doubt = False
        self._superseded: list[str] = []
        self._call_workers = getattr(executor, "collective_rpc", None)
        if identity.has_stopped:
            return
        if executor is None:
            hooks.note_missing("Executor.get_kv_connector_handshake_metadata")
            return
        hooks.wrap("Executor.collective_rpc", self._note_call, executor)
        hooks.wrap("KVCacheManager.reset_prefix_cache", self._note_reset, manager)
        setattr(manager, _AWAIT_STEPS, functools.partial(self._ask, _synchronize))
        hooks.wrap("Scheduler.reset_prefix_cache", _reset_amid_steps)

    def follow(self, *, is_needed: bool = True) -> bool:
        """Have the model digested if it is in doubt. Return whether the engine has left its namespace over that.

        Unless the answer `is_needed` now, a model that is asleep or amid an update is left in doubt.
        """
        identity = self._identity
        if not (self._is_in_doubt or identity.has_untold_change) or identity.has_stopped:
            return False
        states: list[ModelState] = self._ask(_tell, is_needed)
        self._is_in_doubt = any(state.version is None for state in states)
        if self._is_in_doubt and not is_needed:
            return False
        before, was_untold = identity.current, identity.has_untold_change
        identity.follow(states)
        if identity.current == before and not (was_untold and before):
            return False
        if identity.current != before:
            self._superseded += [before.id] if before else []
            if identity.current:
                logger.info("kvoffload goes on in namespace %s, since the weights have changed.", identity.current.id)
        self._disown_all()
        return True

    def take_superseded(self) -> list[str]:
        superseded, self._superseded = self._superseded, []
        return superseded

    def _note_call(self, call: Around, method: Any, *args: Any, **kwargs: Any) -> Any:
        if method == "reset_encoder_cache":
            self._identity.encoder_outputs.note_reset()
        if not (isinstance(method, str) and _HARMLESS_CALLS.fullmatch(method)) and self._is_active:
            with self._guard:
                self._is_in_doubt = True
                self._give_up_loads()  # or the engine would start those requests before it asks us anything
                self._ask(_suspect, method if isinstance(method, str) else "a function passed to collective_rpc")
        return call(method, *args, **kwargs)

    def _note_reset(self, reset: Around, *args: Any, **kwargs: Any) -> Any:
        """A trainer that writes through shared memory makes no other call."""
        with self._guard:
            self._give_up_loads()  # whose blocks would make the reset fail
            if self._is_active:
                self._is_in_doubt = True
                self.follow(is_needed=False)
        return reset(*args, **kwargs)

    @property
    def _is_active(self) -> bool:
        return not (self._identity.has_stopped or self._guard.is_broken)

    def _disown_all(self) -> None:
        """Running requests go on with the KV that they have, and nothing that stands on it is saved."""
        self._give_up_loads()
        self._provenance.disown_all()
        self._identity.encoder_outputs.note_update()
        for state in self._requests.values():
            state.identity = self._identity.admit(state.request)
            state.labels = state.probed = state.first_bad = state.attempt.audited = None
            state.attempt.cursors = {}
            self._on_disowned(state)

    def _give_up_loads(self) -> None:
        """Take the blocks from requests that have loaded and not started. The engine then looks them up again."""
        loaded = (it.request for it in self._requests.values() if it.attempt.loaded and it.phase is not Phase.RUNNING)
        if waiting := [it for it in loaded if it.num_computed_tokens and it.status != RequestStatus.RUNNING]:
            self._ask(_cancel_loads)
        for request in waiting:
            self._manager.free(request)
            request.num_computed_tokens = 0

    def _ask(self, question: Callable[..., Any], *args: Any) -> Any:
        assert self._call_workers
        return self._call_workers(question, args=args)


def _reset_amid_steps(reset: Around, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    """For the sake of loads, vLLM holds freed blocks until their step's results are in, and then fails to reset.

    Once the workers have finished those steps, nothing writes to the blocks. A drafter may still be waiting to.
    """
    await_steps = getattr(scheduler.kv_cache_manager, _AWAIT_STEPS, None)
    defers = getattr(scheduler, "defer_block_free", False) and hasattr(scheduler, "_drain_deferred_frees")
    if not (await_steps and defers) or scheduler.vllm_config.speculative_config:
        return reset(scheduler, *args, **kwargs)
    await_steps()
    processed, scheduler.processed_step_seq = scheduler.processed_step_seq, scheduler.sched_step_seq
    try:
        scheduler._drain_deferred_frees()
        return reset(scheduler, *args, **kwargs)
    finally:
        scheduler.processed_step_seq = processed


# These run in each worker.


def _synchronize(worker: Any) -> None:
    if worker.device.type != "cpu":
        torch.accelerator.synchronize()


def _suspect(worker: Any, call: str) -> None:
    WorkerIdentity.of(worker).model.suspect(call)


def _tell(worker: Any, may_wait: bool) -> ModelState:
    return WorkerIdentity.of(worker).model.tell(may_wait=may_wait)


def _cancel_loads(worker: Any) -> None:
    if side := multi_connector.newest("WORKER").worker:
        side.cancel_loads()
