"""A worker's side of the connector: it moves bytes between the engine's pages and the store, and never waits."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from kvoffload.errors import InputError
from kvoffload.keys import Chain
from kvoffload.store.store import Load, Store
from kvoffload.transfer.copier import Blocks, Copier
from kvoffload.transfer.paged import PagedKV
from kvoffload_vllm import versions
from kvoffload_vllm.geometry import describe_pages, pages_of
from kvoffload_vllm.groups import UnsupportedError
from kvoffload_vllm.identity.worker import WorkerIdentity
from kvoffload_vllm.messages import DroppedSave, LoadEnd, Rank, Report, Run, Step, Transfer

IDLE_WAIT_SECONDS = 0.002


@dataclass
class _Loading:
    transfer: Transfer
    began: float = field(default_factory=time.monotonic)
    last_bytes_at: float = 0.0  # loads are polled only between steps, which says little about the tier
    loads: list[tuple[Run, Load]] = field(default_factory=list)
    is_refused: bool = False

    def abandon(self) -> None:
        self.is_refused = True
        for _, load in self.loads:
            load.cancel()


class WorkerSide:
    def __init__(
        self, cache_config: Any, caches: Mapping[str, torch.Tensor], store: Store, rank: Rank, identity: WorkerIdentity
    ) -> None:
        """Raises `UnsupportedError` if the caches are not paged in a way that can be copied."""
        self._store = store
        self._rank = rank
        self._identity = identity
        self._pages: dict[int, PagedKV] = {}
        self.geometry: dict[int, dict[str, Any]] = {}
        try:
            for index, group in enumerate(cache_config.kv_cache_groups):
                if specs := versions.layer_specs(group):  # a pipeline stage may have none of a group's layers
                    self._pages[index] = pages_of(specs, caches, cache_config.num_blocks)
                    self.geometry[index] = describe_pages(specs, self._pages[index])
            self._copier = Copier(list(self._pages.values()))
        except (InputError, LookupError, AttributeError, RuntimeError) as error:
            raise UnsupportedError(f"this engine's KV tensors cannot be copied: {error}") from error
        identity.count = store.counters.add
        self._loading: dict[str, _Loading] = {}
        self._report = Report()
        self._computed_steps = 0
        self.has_pages = True

    def start_load(self, transfer: Transfer) -> None:
        loading = self._loading[transfer.request_id] = _Loading(transfer)
        try:
            loading.is_refused = not (transfer.runs and self._may_copy(transfer, saving=False))
            for run in () if loading.is_refused else transfer.runs:
                if run.group in self._pages:
                    loading.loads.append((run, self._submit_load(loading, run)))
        except Exception as error:
            loading.abandon()
            self._store.counters.warn("errors.load", f"a load could not start: {error!r}")

    def pause_for_loads(self) -> None:
        """With nothing to compute the engine spins, and would keep the interpreter from the threads that load."""
        waiting = (load for loading in self._loading.values() for _, load in loading.loads if load.poll() is None)
        if (load := next(waiting, None)) is not None:
            load.wait(IDLE_WAIT_SECONDS)

    def take_ended_loads(self, finished_requests: set[str]) -> list[LoadEnd]:
        """Return the loads that have stopped writing to the engine's blocks. Each is reported once."""
        ends = []
        for request_id, loading in self._loading.items():
            if request_id in finished_requests:
                loading.abandon()
            if end := self._end_of(loading):
                ends.append(end)
        for end in ends:
            del self._loading[end.request_id]
        self._report.load_ends += ends
        return ends

    def end_step(self, step: Step, *, has_raised: bool) -> None:
        """The scheduler counts a block as filled once its step is planned, whether or not that step then runs."""
        self._identity.note_step(has_failed=has_raised or step.computed_before > self._computed_steps)
        self._computed_steps = step.computed_before + (not step.is_idle)
        for transfer in step.saves:
            self._save(transfer)

    def take_report(self) -> Report | None:
        report, self._report = self._report, Report()
        report.news = self._identity.take_news()
        return report if report.load_ends or report.dropped or report.news else None

    def release_pages(self) -> None:
        """The engine is about to unmap or free its KV memory. Queued saves have their own copies and go on."""
        for loading in self._loading.values():
            loading.abandon()
        self._copier.drain()
        self.has_pages = False

    def _may_copy(self, transfer: Transfer, *, saving: bool) -> bool:
        return self.has_pages and self._identity.allows(transfer.claim, saving=saving)

    def _part(self, chain: Chain, group: int) -> int:
        wanted = (self._rank.stored, group)
        return next(index for index, part in enumerate(chain.namespace.parts) if (part.rank, part.group) == wanted)

    def _submit_load(self, loading: _Loading, run: Run) -> Load:
        pages, chain = self._pages[run.group], loading.transfer.chain
        part = self._part(chain, run.group)
        kept = chain.namespace.parts[part].block_bytes // pages.block_bytes
        first_wanted = run.stop * kept - len(run.block_ids)
        fill = self._copier.sink(pages, run.block_ids, first_wanted)

        def sink(first_block: int, blocks: Blocks) -> None:
            unwanted = max(0, first_wanted - first_block * kept)
            fill(first_block * kept + unwanted, blocks.reshape(-1, pages.block_bytes)[unwanted:])
            loading.last_bytes_at = time.monotonic()

        hit_blocks = loading.transfer.hit_blocks if part == 0 and self._rank.saves else 0  # a hit counts once
        return self._store.submit_load(chain, part, run.start, run.stop, sink, hit_blocks=hit_blocks)

    def _end_of(self, loading: _Loading) -> LoadEnd | None:
        short = []
        for run, load in loading.loads:
            if (delivered := load.poll()) is None:
                return None
            if run.start + delivered < run.stop:
                short.append(run.start + delivered)
        first_bad = min(short, default=None)
        if loading.is_refused or not self._identity.allows(loading.transfer.claim, saving=False):
            first_bad = 0
        ended = loading.last_bytes_at if first_bad is None else time.monotonic()
        timed_out = any(load.shortfall == "timeout" for _, load in loading.loads)
        return LoadEnd(loading.transfer.request_id, max(0.0, ended - loading.began), first_bad, timed_out)

    def _save(self, transfer: Transfer) -> None:
        try:
            runs = [run for run in transfer.runs if run.group in self._pages and self._rank.saves]
            if runs and not self._may_copy(transfer, saving=True):
                self._report.dropped += [DroppedSave(transfer.request_id, run.group, run.start) for run in runs]
                return
            for run in runs:
                self._save_run(transfer, run)
        except Exception as error:
            self._store.counters.warn("dropped_saves.error", f"KV could not be copied out: {error!r}")

    def _save_run(self, transfer: Transfer, run: Run) -> None:
        chain, pages = transfer.chain, self._pages[run.group]
        part, kept = self._part(chain, run.group), len(run.block_ids) // (run.stop - run.start)
        most = self._store.run_blocks(chain.namespace, part)
        for start in range(run.start, run.stop, most):
            blocks = min(most, run.stop - start)
            buffer = self._store.reserve(chain.namespace, part, blocks)
            if buffer is None:
                self._report.dropped.append(DroppedSave(transfer.request_id, run.group, start))
                return
            ids = run.block_ids[(start - run.start) * kept :][: blocks * kept]
            ready = self._copier.save(pages, ids, buffer.array.reshape(-1, pages.block_bytes))
            self._store.submit_save(chain, part, start, buffer, ready)
