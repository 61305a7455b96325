"""The queue of uploads. It holds keys only: the bytes come from RAM or the local disk when their turn comes."""

import functools
import itertools
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from kvoffload.errors import DamageError
from kvoffload.format.buffers import Bytes
from kvoffload.keys import Chain
from kvoffload.threads import ThreadPool
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.ram.tier import RamTier
from kvoffload.tiers.records import dated
from kvoffload.tiers.shared import names
from kvoffload.tiers.shared.reading import REMEMBER_SECONDS
from kvoffload.tiers.shared.recent import Recent
from kvoffload.tiers.shared.storage import SharedError
from kvoffload.tiers.shared.writing import Writer
from kvoffload.units import MIB

UPLOADERS = 4
MAX_QUEUED_CELLS = 4096
MAX_QUEUED_BYTES = 64 * MIB  # of their prompts' hashes
LINGER_SECONDS = 1.0  # a cell that is not full waits this long for the next blocks, and goes as one object with them
_ATTEMPTS = 3
_BYTES_PER_HASH = 88  # as Python holds it
_MAX_PAUSE_SECONDS = 30.0

_Key = tuple[str, int, bytes]  # namespace, part, and the hash of a block


@dataclass
class _Prompt:
    """The hashes that all jobs of one prompt share. They grow as it does."""

    hashes: tuple[bytes, ...]
    queued_jobs: int = 0


@dataclass
class _Job:
    """Blocks [start, stop) of one cell."""

    labels: Chain  # which has no hashes
    prompt: _Prompt
    part: int
    start: int
    stop: int
    due_at: float
    offered_at: float
    failures: int = 0

    def key(self, position: int) -> _Key:
        return self.labels.namespace.id, self.part, self.prompt.hashes[position]

    @functools.cached_property
    def cell(self) -> _Key:
        return self.key(self.start - self.start % names.stride(self.labels.namespace.parts[self.part]))


