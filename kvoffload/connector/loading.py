"""The loads of one request on one rank, one for each KV group. They end as one."""

import time
from typing import NamedTuple

from kvoffload.client.engine import WorkerStore
from kvoffload.connector.cost_model import Budget
from kvoffload.service.loads import LoadRange
from kvoffload.tiers.load_handle import Load
from kvoffload.tiers.rates import Sample
from kvoffload.transfer.copier import Copier


class LoadResult(NamedTuple):
    seconds: float
    first_bad: int | None  # the block at which it failed
    timed_out: bool
    late_at: float | None  # its progress, if it was given up as slower than computing


def take_samples(store: WorkerStore, copier: Copier) -> list[Sample]:
    """Return the tiers' new measurements. On a GPU, RAM's are the device's, which leave out the step in flight."""
    samples, timed = store.take_samples(), copier.take_samples()
    if timed is None:
        return samples
    return [it for it in samples if it.tier != "ram"] + [Sample("ram", *it) for it in timed]


class GroupLoads:
    def __init__(self, store: WorkerStore, budget: Budget | None) -> None:
        self._store, self._budget = store, budget
        self._loads: list[tuple[LoadRange, Load]] = []
        self._started_at = 0.0
        self._late_at: float | None = None

    def add(self, request: LoadRange, load: Load) -> None:
        self._started_at = self._started_at or time.monotonic()
        self._loads.append((request, load))

    def abort(self) -> None:
        for _, load in self._loads:
            load.abort()

    def cancel(self) -> None:
        """End the loads, and wait for the copies that are under way."""
        for _, load in self._loads:
            load.cancel()

    def poll(self) -> LoadResult | None:
        """Return the result once no load writes to the engine's blocks. Abort them when their budget is spent."""
        self._store.receive()
        if self._late_at is None and None in [load.poll() for _, load in self._loads]:
            self._give_up_if_late()
        if None in (delivered := [load.poll() for _, load in self._loads]):
            return None
        reached = [(it.start + (count or 0), it.stop) for (it, _), count in zip(self._loads, delivered, strict=True)]
        return LoadResult(
            max((load.seconds for _, load in self._loads), default=0.0),
            min((block for block, stop in reached if block < stop), default=None),
            any(load.shortfall == "timeout" for _, load in self._loads),
            self._late_at,
        )

    def _give_up_if_late(self) -> None:
        if not self._budget:
            return
        done = whole = 0
        for request, load in self._loads:
            size = request.chain.namespace.parts[request.part].block_bytes
            done, whole = done + size * self._store.progress(load), whole + size * (request.stop - request.start)
        if done < whole and self._budget.is_spent(time.monotonic() - self._started_at, done / whole):
            self._late_at = done / whole
            self.abort()
