"""Reads and writes of packs in the background, as many at once as the device and the cores can use."""

import array
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvoffload import native
from kvoffload.errors import DamageError
from kvoffload.format.pack import Pack, build_pack, header_seeds, matching_checksums
from kvoffload.keys import Chain
from kvoffload.native.workers import Batch, Kind, Workers
from kvoffload.threads import usable_cores
from kvoffload.tiers.disk import locks
from kvoffload.tiers.disk.search import Run
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.ram.arena import Extent
from kvoffload.transfer.host import HostBlocks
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


def staging_bytes(run: Run) -> int:
    """The memory that `PackRead` needs."""
    header = run.entry.header
    return run.page_bytes if header.is_verbatim else (run.stop - run.start) * header.block_bytes


class PackRead:
    """A run on its way into staging, where it is verified."""

    def __init__(self, disk: DiskTier, workers: Workers, run: Run, memory: Extent) -> None:
        self.run, self._disk = run, disk
        header, (page, skipped, _), files = run.entry.header, run.file_range, disk.catalog.files
        address = memory.address + (skipped if header.is_verbatim else 0)
        self._blocks = HostBlocks(run.start, run.stop, header.block_bytes, address, memory)
        self._checksums = None
        if header.is_verbatim and workers.is_native:
            self._checksums = native.Checksums(address, header.block_bytes, header_seeds(header, *run.positions))
            path = _c_string(files.path(header.id))
            read = (Kind.READ, path.buffer_info()[0], page, memory.address, run.page_bytes, files.direct)
            self.batch = workers.start([_Task((*read, *self._checksums.arguments()), (path, memory, self._checksums))])
        else:
            self.batch = workers.call(lambda: len(disk.read(run, memory.array)))

    def valid_blocks(self) -> HostBlocks:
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
        return self._blocks.between(run.start, run.start + valid)


class PackWrite:
    """Blocks on their way into `incoming`. `rights` are the layout's `new_file_rights`."""

    def __init__(
        self, disk: DiskTier, workers: Workers, chain: Chain, part: int, blocks: HostBlocks, rights: tuple[int, ...]
    ) -> None:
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
