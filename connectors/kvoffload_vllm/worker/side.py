"""A worker's side of the connector: it moves bytes between the engine's pages and the store, and never waits."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch

from kvoffload.client.engine import WorkerStore
from kvoffload.connector.loading import take_samples
from kvoffload.connector.refusals import UnsupportedError
from kvoffload.errors import InputError
from kvoffload.transfer.copier import Copier
from kvoffload.transfer.paged import PagedKV
from kvoffload_vllm import elastic, versions
from kvoffload_vllm.geometry import describe_pages, pages_of
from kvoffload_vllm.identity.worker import WorkerIdentity
from kvoffload_vllm.messages import LoadEnd, Rank, Release, Retain, Step, Transfer, WorkerReport
from kvoffload_vllm.worker.auditing import Auditing
from kvoffload_vllm.worker.fetching import Fetching
from kvoffload_vllm.worker.hosts import RemoteLookups
from kvoffload_vllm.worker.late_copies import LateCopies
from kvoffload_vllm.worker.loading import Loading
from kvoffload_vllm.worker.saving import Saving


class WorkerSide:
    def __init__(
        self,
        cache_config: Any,
        caches: Mapping[str, torch.Tensor],
        store: WorkerStore,
        rank: Rank,
        identity: WorkerIdentity,
    ) -> None:
        """Raises `UnsupportedError` if the caches are not paged in a way that can be copied."""
        self._store = store
        self._rank = rank
        self._identity = identity
        self._pages: dict[int, PagedKV] = {}
        self.geometry: dict[int, dict[str, Any]] = {}
        try:
            for index, group in enumerate(cache_config.kv_cache_groups):
                # A pipeline stage may have none of a group's layers.
                if index in cache_config.prefix_cacheable_group_ids and (specs := versions.layer_specs(group)):
                    self._pages[index] = pages_of(specs, caches, cache_config.num_blocks)
                    self.geometry[index] = describe_pages(specs, self._pages[index])
            self._copier = Copier(list(self._pages.values()))
        except (InputError, LookupError, AttributeError, RuntimeError) as error:
            raise UnsupportedError(f"this engine's KV tensors cannot be copied: {error}") from error
        identity.count = store.counters.add
        self._loading = Loading(store, self._copier, self._pages, rank, identity)
        self._late_copies = LateCopies(store, self._copier, self._pages, rank, identity)
        self._saving = Saving(store, self._copier, self._pages, rank, identity, self._late_copies)
        self._loads: dict[str, Transfer] = {}  # until they have ended
        self._unstarted: list[Transfer] = []  # those of them that wait for late copies of their own blocks
        self._auditing = Auditing(store, self._copier, self._pages, rank, identity)
        self._fetching = Fetching(store, rank)
        self._remote_lookups = RemoteLookups(store, rank)
        self._report = WorkerReport()
        self._computed_steps = 0
        self._is_elastic = self._has_peers = False
        self._is_stream_ordered = False  # all else that touches the pages goes through the engine's stream
        self._hears_of_reuse_in_time = versions.installed() >= (0, 36)  # earlier runners zero and copy blocks first
        self.has_pages = True

    def before_step(self, step: Step, *, has_peers: bool) -> None:
        """The step has written to no block yet. `has_peers` says whether other connectors use the pages too."""
        self._copier.before_reuse(step.reused_blocks)
        self._is_stream_ordered = not (has_peers or step.is_elastic)
        self._has_peers = has_peers
        self._saving.may_read_late = self._is_stream_ordered and self._hears_of_reuse_in_time

    def begin_step(self, step: Step) -> None:
        self._is_elastic = step.is_elastic
        self._saving.forget_reused(step.reused_blocks)
        if step.hosts:
            self._remote_lookups.follow(step.hosts)
        self._saving.follow_audits(step.open_audits, step.failed_audits)
        self._auditing.forget_closed(step.open_audits)
        for namespace_id in step.superseded:
            self._store.supersede(namespace_id)
        self._late_copies.forget(step.reused_blocks)
        self._late_copies.follow(None if self._has_peers else step.cache_changes)
        self._loads.update((load.request_id, load) for load in step.loads)
        self._unstarted += step.loads
        self._start_loads()  # first, or the late copies could evict their blocks from RAM
        for order in step.leases if self._rank.saves else ():
            self._follow_lease(order)
        self._late_copies.copy_due(may_read_late=self._saving.may_read_late)
        self._start_loads()
        self._fetching.follow(step)
        for chain in step.uses if self._rank.saves else ():
            self._store.use(chain, hits=int(self._rank.stored == 0))

    def _start_loads(self, cancelled: Container[str] = ()) -> None:
        unstarted, self._unstarted = self._unstarted, []
        for load in unstarted:
            if load.request_id in cancelled or self._late_copies.is_ready_for(load):
                self._loading.start(load, has_pages=self.has_pages and load.request_id not in cancelled)
            else:
                self._unstarted.append(load)

    def _follow_lease(self, order: Retain | Release) -> None:
        if isinstance(order, Release):
            self._store.release(order.lease_id, order.tenant, evicts=order.evicts)
        else:
            self._store.retain(order.lease_id, order.chain, order.seconds)
            self._late_copies.give_back(order.chain)

    def take_ended_loads(self, finished_requests: set[str]) -> list[LoadEnd]:
        if self._unstarted and finished_requests:
            self._start_loads(finished_requests)
        ends = self._loading.take_ended(finished_requests, may_be_early=self._is_stream_ordered)
        for end in ends:
            load = self._loads.pop(end.request_id)
            for run in load.runs if end.first_bad is None else ():
                self._late_copies.note_stored(load, run)
        self._report.load_ends += ends
        return ends

    def await_loads(self) -> None:
        self._loading.await_start()

    def end_step(self, step: Step, *, has_raised: bool) -> None:
        """The scheduler counts a block as filled once its step is planned, whether or not that step then runs."""
        self._identity.note_step(has_failed=has_raised or step.computed_before > self._computed_steps)
        self._computed_steps = step.computed_before + (not step.is_idle)
        self._auditing.start(step.audits, has_pages=self.has_pages)
        may_gather = step.saves or step.audits or self._saving.has_backlog
        self._report.backlog_changes += self._saving.save(step.saves if self.has_pages else [])
        if step.awaits_gathers and may_gather:
            elastic.await_gathers(next(iter(self._pages.values())).device)

    def take_report(self) -> WorkerReport | None:
        prefetch_ends, samples = self._fetching.take_ended(), take_samples(self._store, self._copier)
        report = self._report
        report.news = self._identity.take_updates()
        report.prefetch_ends, report.audit_ends = prefetch_ends, self._auditing.take_ended()
        report.late_copies = self._late_copies.take_state()
        report.host_updates = self._remote_lookups.take_updates()
        # The ranks of a host read alike and at the same time, so the first speaks for all.
        report.samples = (
            samples if self._remote_lookups.is_first or (self._rank.saves and self._rank.stored == 0) else []
        )
        if not any(vars(report).values()):
            return None
        self._report = WorkerReport()
        return report

    def finish_saves(self, deadline: float) -> None:
        self._remote_lookups.close()
        if self._is_elastic:  # blocks may have been released since the last step
            self._saving.forget_reused(None)
        self._saving.finish(deadline, self._auditing.finish(deadline))
        self._late_copies.copy_hottest(is_final=True, deadline=deadline)

    def copy_hottest(self, changed_blocks: Sequence[int] | None) -> None:
        """The engine is about to empty its prefix cache. `changed_blocks` are as a step's `reused_blocks`."""
        self._late_copies.forget(changed_blocks)
        self._late_copies.copy_hottest(is_final=False)

    def release_pages(self) -> None:
        """The engine is about to unmap or free its KV memory. Queued saves have their own copies and go on."""
        self._saving.forget_reused(None)
        self._late_copies.forget(None)
        self.cancel_loads()
        self.has_pages = False

    def cancel_loads(self) -> None:
        """Return once nothing writes to the engine's blocks. Each load is still reported, as failed."""
        self._start_loads(self._loads)
        self._loading.cancel_all()
        self._copier.drain()
