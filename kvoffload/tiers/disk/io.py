"""Reads and writes of packs in the background, as many at once as the device and the cores can use."""

import array
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvoffload import native
from kvoffload.errors import DamageError
from kvoffload.format.header import PAGE_BYTES
from kvoffload.format.pack import Pack, build_pack, header_seeds, matching_checksums
from kvoffload.keys import Chain
from kvoffload.native.workers import Batch, Kind, Workers
from kvoffload.threads import usable_cores
from kvoffload.tiers.disk import locks
from kvoffload.tiers.disk.search import Run
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.transfer.host import ScatteredBlocks, aligned_bytes
from kvoffload.units import NS_PER_SECOND

_LEAST_DEPTH, _MOST_DEPTH = 4, 64
_MOST_PER_DEVICE, _UNKNOWN_DEVICE = 16, 8
_REQUESTS_PER_PACK = 16  # into which the block layer cuts a pack, roughly
_DEPTH_PER_CORE = 3  # each thread checksums what it has read


def io_depth(folder: Path, cores: int | None = None, devices: Path = Path("/sys/dev/block")) -> int:
    """How many packs to read at once: enough to fill the queue of every drive beneath the folder."""
    try:
        device = folder.stat().st_dev
        wanted = sum(_drive_depths(devices / f"{os.major(device)}:{os.minor(device)}"))
    except (OSError, ValueError):  # an overlay or a pool has no block device
        wanted = _UNKNOWN_DEVICE
    return max(_LEAST_DEPTH, min(wanted, _DEPTH_PER_CORE * (cores or usable_cores()), _MOST_DEPTH))


def _drive_depths(device: Path) -> Iterator[int]:
    device = device.resolve(strict=True)
    device = device.parent if (device / "partition").exists() else device
    if members := list((device / "slaves").glob("*")):  # of a RAID array or a logical volume
        for member in members:
            yield from _drive_depths(member)
    elif (requests := device / "queue/nr_requests").exists():
        yield max(1, min(_MOST_PER_DEVICE, int(requests.read_text()) // _REQUESTS_PER_PACK))
    else:  # NVMe with multipath hides its queues
        yield _MOST_PER_DEVICE if device.name.startswith("nvme") else _UNKNOWN_DEVICE


class _Task(NamedTuple):
    numbers: tuple[int, ...]
    memory: object

    def arguments(self) -> tuple[int, ...]:
        return self.numbers


class PackRead:
    """A run on its way into `blocks`. Unless direct I/O can fill those, it is read and verified beside them."""

    def __init__(self, disk: DiskTier, workers: Workers, run: Run, blocks: ScatteredBlocks) -> None:
        self.run, self._disk, self._blocks = run, disk, blocks
        header, (page, skipped, length), files = run.entry.header, run.file_range, disk.catalog.files
        first = blocks.pieces[0]
        is_aligned = not (skipped or length % PAGE_BYTES or first.address % PAGE_BYTES)
        self._is_in_place = len(blocks.pieces) == 1 and (is_aligned or not header.is_verbatim)
        if self._is_in_place:
            memory = first.rows(writable=True).reshape(-1)
        else:
            memory = aligned_bytes(run.page_bytes if header.is_verbatim else blocks.nbytes)
        skipped = skipped if header.is_verbatim else 0
        self._rows = memory[skipped : skipped + blocks.nbytes].reshape(len(blocks), header.block_bytes)
        self._checksums = None
        if header.is_verbatim and workers.is_native:
            address, seeds = memory.ctypes.data, header_seeds(header, *run.positions)
            self._checksums = native.Checksums(address + skipped, header.block_bytes, seeds)
            path = _c_string(files.path(header.id))
            read = (Kind.READ, path.buffer_info()[0], page, address, run.page_bytes, files.direct)
            self.batch = workers.start([_Task((*read, *self._checksums.arguments()), (path, memory, self._checksums))])
        else:
            self.batch = workers.call(lambda: len(disk.read(run, lambda size: memory[:size])))

    def valid_blocks(self) -> ScatteredBlocks | None:
        """The leading blocks that passed their checksums, once the batch has ended. Raises if the read failed."""
        outcome, run = self.batch.outcome(), self.run
        if isinstance(outcome.error, OSError) and outcome.error.errno in (errno.ELOOP, errno.ENXIO):
            raise DamageError("it is not a regular file")
        if outcome.error:
            raise outcome.error
        valid = outcome.result
        if self._checksums:
            self._disk.counters.add("bytes.read", outcome.result)
            self._disk.read_rate.add(outcome.result, outcome.began_ns / NS_PER_SECOND, outcome.ended_ns / NS_PER_SECOND)
            whole = max(0, outcome.result - run.file_range[1]) // self._blocks.block_bytes
            valid = min(whole, matching_checksums(run.entry.header, run.positions[0], self._checksums.found()))
        if not self._is_in_place:
            self._blocks.fill_from(self._rows[:valid])
        return self._blocks.between(run.start, run.start + valid) if valid else None


class PackWrite:
    """Blocks on their way into `incoming`. `rights` are the layout's `new_file_rights`."""

    def __init__(
        self,
        disk: DiskTier,
        workers: Workers,
        chain: Chain,
        part: int,
        scattered: ScatteredBlocks,
        rights: tuple[int, ...],
    ) -> None:
        blocks = scattered.joined()
        self._disk, self._files, rows = disk, disk.catalog.files, blocks.rows()
        self._descriptor: int | None = None
        compress, keep_tokens = disk.should_compress(rows, chain.namespace.parts[part].dtype), disk.settings.keep_tokens
        built: list[Pack] = []

        def build() -> Pack:
            built.append(
                build_pack(
                    chain, part, blocks.start, rows, compress=compress, keep_tokens=keep_tokens, keyring=disk.keyring
                )
            )
            return built[0]

        self._built = built
        self.batch: Batch
        if compress or disk.keyring or not workers.is_native:
            self.batch = workers.call(lambda: disk.catalog.files.write_aside(build()))
            return
        pack = build()
        path, head = _c_string(self._files.incoming_path(pack.header.id)), array.array("B", pack.head)
        write = (Kind.WRITE, path.buffer_info()[0], *head.buffer_info(), blocks.address, blocks.nbytes)
        self.batch = workers.start([_Task((*write, self._files.direct, *rights), (path, head, blocks))])

    def written(self) -> Pack:
        """The pack, once the batch has ended. Raises if the write failed."""
        outcome = self.batch.outcome()
        if outcome.error:
            raise outcome.error
        pack = self._built[0]
        if self._descriptor is None:
            self._descriptor = outcome.result
            locks.keep_from_children(outcome.result)
            if pack.header.codec == "raw":  # or the time would be mostly the codec's
                self._disk.write_rate.add(pack.size, outcome.began_ns / NS_PER_SECOND, outcome.ended_ns / NS_PER_SECOND)
        return pack

    def close(self, *, is_published: bool) -> None:
        if not self.batch.outcome().error:
            pack = self.written()
            assert self._descriptor is not None
            self._files.close_aside(pack.header.id, self._descriptor, is_published=is_published)


def _c_string(path: Path) -> "array.array[int]":
    return array.array("B", os.fsencode(path) + b"\0")
