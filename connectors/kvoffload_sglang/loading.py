"""A rank's loads, from the pages that SGLang sets aside until nothing writes to them."""

from concurrent.futures import Future
from typing import Any

from kvoffload.client.engine import WorkerStore
from kvoffload.connector.choosing import load_budget, note_late_load
from kvoffload.connector.cost_model import Budget, CostModel, LoadPlan
from kvoffload.connector.loading import GroupLoads, LoadResult
from kvoffload.connector.request import Phase
from kvoffload.connector.stats import StatsTap
from kvoffload.connector.time_saved import TimeSavedMeter
from kvoffload.service.loads import LoadRange
from kvoffload_sglang.attempt import Attempt
from kvoffload_sglang.pools import PageIds, Pools


class _Job(Future[bool]):
    """The future that SGLang waits on for a load. It frees the pages then, so `cancel` only hastens the end."""

    def __init__(self, attempt: Attempt, way: LoadPlan, budget: Budget | None, ids: PageIds, loads: GroupLoads) -> None:
        super().__init__()
        assert attempt.hit
        self.attempt, self.hit, self.loads = attempt, attempt.hit, loads
        self.way, self.budget = way, budget
        self.ids: PageIds | None = ids  # until its loads have started
        self.is_wanted = True

    def cancel(self) -> bool:
        self.is_wanted = False
        self.loads.abort()
        if self.attempt.phase is Phase.LOADING:  # the request may now run, since the pages will never be its own
            self.attempt.move_to(Phase.NO_LOAD)
        return False


class Loading:
    def __init__(
        self,
        store: WorkerStore,
        pools: Pools,
        parts: list[int],
        model: CostModel,
        tap: StatsTap,
        worth: TimeSavedMeter | None,
    ) -> None:
        """`parts` has one for each KV group. Only the first rank has a `worth`, and counts a hit."""
        self._store, self._pools, self._parts = store, pools, parts
        self._model, self._tap, self._worth = model, tap, worth
        self._jobs: list[_Job] = []

    def start(self, attempt: Attempt, slack: float, transfers: list[Any]) -> Future[bool]:
        """Start loading the attempt's blocks up to its `stop` into the pages of `transfers`."""
        assert attempt.hit
        attempt.move_to(Phase.LOADING)
        way, budget = attempt.hit.way(self._store, attempt.stop), None
        if self._store.settings.load != "always":
            budget = load_budget(
                self._model, attempt.hit, way, slack, self._store.rank_ram_size(attempt.hit.chain.namespace), attempt
            )
        indices = {transfer.name: transfer.device_indices for transfer in transfers}
        ids = PageIds([(group, indices[group.name]) for group in self._pools.groups])
        self._jobs.append(job := _Job(attempt, way, budget, ids, GroupLoads(self._store, budget)))
        self._model.begin_job(attempt, way.nbytes)
        self._start_loads(job)
        return job

    def poll(self) -> None:
        for job in list(self._jobs):
            self._start_loads(job)
            if job.ids is None and (result := job.loads.poll()):
                self._end(job, result)

    def cancel_all(self) -> None:
        """Fail every load, and wait for the copies that are under way."""
        jobs, self._jobs = self._jobs, []
        for job in jobs:
            job.cancel()
            self._start_loads(job)
            job.loads.cancel()
            self._model.end_job(job.attempt)
            job.set_result(False)

    def _start_loads(self, job: _Job) -> None:
        if (ids := job.ids) is None or (job.is_wanted and not ids.is_ready()):
            return
        attempt, job.ids = job.attempt, None
        chain = job.hit.chain.head(attempt.stop)
        for index, (group, part) in enumerate(zip(self._pools.groups, self._parts, strict=True)):
            try:
                if job.is_wanted:
                    pages = ids[index]
                    first_page = attempt.stop * group.kept - len(pages)  # which may lie within a block
                    start = first_page // group.kept
                    counts = self._worth and index == 0 and not attempt.is_warmup
                    request = LoadRange(chain, part, start, attempt.stop, attempt.stop - job.hit.local if counts else 0)
                    with self._pools.after_steps():
                        sink = self._pools.copier.sink(group.pages, pages, first_page)
                    job.loads.add(request, self._store.start_load(request, sink))
            except Exception as error:
                job.cancel()
                self._store.counters.warn("errors.load", f"a load could not start: {error!r}")

    def _end(self, job: _Job, result: LoadResult) -> None:
        attempt = job.attempt
        self._jobs.remove(job)
        attempt.is_hit = job.is_wanted and result.first_bad is None
        job.set_result(attempt.is_hit)
        self._model.end_job(attempt)
        if not job.is_wanted:
            return
        attempt.end_load(result)
        if result.first_bad is None:
            attempt.saved_to = max(attempt.saved_to, attempt.stop)
        elif result.late_at is None:
            attempt.saved_to, attempt.on_node = min(attempt.saved_to, result.first_bad), 0
        note_late_load(self._model, job.way, job.budget, result)
        if self._worth:
            self._tap.observe("load", result.seconds)
            stop = job.way.stop if attempt.is_hit else attempt.start
            self._worth.note_load(attempt, job.way, attempt.start, stop, result.seconds)
