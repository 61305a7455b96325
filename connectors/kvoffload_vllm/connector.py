"""`KVOffloadConnector`: vLLM's connector interface, mapped onto the scheduler's side or a worker's."""

# ruff: noqa: E402
from kvoffload_vllm import versions

versions.require_supported()  # first, since an older vLLM lacks some of the names below

import contextlib
import logging
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

from kvoffload.client.engine import SchedulerStore, WorkerStore
from kvoffload.connector.refusals import UnsupportedError
from kvoffload.connector.startup import SHUTDOWN_SECONDS, log_namespace, log_uncached
from kvoffload.connector.stats import StatsTap
from kvoffload.settings import resolve
from kvoffload.tiers.counters import Counters
from kvoffload_vllm import multi_connector
from kvoffload_vllm.identity.worker import WorkerIdentity
from kvoffload_vllm.messages import Handshake, Step, WorkerReport
from kvoffload_vllm.scheduler.side import SchedulerSide
from kvoffload_vllm.startup import log_through_vllm, open_store, place_of, service_of
from kvoffload_vllm.telemetry.prometheus import PromMetrics
from kvoffload_vllm.telemetry.stats import Stats
from kvoffload_vllm.worker.replicas import own_rank
from kvoffload_vllm.worker.side import WorkerSide

logger = logging.getLogger("kvoffload.vllm")

_OFFERS_OF_THE_GIL = 3  # after one, the engine takes it back before a thread that waits for it has woken


class KVOffloadConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """The connector. Until the workers' handshake, and if the engine cannot be served, all calls miss or do nothing."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        log_through_vllm()
        self.store: SchedulerStore | WorkerStore | None = None
        self.scheduler: SchedulerSide | None = None
        self.worker: WorkerSide | None = None
        self.is_member = False  # of a MultiConnector
        self.shares_loads = False  # with the other members, so that a short hit displaces none of theirs
        multi_connector.note_creation(self)
        self._executor: Any = None
        self._told_stop: str | None = None
        self._has_stepped = False
        self._step = Step()
        self._callers_error: BaseException | None = None
        self._caches: dict[str, torch.Tensor] = {}
        self._suspended: SchedulerSide | None = None  # closed for a process checkpoint
        self._held_requests: list[Any] = []
        self._open()

    def _open(self) -> None:
        vllm_config, kv_cache_config, role = self._vllm_config, self._kv_cache_config, self.role
        self._problem: str | None = None
        arguments = multi_connector.own_arguments(vars(self._kv_transfer_config))
        replicas, is_worker = versions.tensor_replicas(kv_cache_config), role == KVConnectorRole.WORKER
        self._rank = rank = own_rank(replicas, place_of(_folder(arguments))) if is_worker else None
        try:
            self.store = open_store(arguments, vllm_config, rank)
        except UnsupportedError as error:
            self._problem = str(error)
        self._counters = self.store.counters if self.store else Counters()
        self._tap = StatsTap(self._counters)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @property
    def has_unordered_loads(self) -> bool:
        """A load's copies wait for all that the engine's stream held when it started."""
        return False

    @property
    def supports_load_range(self) -> bool:
        return bool(self.scheduler and self.scheduler.loads_ranges)

    @classmethod
    def supports_checkpoint(cls, vllm_config: Any) -> bool:
        return True

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> PromMetrics:
        return PromMetrics(*args, **kwargs)

    def get_kv_connector_stats(self) -> Stats | None:
        if self.role == KVConnectorRole.SCHEDULER:
            if self.scheduler:
                self.scheduler.publish()
            reason = self._why_stopped()
            if self._told_stop and self._told_stop != reason:  # as when unknown weights have been replaced
                self._tap.set(f"stopped.{self._told_stop}", 0)
            if reason:
                self._tap.set(f"stopped.{reason}", 1)
            self._told_stop = reason
        return Stats(taken) if (taken := self._tap.take()) else None

    def _why_stopped(self) -> str | None:
        return self.scheduler.why_stopped if self.scheduler else "unsupported"

    def shutdown(self) -> None:
        self._caches = {}
        self._close()

    def _close(self) -> None:
        scheduler, worker, store = self.scheduler, self.worker, self.store
        self.scheduler = self.worker = self.store = None
        if scheduler:
            scheduler.close()
        deadline = time.monotonic() + SHUTDOWN_SECONDS
        if worker:
            worker.finish_saves(deadline - SHUTDOWN_SECONDS / 4)
            worker.release_pages()
        if store:
            store.close(max(0.0, deadline - time.monotonic()))

    def checkpoint_prepare(self) -> None:
        """Close the store, whose files, connections and pinned memory would not be valid in a restored process."""
        if self.scheduler:
            self._suspended, self._held_requests = self.scheduler, self.scheduler.requests
        self._close()

    def checkpoint_restore(self) -> None:
        """vLLM restores the workers first, and maps their KV memory again last."""
        self._open()
        if self.role == KVConnectorRole.WORKER:
            self.register_kv_caches(self._caches)
            self.unregister_kv_caches()
            return
        if self._suspended:
            self.meet_workers(self._executor.collective_rpc(multi_connector.handshake))
        held, self._held_requests, self._suspended = self._held_requests, [], None
        for request in held:
            if not request.is_finished():
                self.on_new_request(request)

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[tuple[int, int], Any]) -> None:
        if not self.is_member:  # which may be given another member's
            self.meet_workers(it for it in metadata.values() if isinstance(it, Handshake))

    def meet_executor(self, executor: Any) -> None:
        """The executor is about to collect the workers' handshakes, as it does again after each sleep."""
        if self._executor is None:
            self._executor = executor
            if self.is_member:
                self.meet_workers(executor.collective_rpc(multi_connector.handshake))

    def meet_workers(self, handshakes: Iterable[Handshake]) -> None:
        if versions.installed() > versions.NEWEST:
            logger.warning(
                "kvoffload has been tested up to vLLM %s. This release, %s, shares no stored KV with any other, "
                "and has every hit audited until a hundred have passed.",
                versions.name(versions.NEWEST),
                versions.name(versions.installed()),
            )
        if isinstance(self.store, SchedulerStore) and not self.scheduler:
            in_order = sorted(handshakes, key=lambda handshake: handshake.rank)
            try:
                self.scheduler = SchedulerSide(
                    self._vllm_config,
                    self._kv_cache_config,
                    self._kv_cache_manager,
                    self._executor,
                    self.store,
                    self._tap,
                    in_order,
                    is_member=self.is_member,
                    has_peers=self.is_member and not self.shares_loads,
                    earlier=self._suspended,
                )
            except UnsupportedError as error:
                self._problem = str(error)
            else:
                if namespace := self.scheduler.namespace:
                    log_namespace(self.store, namespace)
        if self._problem:
            log_uncached(self._problem)

    def on_new_request(self, request: Any) -> None:
        if self.scheduler:
            self.scheduler.add(request)
        elif self._suspended:
            self._held_requests.append(request)
        else:
            self._counters.add("bypass.unsupported")

    def may_load_async(self, request: Any) -> bool:
        """A wrong yes would hold back other connectors' loads, and only a lookup could tell."""
        return False

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self.scheduler.look_up(request, num_computed_tokens) if self.scheduler else 0
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self.scheduler:
            self.scheduler.allocated(request, blocks, num_external_tokens)

    def update_state_after_alloc_for_range(self, request: Any, blocks: Any, load_range: Any) -> None:
        if self.scheduler:
            self.scheduler.allocated(request, blocks, load_range.num_tokens, load_range.start_token)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict[Any, int]:
        return versions.hit_sources(self.scheduler.hit_sources(request, num_external_tokens) if self.scheduler else {})

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        self._has_stepped = True
        return self.scheduler.plan_step(scheduler_output) if self.scheduler else Step()

    def update_connector_output(self, connector_output: Any) -> None:
        if self.scheduler:
            self.scheduler.apply_report(
                connector_output.kv_connector_worker_meta, connector_output.finished_recving or set()
            )

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        if not self.scheduler:
            return False, None
        receipt = self.scheduler.receipt(request)
        self.scheduler.finished(request)
        return False, receipt

    request_finished_all_groups = request_finished

    def take_events(self) -> list[Any]:
        """Return KV events, and do what is due after a step: no other hook is called after every one."""
        if self.scheduler:
            self.scheduler.end_step()
        return self.scheduler.announcer.take_events() if self.scheduler and self.scheduler.announcer else []

    def has_pending_push_work(self) -> bool:
        """vLLM takes metrics only from steps, so an engine that starts uncached runs an empty one to show that."""
        return bool((not self._has_stepped and self._why_stopped()) or (self.scheduler and self.scheduler.needs_steps))

    def reset_cache(self) -> bool:
        """Sleep asks for this too, so the store is kept. The reset itself has had the model digested."""
        return True

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._caches = kv_caches
        if isinstance(self.store, WorkerStore) and self._rank:
            try:
                identity = WorkerIdentity.current()
                self.worker = WorkerSide(self._kv_cache_config, kv_caches, self.store, self._rank, identity)
            except UnsupportedError as error:
                self._problem = str(error)

    def unregister_kv_caches(self) -> None:
        if self.worker:
            self.worker.release_pages()

    def restore_kv_caches(self) -> None:
        if self.worker:
            self.worker.has_pages = True

    def get_handshake_metadata(self) -> Handshake | None:
        return None if self.is_member else self.handshake()

    def handshake(self) -> Handshake:
        assert self._rank
        return Handshake(
            self._rank,
            WorkerIdentity.current().report(self._vllm_config),
            self.worker.geometry if self.worker else {},
            service_of(self.store) if self.store else "",
            self._problem or (None if self.worker else "a worker did not register its KV tensors"),
        )

    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        """This is a step's first hook, whether or not a request was preempted."""
        if self.worker:
            self.worker.before_step(kv_connector_metadata, has_peers=self.is_member)

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        """Loads start here and not in `start_load_kv`, which follows the forward pass, so that the two overlap."""
        super().bind_connector_metadata(connector_metadata)
        if self.worker and connector_metadata is not self._step:
            self._step, self._callers_error = connector_metadata, sys.exception()
            self.worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Yield the GIL to the loads in an idle step. An engine in its caller's process would spin and keep it."""
        if self.worker and self._step.is_idle:
            self.worker.await_loads()
        for _ in range(_OFFERS_OF_THE_GIL if self._step.is_idle else 0):
            time.sleep(0)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Do nothing, so that full CUDA graphs, which skip the two hooks by layer, are safe."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        """See `wait_for_layer_load`."""

    def wait_for_save(self) -> None:
        """Up to 0.33, vLLM also calls this on its way out of a forward pass that raised, as one does at SIGTERM."""
        if self.worker and self.has_connector_metadata():
            began = time.monotonic()
            self.worker.end_step(self._step, has_raised=sys.exception() not in (None, self._callers_error))
            if self._step.saves:
                self._tap.observe("save", time.monotonic() - began)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        ends = self.worker.take_ended_loads(finished_req_ids) if self.worker else []
        return KVConnectorTransferResults(
            finished_recving={end.request_id for end in ends},
            failed_recving={end.request_id for end in ends if end.first_bad is not None},
        )

    def build_connector_worker_meta(self) -> WorkerReport | None:
        return self.worker.take_report() if self.worker else None


def _folder(arguments: Mapping[str, Any]) -> Path | None:
    with contextlib.suppress(OSError):  # opening the store says what is wrong
        return resolve(arguments).store
    return None
