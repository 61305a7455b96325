"""Reads and writes of packs in the background, each in the queue of its drive."""

import array
import errno
import os
from collections.abc import Callable
from typing import NamedTuple

from kvoffload import native
from kvoffload.errors import DamageError
from kvoffload.format.header import PAGE_BYTES
from kvoffload.format.pack import Pack, header_seeds, matching_checksums
from kvoffload.keys import Chain
from kvoffload.native.workers import Batch, Kind, TaskResult
from kvoffload.tiers.disk import locks
from kvoffload.tiers.disk.drive import Drive
from kvoffload.tiers.disk.queues import DriveQueues
from kvoffload.tiers.disk.search import Run
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.transfer.host import ScatteredBlocks, aligned_bytes
from kvoffload.units import NS_PER_SECOND


class _Task(NamedTuple):
    numbers: tuple[int, ...]
    memory: object

    def arguments(self) -> tuple[int, ...]:
        return self.numbers


class PackRead:
    """A run on its way into `blocks`. Unless direct I/O can fill those, it is read and verified beside them."""

    def __init__(self, disk: DiskTier, queues: DriveQueues, run: Run, blocks: ScatteredBlocks) -> None:
        self.run, self._disk, self._blocks = run, disk, blocks
        header, (page, skipped, length), files = run.entry.header, run.file_range, disk.catalog.files
        self._drive, first = files.drives.of(header.id), blocks.pieces[0]
        queue = queues.of(self._drive)
        is_aligned = not (skipped or length % PAGE_BYTES or first.address % PAGE_BYTES)
        self._is_in_place = len(blocks.pieces) == 1 and (is_aligned or not header.is_verbatim)
        if self._is_in_place:
            memory = first.rows(writable=True).reshape(-1)
        else:
            memory = aligned_bytes(run.page_bytes if header.is_verbatim else blocks.nbytes)
        skipped = skipped if header.is_verbatim else 0
        self._rows = memory[skipped : skipped + blocks.nbytes].reshape(len(blocks), header.block_bytes)
        self._checksums = None
        if header.is_verbatim and queue.workers.is_native:
            address, seeds = memory.ctypes.data, header_seeds(header, *run.positions)
            self._checksums = native.Checksums(address + skipped, header.block_bytes, seeds)
            path = _c_string(files.name(header.id))
            read = (Kind.READ, path.buffer_info()[0], page, address, run.page_bytes, files.direct)
            task = _Task((*read, *self._checksums.arguments()), (path, memory, self._checksums))
            self.batch = queue.start(task, blocks.nbytes)
        else:
            self.batch = queue.call(lambda: len(disk.read(run, lambda size: memory[:size])), blocks.nbytes)

    def valid_blocks(self) -> ScatteredBlocks | None:
        """The leading blocks that passed their checksums, once the batch has ended. Raises if the read failed."""
        outcome, run = self.batch.outcome(), self.run
        if isinstance(outcome.error, OSError) and outcome.error.errno in (errno.ELOOP, errno.ENXIO):
            raise DamageError("it is not a regular file")
        if outcome.error:
            raise self._drive.blame(outcome.error)
        valid = outcome.result
        if self._checksums:
            self._disk.note_read(run.entry.header.id, outcome.result, *_seconds(outcome))
            whole = max(0, outcome.result - run.file_range[1]) // self._blocks.block_bytes
            valid = min(whole, matching_checksums(run.entry.header, run.positions[0], self._checksums.found()))
        if not self._is_in_place:
            self._blocks.fill_from(self._rows[:valid])
        return self._blocks.between(run.start, run.start + valid) if valid else None


class PackWrite:
    """Blocks on their way into a drive's `incoming`, from `start` on. `rights` are the layout's `new_file_rights`."""

    def __init__(
        self,
        disk: DiskTier,
        queues: DriveQueues,
        chain: Chain,
        part: int,
        scattered: ScatteredBlocks,
        rights: tuple[int, ...],
        drive: Drive,
    ) -> None:
        blocks, queue = scattered.joined(), queues.of(drive)
        self._disk, self._drive, files, rows = disk, drive, disk.catalog.files, blocks.rows()
        self._descriptor: int | None = None
        compress = disk.should_compress(rows, chain.namespace.parts[part].dtype)
        built: list[Pack] = []

        def build() -> Pack:
            built.append(disk.build(chain, part, blocks.start, rows, drive, compress))
            return built[0]

        def discard(late: TaskResult) -> None:
            if not late.error:
                locks.keep_from_children(late.result)
                files.close_aside(built[0].header.id, late.result, is_published=False)

        self._built = built
        self._start: Callable[[], Batch]
        if compress or disk.keyring or not queue.workers.is_native:
            self._start = lambda: queue.call(lambda: files.write_aside(build()), blocks.nbytes, discard)
            return
        pack = build()
        path, head = _c_string(files.incoming_name(pack.header.id)), array.array("B", pack.head)
        write = (Kind.WRITE, path.buffer_info()[0], *head.buffer_info(), blocks.address, blocks.nbytes)
        task = _Task((*write, files.direct, *rights), (path, head, blocks))
        self._start = lambda: queue.start(task, blocks.nbytes, discard)

    def start(self) -> None:
        self.batch = self._start()

    def written(self) -> Pack:
        """The pack, once the batch has ended. Raises if the write failed: `DriveAwayError` to have it made again."""
        outcome = self.batch.outcome()
        if outcome.error:
            raise self._drive.refusal(outcome.error) if isinstance(outcome.error, OSError) else outcome.error
        pack = self._built[0]
        if self._descriptor is None:
            self._descriptor = outcome.result
            locks.keep_from_children(outcome.result)
            if pack.header.codec == "raw":  # or the time would be mostly the codec's
                self._disk.note_write(self._drive, pack.size, *_seconds(outcome))
        return pack

    def close(self, *, is_published: bool) -> None:
        if not self.batch.outcome().error:
            pack = self.written()
            assert self._descriptor is not None
            self._disk.catalog.files.close_aside(pack.header.id, self._descriptor, is_published=is_published)


def _seconds(outcome: TaskResult) -> tuple[float, float]:
    return outcome.began_ns / NS_PER_SECOND, outcome.ended_ns / NS_PER_SECOND


def _c_string(name: str) -> "array.array[int]":
    return array.array("B", os.fsencode(name) + b"\0")
