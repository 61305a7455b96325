"""`Store`, as programs use it."""

from __future__ import annotations

import atexit
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from types import TracebackType
from typing import Any

from kvoffload.client.arguments import check_callable, checked_part, checked_range, checked_timeout, is_integer
from kvoffload.client.arrays import Blocks
from kvoffload.errors import InputError, StoreError
from kvoffload.format.comparison import Finding
from kvoffload.format.header import MAX_BLOCK_BYTES, PAGE_BYTES, longest_pack
from kvoffload.keys import Chain, Namespace
from kvoffload.service.audits import Computed
from kvoffload.service.core import Core, open_core
from kvoffload.service.fetch import Fetch, Prefetch
from kvoffload.service.loads import LoadRange
from kvoffload.service.save_buffer import Buffer
from kvoffload.service.saves import STALL_SECONDS, SaveRange, blocks_per_save
from kvoffload.settings import Settings
from kvoffload.threads import forks
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.load_handle import Load, Sink
from kvoffload.tiers.ram.arena import Pool
from kvoffload.transfer.host import Target
from kvoffload.units import format_size


class Store:
    """A RAM tier, a disk tier and perhaps a shared one. Any number of threads and processes may use one folder.

    `save`, `flush`, `lookup` and `load` wait. The calls from `probe` on are for engines and never do. Bad arguments
    raise `InputError`; a broken, full or slow tier raises nothing, and costs a miss and a counted reason.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, **settings: object) -> None:
        core = open_core(settings if path is None else {**settings, "store": path})
        self._runtime_here: Core | None = core
        self._path, self._counters = core.settings.store, core.counters
        core.ram.warn_if_too_small(PAGE_BYTES)
        atexit.register(self.close)

    @property
    def path(self) -> Path | None:
        """The store's folder. Only a store with `disk_size=0` can be without one."""
        return self._path

    @property
    def settings(self) -> Settings:
        """Return the settings in force. Changes to the store's `kvoffload.toml` arrive within a second or two."""
        return self._runtime.settings

    @property
    def mode(self) -> str:
        return self.settings.mode

    @property
    def counters(self) -> Counters:
        """This process's counts."""
        return self._counters if self._runtime_here is None else self._runtime.counters

    def save(self, chain: Chain, blocks: Any, *, part: int = 0, start: int = 0) -> None:
        """Queues the chain's blocks from `start` on. It waits for room, and `blocks` is reusable on return."""
        spec = checked_range(chain, part, start)
        source = Blocks("blocks", blocks, spec, start, len(chain))
        if spec.block_bytes > MAX_BLOCK_BYTES:
            raise InputError(f"a block of {format_size(spec.block_bytes)} is over the limit of 1 GiB")
        if spec.block_bytes + 2 * PAGE_BYTES > self._runtime.ram.arena.size:
            raise InputError(f"a block of {format_size(spec.block_bytes)} does not fit staging_size")
        if self.mode != "on":
            self._runtime.saves.drops.add("mode")
            return
        wanted = SaveRange(chain, part, start, len(chain), self.run_blocks(chain.namespace, part))
        self._runtime.saves.save(wanted, source.copy_out)

    def flush(self, timeout: float | None = None) -> bool:
        """Waits until queued saves are written and indexed: other processes see them, and they survive kill -9.

        Returns False if one was dropped since the last flush, or on giving up: after `timeout` seconds, or by default
        when nothing has finished for 30. It waits for uploads too while the shared tier answers, but returns True
        whether or not they succeed. With no disk, it waits until the saves are in RAM.
        """
        return self._runtime.flush(None if timeout is None else checked_timeout(timeout))

    def lookup(self, chain: Chain, *, local: bool = False) -> int:
        """The number of leading blocks present in all parts; with `local`, on this node. It does not count as use."""
        checked_range(chain)
        return self._runtime.lookup(chain, local=local)

    def load(self, chain: Chain, out: Any, *, part: int = 0, start: int = 0) -> int:
        """Fills `out` with the chain's blocks from `start` on. Returns how many were loaded and verified in a row."""
        spec = checked_range(chain, part, start)
        target = Blocks("out", out, spec, start, len(chain), writable=True)
        stop = len(chain) if len(chain.namespace.parts) == 1 else max(start, self.lookup(chain))
        load = self.submit_load(chain, part, start, stop, target)
        try:
            return load.wait() or 0
        finally:
            load.cancel()  # after an interrupt, nothing may go on writing to `out`

    def probe(self, chain: Chain, *, local: bool = False) -> int | None:
        """As `lookup`, or None while the disk or the shared tier has not answered: ask again. It gives up by itself."""
        checked_range(chain)
        return self._runtime.probe(chain, local=local)

    def touch(self, chain: Chain) -> None:
        """Counts as a use of the chain's blocks, as when the engine's own cache served them."""
        checked_range(chain)
        if chain.hashes:
            self._runtime.use(chain, len(chain), hits=1)

    def prefetch(self, chain: Chain) -> Prefetch:
        """Starts to bring the chain's hit from the disk or the shared tier into RAM. It counts as no hit and no use.

        Prefetched blocks that no load has used take at most half of `ram_size`, and the oldest give way.
        """
        checked_range(chain)
        runtime = self._runtime
        # What is downloaded is kept only by a store that may save.
        find = functools.partial(runtime.lookup, local=self.mode != "on")
        return runtime.fetcher.start(Fetch(chain, range(len(chain.namespace.parts)), find=find))

    def preload(self, namespace: Namespace, parts: Iterable[int] | None = None) -> None:
        """Starts to fill spare RAM with the namespace's pinned and hottest blocks. It counts as no hit and no use."""
        checked_part(namespace, 0)
        if not isinstance(parts, Iterable | None):
            raise InputError(f"parts must list the numbers of parts, not be {parts!r}")
        wanted = list(range(len(namespace.parts)) if parts is None else parts)
        for part in wanted:
            checked_part(namespace, part)
        if preload := self._runtime.preload:
            preload.start(namespace, set(wanted))

    def supersede(self, namespace_id: str) -> None:
        """Makes a namespace's blocks the first to leave RAM, as when a model's weights have moved on."""
        self._runtime.ram.demote(namespace_id)

    def run_blocks(self, namespace: Namespace, part: int) -> int:
        """The most blocks that one buffer takes."""
        settings = self.settings
        return blocks_per_save(
            checked_part(namespace, part), settings.disk_size or settings.ram_size, settings.staging_size
        )

    def reserve(self, namespace: Namespace, part: int, blocks: int) -> Buffer | None:
        """Staging for `submit_save`, or None when the save is dropped and counted."""
        spec, saves = checked_part(namespace, part), self._runtime.saves
        if not is_integer(blocks) or not 0 < blocks <= longest_pack(spec):
            raise InputError(f"a buffer takes from 1 to {self.run_blocks(namespace, part)} blocks, not {blocks}")
        if self.mode == "on" and (memory := saves.allocate(Pool.of(namespace, part), 0, blocks)):
            return Buffer(memory)
        saves.drops.add("queue_full" if self.mode == "on" else "mode")
        return None

    def submit_save(
        self, chain: Chain, part: int, start: int, buffer: Buffer, ready: Callable[[], object] | None = None
    ) -> None:
        """Queues the buffer as the chain's blocks from `start` on, and takes it over.

        `ready` is called on another thread before the bytes are read; if it raises, the save is dropped. Saves are
        committed in order, blocks already stored are skipped, and full-attention blocks need their parent stored.
        If the caller still has a view of the buffer by then, the bytes are copied once more, out of its reach.
        """
        if not isinstance(buffer, Buffer):
            raise InputError(f"buffer must come from reserve(), not be a {type(buffer).__name__}")
        if ready is not None:
            check_callable("ready", ready)
        checked_range(chain, part, start)
        count, block_bytes = buffer.array.shape
        if checked_range(chain, part, start, start + count).block_bytes != block_bytes:
            raise InputError("the buffer was reserved for blocks of another size")
        self._runtime.saves.submit(chain, part, start, buffer, ready)

    def submit_load(
        self, chain: Chain, part: int, start: int, stop: int, sink: Sink | Target, *, hit_blocks: int | None = None
    ) -> Load:
        """Starts to load blocks [start, stop). `sink` gets them on several threads at once, in any order.

        A hit loads every part and should count once: this load counts as `hit_blocks`, by default as its own length
        for part 0 and as nothing for the others.
        """
        checked_range(chain, part, start, stop)
        if not hasattr(sink, "start_copy"):
            check_callable("sink", sink)
        if hit_blocks is None:
            hit_blocks = 0 if part else stop - start
        return self._runtime.loads.submit(
            LoadRange(chain, part, start, stop, hit_blocks), sink, self._runtime.refusal(chain)
        )

    def close(self, timeout: float | None = STALL_SECONDS) -> None:
        """Finishes queued saves within `timeout` seconds. It also runs at exit."""
        timeout = checked_timeout(timeout)
        runtime, self._runtime_here = self._runtime_here, None
        atexit.unregister(self.close)
        if runtime is not None and runtime.forks == forks():
            self._counters = runtime.counters
            runtime.close(timeout)

    def __enter__(self) -> Store:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r})" if self.path else "Store(disk_size=0)"

    @property
    def _runtime(self) -> Core:
        if (runtime := self._runtime_here) is None:
            raise StoreError("the store is closed")
        if runtime.forks != forks():
            runtime = self._runtime_here = runtime.after_fork()
        return runtime


def start_audit(store: Store, chain: Chain, parts: Sequence[Computed]) -> Future[Finding]:
    """Compare the chain's last block, as a model has just computed it, with the stored one. It does not wait."""
    return store._runtime.audits.start(chain, parts)