class Uploads:
    def __init__(
        self, disk: DiskTier, ram: RamTier, writer: Writer, is_up: Callable[[], bool], may_write: Callable[[], bool]
    ) -> None:
        self._disk, self._writer, self._is_up, self._may_write = disk, writer, is_up, may_write
        self._ram = ram
        self._confirmed: Recent[bool] = Recent(65536, REMEMBER_SECONDS)  # cells, by their last block
        self._queued: dict[_Key, _Job] = {}  # likewise
        self._running: dict[_Key, _Job] = {}  # by their first block
        self._changed = threading.Condition()
        self._pool = ThreadPool("upload", UPLOADERS)
        self._workers = self._finished = self._queued_hashes = 0
        self._pause_seconds = self._paused_until = 0.0

    def offer(self, chain: Chain, part: int, start: int, stop: int) -> None:
        """Queue saved blocks for upload. Those before them go too if the tier lacks them, as after an expiry."""
        if not self._may_write():
            return
        spec, now = chain.namespace.parts[part], time.monotonic()
        labels = replace(chain, hashes=(), tokens=None)
        with self._changed:
            running = {job.key(job.stop - 1) for job in self._running.values()}

            def is_seen_to(end: int) -> bool:
                key = (chain.namespace.id, part, chain.hashes[end - 1])
                return key in self._queued or key in running or bool(self._confirmed.get(key))

            # If the first and the last cell before these were offered lately, so were all between.
            step = names.stride(spec)
            cell = start - start % step
            begin = start if spec.window else cell if cell and is_seen_to(step) and is_seen_to(cell) else 0
            begin, prompt = max(begin, cell) if self._is_full() else begin, self._prompt_of(chain, part, start, stop)
            for first, end in names.cells(spec, begin, stop):
                key = (chain.namespace.id, part, chain.hashes[end - 1])
                if end <= start and (self._is_full() or is_seen_to(end)):
                    continue
                is_full = end % names.stride(spec) == 0
                job = _Job(labels, prompt, part, first, end, now if is_full else now + LINGER_SECONDS, now)
                is_extension = first <= start < end and start % names.stride(spec) > 0
                for replaced in (key, job.key(start - 1)) if is_extension else (key,):
                    earlier = self._dequeue(replaced) if replaced in self._queued else job
                    job.start, job.offered_at = min(job.start, earlier.start), min(job.offered_at, earlier.offered_at)
                self._enqueue(job)
            self._changed.notify_all()

    def has_jobs_from(self, offered_by: float) -> bool:
        """Whether blocks that were offered by this time are still to be read for an upload that can go on."""
        with self._changed:
            jobs = itertools.chain(self._running.values(), self._queued.values())
            return self._is_up() and any(job.offered_at <= offered_by for job in jobs)

    def confirm(self, chain: Chain, part: int, stop: int) -> None:
        """The tier has the cell that ends here, so for a while no save that follows it needs to ask."""
        self._confirmed.put((chain.namespace.id, part, chain.hashes[stop - 1]), True)

    def resume(self) -> None:
        """Put another thread to work on what is queued. The process may have been at its limit of threads before."""
        with self._changed:
            if self._queued and self._workers < UPLOADERS:
                self._workers += self._pool.submit(self._work)

    def forget_confirmed(self) -> None:
        self._confirmed.clear()

    def flush(self, deadline: float | None, timeout: float) -> None:
        """Waits for what is queued, but not through an outage or a pause, nor when nothing ends for `timeout`."""
        with self._changed:
            for job in self._queued.values():
                job.due_at = 0.0
            self.resume()
            self._changed.notify_all()
            began, finished, give_up = time.monotonic(), -1, 0.0
            jobs = (self._running.values(), self._queued.values())
            while self._is_up() and any(job.offered_at <= began for job in itertools.chain(*jobs)):
                now = time.monotonic()
                if finished != self._finished:
                    finished, give_up = self._finished, min(now + timeout, deadline or math.inf)
                if now >= give_up or self._paused_until > min(give_up, now + 1):
                    return
                self._changed.wait(min(0.1, give_up - now))

    def close(self) -> None:
        """Stop uploading, and drop what is still queued."""
        with self._changed:
            self._disk.counters.add("dropped_uploads.closed", len(self._queued))
            self._queued.clear()
            self._queued_hashes = 0
            self._may_write = lambda: False
            self._changed.notify_all()
        self._pool.close()

    def _prompt_of(self, chain: Chain, part: int, start: int, stop: int) -> _Prompt:
        """Return the hashes of a queued job of the same prompt, since each of its saves may bring a copy of them."""
        hashes = chain.hashes
        for position in (stop - 1, max(0, start - 1)):
            if job := self._queued.get((chain.namespace.id, part, hashes[position])):
                prompt = job.prompt
                if prompt.hashes[stop - 1 : stop] == hashes[stop - 1 : stop]:
                    return prompt
                known = len(prompt.hashes)
                if known < stop and prompt.hashes[-1] == hashes[known - 1] and not self._is_full():
                    prompt.hashes, self._queued_hashes = hashes, self._queued_hashes + len(hashes) - known
                    return prompt
        return _Prompt(hashes)

    def _is_full(self) -> bool:
        return len(self._queued) >= MAX_QUEUED_CELLS or self._queued_hashes * _BYTES_PER_HASH >= MAX_QUEUED_BYTES

    def _enqueue(self, job: _Job) -> None:
        if self._is_full():
            self._disk.counters.warn("dropped_uploads.queue_full", "the shared tier does not keep up with the saves")
        elif self._queued.setdefault(job.key(job.stop - 1), job) is job:
            self._queued_hashes += 0 if job.prompt.queued_jobs else len(job.prompt.hashes)
            job.prompt.queued_jobs += 1
            self.resume()

    def _dequeue(self, key: _Key) -> _Job:
        job = self._queued.pop(key)
        job.prompt.queued_jobs -= 1
        self._queued_hashes -= 0 if job.prompt.queued_jobs else len(job.prompt.hashes)
        return job

    def _work(self) -> None:
        while job := self._take():
            failure = None
            try:
                self._upload(job)
            except SharedError as error:
                failure = error
            except Exception as error:
                self._disk.counters.warn("dropped_uploads.error", f"an upload failed: {error}")
            self._end(job, failure)

    def _take(self) -> _Job | None:
        """Two jobs of one cell take turns, so that the second finds what the first has sent."""
        with self._changed:
            while self._queued:
                now = time.monotonic()
                for key, job in self._queued.items() if self._is_up() and now >= self._paused_until else ():
                    if job.due_at <= now and job.cell not in self._running:
                        self._running[job.cell] = job
                        return self._dequeue(key)
                self._changed.wait(0.1)
            self._workers -= 1
            return None

    def _upload(self, job: _Job) -> None:
        chain = replace(job.labels, hashes=job.prompt.hashes)
        source = functools.partial(self._from_local, chain, job.part)
        if not self._may_write():
            self._disk.counters.add("dropped_uploads.mode")
        elif self._writer.write(chain, job.part, job.start, job.stop, source):
            self.confirm(chain, job.part, job.stop)
        else:
            self._disk.counters.add("dropped_uploads.evicted")

    def _end(self, job: _Job, failure: SharedError | None) -> None:
        with self._changed:
            del self._running[job.cell]
            now = time.monotonic()
            if failure is None:
                self._pause_seconds = 0.0
            elif now >= self._paused_until:
                self._pause_seconds = min(_MAX_PAUSE_SECONDS, 2 * self._pause_seconds or 0.25)
                self._paused_until = now + self._pause_seconds
            job.failures += bool(failure) and self._is_up()  # an outage is not the job's fault
            if failure and job.failures < _ATTEMPTS and self._may_write():
                self._disk.counters.warn("errors.upload", f"an upload failed, and will be tried again: {failure}")
                self._enqueue(job)
            else:
                self._finished += 1
                self._disk.counters.add("dropped_uploads.error", bool(failure))
            self._changed.notify_all()

    def _from_local(self, chain: Chain, part: int, start: int, stop: int) -> tuple[Chain, Bytes] | None:
        """Read blocks to upload: from RAM if it has them all or the disk has none, and otherwise from the disk."""
        self._ram.rules.watch.refresh()
        held = self._ram.find(chain, part, start, stop, unbroken=True)
        held = list(itertools.takewhile(lambda it: not it.pending and it.source.origin == held[0].source.origin, held))
        is_whole = held and held[-1].blocks.stop == stop
        if not is_whole and self._disk.settings.disk_size and (found := self._from_disk(chain, part, start, stop)):
            return found
        if not held:
            return None
        # A copy, so that a hung upload holds no staging.
        oldest = min((it.source for it in held), key=lambda source: source.computed_at)
        return dated(chain, oldest), np.concatenate([it.blocks.rows() for it in held])

    def _from_disk(self, chain: Chain, part: int, start: int, stop: int) -> tuple[Chain, Bytes] | None:
        """Neighbouring packs of one origin become one, which is as old as the oldest of them."""
        try:
            runs = self._disk.search(chain, lambda search: search.runs(part, start, stop))
            runs = list(itertools.takewhile(lambda run: run.entry.header.origin == runs[0].entry.header.origin, runs))
            arrays = []
            for run in runs:
                arrays.append(self._disk.read(run))
                if len(arrays[-1]) < run.stop - run.start:
                    break
        except (FileNotFoundError, DamageError):
            return None
        if not arrays or not len(arrays[0]):
            return None
        header = min((run.entry.header for run in runs), key=lambda header: header.computed_at)
        return dated(chain, header), arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
