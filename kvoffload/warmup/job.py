"""Has an engine compute tasks, a few at a time, and sees each into the store."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable

from kvoffload.errors import InputError
from kvoffload.threads import ThreadPool
from kvoffload.warmup.clock import Clock
from kvoffload.warmup.engines import Engine, EngineError, Keying
from kvoffload.warmup.prompt import Problem
from kvoffload.warmup.report import Planned, WarmupProgress
from kvoffload.warmup.stored import Hashes, Stored, split_hashes
from kvoffload.warmup.tasks import Seen, Task

LANDING_SECONDS = (10.0, 20.0)  # for each try, how long no block may arrive

_RAM_TRIES = 3
_MAX_RECHECKED_BLOCKS = 2**21


class Job:
    def __init__(
        self,
        engine: Engine,
        stored: Stored | None,
        report: WarmupProgress,
        clock: Clock,
        *,
        concurrency: int,
        pin: bool,
    ) -> None:
        self._engine, self._stored, self._report, self._clock = engine, stored, report, clock
        self._concurrency, self._pins = concurrency, pin
        self._seen = Seen()
        self._under_way: list[Task] = []
        self._changed = threading.Condition()
        self._fatal: BaseException | None = None
        self._landed: list[tuple[str, str, str, bytes]] = []  # where, outcome, namespace, hashes
        self._landed_blocks = 0

    def run(self, tasks: Iterable[Task]) -> None:
        with contextlib.closing(ThreadPool("warm", self._concurrency)) as pool:
            for task in tasks:
                known = self._wait_for_turn(task)
                if task.hashes is not None and task.keying and not task.hashes:
                    self._report.skip("too_short")
                elif task.hashes and known == len(task.hashes):
                    self._guarded(task, functools.partial(self._count, task, task.hashes, known, task.tokens or 0))
                elif self._report.summary.dry_run:
                    self._plan(task, known)
                else:
                    with self._changed:
                        self._under_way.append(task)
                    pool.submit(functools.partial(self._work, task, known))
                # Before the next task is made, since that is when a time budget is checked.
                self._wait_until(lambda: len(self._under_way) < self._concurrency)
            self._wait_until(lambda: not self._under_way)
        self._check_nothing_was_evicted()

    def _wait_for_turn(self, task: Task) -> int:
        """Returns how many of its blocks are there, once no request under way is computing the next of them."""
        hashes = task.hashes or (task.likely if self._report.summary.dry_run else ())
        while True:
            with self._changed:
                others = list(self._under_way)
            known = self._seen.leading(hashes)
            if task.keying and _only_engine_knows(task.keying) and not self._report.summary.dry_run:
                known = 0  # only the engine can tell
            elif self._stored and task.keying:
                stored = self._stored.blocks(task.keying.namespace, hashes)
                known = max(known, stored) if self._report.summary.dry_run else stored
            wanted = hashes[known : known + 1]
            ahead = next((it for it in others if wanted and (it.hashes or ())[known : known + 1] == wanted), None)
            if ahead is None:
                return known
            self._wait_until(functools.partial(self._has_ended, ahead))

    def _has_ended(self, task: Task) -> bool:
        return all(other is not task for other in self._under_way)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            while self._fatal is None and not condition():
                self._changed.wait(self._clock.left(0.1))
        if self._fatal is not None:
            raise self._fatal

    def _plan(self, task: Task, known: int) -> None:
        tokens, new_tokens, size = task.tokens or 0, task.tokens or 0, 0
        if keying := task.keying:
            blocks = (tokens // keying.block_tokens if task.hashes is None else len(task.hashes)) - known
            new_tokens, size = blocks * keying.block_tokens, blocks * keying.block_bytes
            self._report.add(cached_tokens=known * keying.block_tokens)
        self._seen.add(task.hashes or task.likely)
        self._report.add(warmed=1, tokens=tokens, bytes=size)
        self._report.tell(Planned(task.request.where, task.requests, tokens, new_tokens, size))

    def _work(self, task: Task, known: int) -> None:
        try:
            self._guarded(task, functools.partial(self._warm, task, known))
        except Exception as error:
            self._fatal = self._fatal or error
        with self._changed:
            self._under_way = [other for other in self._under_way if other is not task]
            self._changed.notify_all()

    def _guarded(self, task: Task, step: Callable[[], None]) -> None:
        try:
            step()
        except InputError as error:
            self._report.fail(Problem(task.request.where, str(error)))

    def _warm(self, task: Task, known: int) -> None:
        if task.keying and _only_engine_knows(task.keying):
            self._warm_by_receipts(task, task.keying)
            return
        if self._stored is None:
            computed = self._engine.compute(task.request)
            self._seen.add(task.hashes or ())
            size = max(0, len(task.hashes or ()) - known) * (task.keying.block_bytes if task.keying else 0)
            self._report.add(warmed=1, tokens=computed.tokens, cached_tokens=computed.cached_tokens, bytes=size)
            return
        began = time.time_ns()
        # The engine drops a save rather than wait for a busy disk, and makes it again when it is asked again.
        for timeout in LANDING_SECONDS:
            computed = self._engine.compute(task.request)
            if task.keying is None or computed.hashes is None:
                raise InputError("the engine does not cache it, and its log says why")
            namespace, hashes = task.keying.namespace, _wanted(task, task.keying, computed.hashes, computed.tokens)
            if not hashes:
                self._report.skip("too_short")
                return
            if hashes != task.hashes:
                known = self._stored.blocks(namespace, hashes, written_before=began)
            if (landed := self._stored.wait_for(namespace, hashes, timeout, self._clock)) == len(hashes):
                self._count(task, hashes, known, computed.tokens)
                return
        if self._stored.namespace(namespace) is None:
            raise EngineError(f"the engine saves nothing to {self._stored.path}: is that its store, and is there room?")
        raise InputError(
            f"only {landed} of its {len(hashes)} blocks reached the store: see dropped saves in `kvoffload stats`"
        )

    def _warm_by_receipts(self, task: Task, keying: Keying) -> None:
        """Warm a task and ask again to confirm it, since a reply leaves before its last blocks are in RAM."""
        known = None
        for _ in range(_RAM_TRIES):
            if (computed := self._engine.compute(task.request)).hashes is None:
                raise InputError("the engine does not cache it, and its log says why")
            if not (hashes := _wanted(task, keying, computed.hashes, computed.tokens)):
                self._report.skip("too_short")
                return
            # A lookup leaves out a block that ends with the prompt.
            loadable = min(len(hashes), (computed.tokens - 1) // keying.block_tokens)
            is_held = computed.in_ram >= len(hashes) or (keying.has_disk and computed.stored >= max(1, loadable))
            if known is None:
                known = len(hashes) if is_held and computed.stored >= loadable else min(len(hashes), computed.stored)
            stored = self._stored if keying.has_disk else None
            if stored and stored.wait_for(keying.namespace, hashes, LANDING_SECONDS[0], self._clock) < len(hashes):
                continue
            if is_held:
                self._count(task, hashes, known, computed.tokens)
                return
        if keying.has_disk:
            raise InputError(f"not all of its {len(hashes)} blocks reached every host: see `kvoffload stats` on each")
        raise InputError(f"only {computed.in_ram} of its {len(hashes)} blocks stay in RAM: raise ram_size")

    def _count(self, task: Task, hashes: Hashes, known: int, tokens: int) -> None:
        outcome, keying = "cached" if known == len(hashes) else "warmed", task.keying
        if self._stored and keying and not self._report.summary.dry_run:
            if self._pins:
                self._stored.pin(keying.namespace, hashes, task.request.where)
                self._report.add(pinned=1)
            elif self._landed_blocks < _MAX_RECHECKED_BLOCKS:
                self._landed_blocks += len(hashes) + 8
                self._landed.append((task.request.where, outcome, keying.namespace, b"".join(hashes)))
        if keying:
            self._report.add(
                cached_tokens=known * keying.block_tokens, bytes=(len(hashes) - known) * keying.block_bytes
            )
        self._report.add(tokens=tokens, **{outcome: 1})

    def _check_nothing_was_evicted(self) -> None:
        for where, outcome, namespace, joined in self._landed:
            self._clock.left(0)
            hashes = split_hashes(joined)
            if self._stored and self._stored.blocks(namespace, hashes) < len(hashes):
                self._report.add(**{outcome: -1})
                self._report.fail(Problem(where, "it was evicted before the job ended: raise disk_size, or warm less"))


def _only_engine_knows(keying: Keying) -> bool:
    """Whether a store's index does not show what the engine holds."""
    return keying.spans_hosts or not keying.has_disk


def _wanted(task: Task, keying: Keying, hashes: Hashes, sent_tokens: int) -> Hashes:
    """Return those of the engine's block hashes that the task is about."""
    if len(hashes) < max(0, sent_tokens - keying.lookahead) // keying.block_tokens:
        raise InputError(f"the engine caches only its first {len(hashes)} blocks, and its log says why")
    if task.hashes is None and task.tokens is not None:
        return hashes[: task.tokens // keying.block_tokens]
    return hashes
