"""Takes landed blocks to the disk. One thread starts their writes, and commits whatever is written as a group."""

import contextlib
import time
from collections.abc import Callable, Collection, Sequence

from kvoffload.errors import KVOffloadError
from kvoffload.format.header import PACK_BYTES, PAGE_BYTES
from kvoffload.keys import Chain
from kvoffload.policy.budget import Wear
from kvoffload.policy.policy import Policy
from kvoffload.policy.verdict import FIRST_PERCENTILE
from kvoffload.right_of_way import giving_way
from kvoffload.service.write_budget import WriteBudget
from kvoffload.service.write_queue import MAX_QUEUED, Item, WriteQueue
from kvoffload.threads import ThreadPool
from kvoffload.tiers.disk.commit import BlockKey, Result, Save, SaveDroppedError, Use, block_key
from kvoffload.tiers.disk.free_space import is_full
from kvoffload.tiers.disk.io import PackWrite
from kvoffload.tiers.disk.placement import NewPack
from kvoffload.tiers.disk.queues import DriveQueues
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.disk.watchdog import DriveAwayError
from kvoffload.tiers.ram.tier import RamTier
from kvoffload.tiers.records import dated
from kvoffload.transfer.host import ScatteredBlocks
from kvoffload.units import MIB

_SECONDS_BETWEEN_SWEEPS = 5.0
_LEAST_PACKS_TAKEN = 16
_LARGE_PACK_BYTES, _SMALL_PACKS_STARTED = MIB, 32
_STALLED_SECONDS = 2.0


class WriteBehind:
    def __init__(self, disk: DiskTier, ram: RamTier, drop: Callable[[str, str | None], None]) -> None:
        """`drop` hears the reason for each save that does not reach the disk, and perhaps a message."""
        self._disk, self._ram, self._drop = disk, ram, drop
        self._workers = DriveQueues("write", disk.catalog.drives)
        self._thread = ThreadPool("commit", 1)
        self._is_running = False
        self.policy, self._budget = (
            Policy("disk", lambda: disk.settings, lambda: disk.capacity),
            WriteBudget(disk, ram),
        )
        self.queue = WriteQueue(self.most_taken_bytes)
        self._beyond_failures: set[BlockKey] = set()
        self._being_written: dict[BlockKey, Item] = {}  # by their last blocks
        self._sweep_at = 0.0
        self.share: Callable[[Chain, int, int, int], None] | None = None  # hears of (chain, part, start, stop) saved

    def most_taken_bytes(self) -> int:
        """Packs that are not committed lie outside the size limit, and hung ones must leave staging for the rest."""
        packs = max(_LEAST_PACKS_TAKEN, 2 * self._workers.threads)
        return min(packs * PACK_BYTES, self._disk.settings.disk_size // 16, self._ram.staging_size // 4)

    def start(self) -> bool:
        """Start the thread that writes and commits. Return False if the process is at its limit of threads."""
        if not self._is_running and self._thread.start():
            self._is_running = True
            self._thread.submit(self._run)
        return self._is_running

    def write(self, chain: Chain, part: int, packs: Sequence[ScatteredBlocks], *, is_new: bool, owner: object) -> None:
        """Queue consecutive packs. Those that came from the shared tier are not new, and do not go back to it."""
        verdict = self.policy.save(chain, part, packs[0].start, packs[-1].stop)
        saves = [Save(chain, part, it.start, it.stop, None, verdict) for it in packs]
        if self.queue.is_closed or self.queue.is_full():
            for save in saves:
                self._budget.note_unwritten(save)
                self._drop("closed" if self.queue.is_closed else "shed", None)
        elif self.start():
            self.queue.put(*(Item(save, it, is_new, owner) for save, it in zip(saves, packs, strict=True)))
        else:
            self._drop("error", "no thread could be started for a save")

    def use(self, chain: Chain, blocks: int, hits: int, part: int | None) -> None:
        """Queue a use of a chain behind the saves before it. It is skipped when the queue is full."""
        if chain.namespace.is_short_lived:  # or the use would heal it onto the disk
            return
        if self._disk.settings.mode == "on" and not (self.queue.is_closed or self.queue.is_full()) and self.start():
            self.queue.put(Item(Use(chain, blocks, hits, self.policy.hit(chain, part, blocks))))

    def write_hottest(self) -> bool:
        """Queue what is only in RAM, the hottest first, and return whether there is any.

        Once the budget is spent, only what has been used twice is written.
        """
        saves = self._budget.take_hottest() if self._disk.settings.mode == "on" else []
        for chain, _, _, stop, _, verdict in saves:
            first = verdict._replace(reuse_percentile=FIRST_PERCENTILE if verdict.is_repeat else 0.0)
            self.queue.put(Item(Use(chain, stop, 0, first)))
        return bool(saves) and self.start()

    def shed(self, spared: Collection[object]) -> bool:
        """Give up queued writes whose blocks have left the RAM tier, and so take up staging. False if none has."""
        pins = self._ram.rules.watch.pins
        if is_stalled := self.queue.is_stalled(_STALLED_SECONDS):
            spared = ()

        def is_evicted(item: Item) -> bool:
            blocks, save = item.blocks, item.change
            if not (blocks and isinstance(save, Save)) or item.owner in spared:
                return False
            is_pinned = pins.leading(save.chain.namespace.id, save.chain.hashes[save.start : save.start + 1])
            return not ((is_pinned and not is_stalled) or self._ram.holds(save.chain, save.part, blocks))

        for _ in range(count := self.queue.shed(is_evicted)):
            self._drop("shed", "the disk is slower than the engine, so some blocks are not written to it")
        return count > 0

    def close(self) -> None:
        """Stop writing, and drop the saves that are not committed yet."""
        for item in self.queue.close():
            if isinstance(item.change, Save):
                self._drop("closed", None)
        self._thread.close()
        self._workers.close()

    def _run(self) -> None:
        while self.queue.await_work():
            self._start_group(self.queue.take())
            self._commit_group(self.queue.written())

    def _start_group(self, group: list[Item]) -> None:
        try:
            self._start_writes([(item, item.change) for item in group if isinstance(item.change, Save)])
        except Exception as error:
            for item in group:
                if isinstance(item.change, Save) and not item.write:
                    item.error = item.error or error.with_traceback(None)

    def _start_writes(self, saves: list[tuple[Item, Save]]) -> None:
        if not saves:
            return
        disk = self._disk
        self._check_mode()
        if time.monotonic() >= self._sweep_at:
            self._sweep_at = time.monotonic() + _SECONDS_BETWEEN_SWEEPS
            disk.catalog.files.abandoned(delete=True)
        wanted, wear = [], self._budget.wear()
        guesses = disk.guess_missing([save for _, save in saves])
        on_its_way = sum(item.nbytes for item in self._being_written.values() if item.write) if wear else 0
        for (item, save), first in giving_way(zip(saves, guesses, strict=True)):
            if first is None:
                item.error = SaveDroppedError("purged")
            elif first < save.stop and item.blocks:
                nbytes = (save.stop - first) * item.blocks.block_bytes
                if not (cut := self._within_budget(item, save, first, wear, on_its_way + nbytes) if wear else save):
                    continue
                item.change = save = cut
                on_its_way += nbytes
                # A pack is indexed only after its parents, which `_complete` then takes from RAM.
                if not (wear and self._budget.parent(save)) and not self._is_repeat(item, save):
                    wanted.append((item, save, item.blocks.between(first, save.stop)))
        if not wanted:
            return
        packs = [NewPack(save.chain, save.part, it.start, it.stop, it.nbytes + PAGE_BYTES) for _, save, it in wanted]
        drives, rights = disk.find_room(packs), disk.catalog.layout.new_file_rights()
        built: list[tuple[Item, PackWrite]] = []
        for (item, save, blocks), drive in giving_way(zip(wanted, drives, strict=True)):
            if drive:
                built.append((item, PackWrite(disk, self._workers, save.chain, save.part, blocks, rights, drive)))
            else:
                item.error = SaveDroppedError("disk_full")
            # Small packs start together, since waking a thread for each would cost more than building it.
            if blocks.nbytes >= _LARGE_PACK_BYTES or len(built) == _SMALL_PACKS_STARTED or item is wanted[-1][0]:
                for its_item, write in built:
                    write.start()
                    its_item.write = write
                built.clear()

    def _within_budget(self, item: Item, save: Save, first: int, wear: Wear, more_bytes: int) -> Save | None:
        """The save of those blocks that may be written, if there are any."""
        allowed, reason = self._budget.allowed(wear, save.chain, save.verdict, more_bytes)
        parent = self._budget.parent(save)
        if parent and parent.verdict is save.verdict:  # so that a prompt is not written in patches
            allowed = 0
        if allowed >= save.stop:
            return save
        self._budget.note_unwritten(save)
        if self.share and item.is_new:
            self.share(save.chain, save.part, save.start, save.stop)
        if allowed <= first:
            item.error = SaveDroppedError(reason)
            return None
        self._drop(reason, None)
        return save._replace(stop=allowed)

    def _is_repeat(self, item: Item, save: Save) -> bool:
        return self._being_written.setdefault(block_key(save.chain, save.part, save.stop - 1), item) is not item

    def _commit_group(self, group: list[Item]) -> None:
        if group:
            try:
                self._commit(group)
            except Exception as error:  # without this thread, nothing would ever be saved again
                self._drop("error", f"a commit failed: {error!r}")
            self.queue.finish(len(group))

    def _commit(self, group: list[Item]) -> None:
        if len(self._beyond_failures) > MAX_QUEUED:
            self._beyond_failures.clear()
        waiting: list[Item] = []
        for item in giving_way(group):
            if item.write and isinstance(item.change, Save):
                try:
                    item.change = item.change._replace(pack=item.write.written())
                except (FileNotFoundError, DriveAwayError):
                    pass  # `_complete` makes the folder again, or takes another drive
                except Exception as error:
                    item.error = error
            if item.error:
                if self._is_full(item.error):  # it is tried again, and must find its parents in the index
                    self._commit_all(waiting)
                self._settle(item, Result({}, error=item.error))
            else:
                waiting.append(item)
        self._commit_all(waiting)

    def _commit_all(self, waiting: list[Item]) -> None:
        while waiting:
            try:
                self._check_mode()
                results = self._disk.commit([item.change for item in waiting], self._beyond_failures)
            except Exception as error:
                results = [Result({}, error=error.with_traceback(None))] * len(waiting)
            for item, result in giving_way(zip(waiting, results, strict=False)):
                self._settle(item, result)
            del waiting[: len(results)]

    def _settle(self, item: Item, result: Result) -> None:
        change, failure = item.change, result.error
        if isinstance(change, Use):
            if isinstance(failure, OSError | KVOffloadError):
                self._disk.counters.warn("errors.index", f"cannot update the index: {failure}")
            for part, missing in result.missing.items():
                self._heal(change, part, missing)
            return None
        item.change = change._replace(pack=None)  # which refers to the blocks' memory
        try:
            if item.write:
                item.write.close(is_published=result.is_added)
            if result.missing and result.is_added:
                self._heal(Use(change.chain, change.start, 0, change.verdict), change.part, result.missing[change.part])
            elif result.missing or isinstance(failure, FileNotFoundError | DriveAwayError):
                self._complete(change, item.blocks)
            elif failure and self._is_full(failure):
                self._retry_in_more_room(change, item.blocks)
            elif failure:
                return self._fail(change, failure)
            if self.share and item.is_new:
                self.share(change.chain, change.part, change.start, change.stop)
        except Exception as error:
            self._fail(change, error)
        finally:
            self._being_written.pop(block_key(change.chain, change.part, change.stop - 1), None)

    def _fail(self, save: Save, error: Exception) -> None:
        if isinstance(error, SaveDroppedError):
            self._drop(error.reason, None)
            return
        self._beyond_failures.add(block_key(save.chain, save.part, save.stop - 1))
        self._drop("disk_full" if self._is_full(error) else "error", f"a save failed: {error}")

    def _is_full(self, error: Exception | None) -> bool:
        return is_full(error, self._disk.catalog.layout.root)

    def _retry_in_more_room(self, save: Save, blocks: ScatteredBlocks | None) -> None:
        """The filesystem may refuse a write although it shows free space: a quota, or its metadata, is used up."""
        try:
            self._complete(save, blocks)  # an earlier save of the group may have made room
        except OSError as error:
            if not (self._is_full(error) and self._disk.yield_room(blocks.nbytes if blocks else 0)):
                raise
            self._complete(save, blocks)

    def _heal(self, use: Use, part: int, missing: int) -> None:
        """Write what was used and is only in RAM or in an engine, as after a write was shed or failed."""
        in_ram = self._ram.reach(use.chain, part, missing, use.blocks)
        with self._ram.in_engines() as in_engines:
            if in_ram == missing and not in_engines.has_dropped(use.chain, part, missing):
                return
        with contextlib.suppress(SaveDroppedError, OSError, KVOffloadError):
            nbytes = (use.blocks - missing) * use.chain.namespace.parts[part].block_bytes
            allowed, _ = self._budget.allowed(self._budget.wear(), use.chain, use.verdict, nbytes)
            save = Save(use.chain, part, missing, use.blocks, None, use.verdict)
            if allowed < use.blocks:
                self._budget.note_unwritten(save._replace(verdict=use.verdict._replace(is_repeat=True)))
            if in_ram < (stop := min(allowed, use.blocks)):
                with self._ram.in_engines() as in_engines:
                    in_engines.ask_for(use.chain.head(stop), part, in_ram)
            if missing < min(stop, in_ram):
                self._complete(save._replace(stop=stop), None)

    def _complete(self, save: Save, blocks: ScatteredBlocks | None) -> None:
        """Write, one pack at a time, what the disk lacks of a save and before it. The earlier blocks come from RAM."""
        (chain, part, start, stop, _, verdict), disk, written = save, self._disk, -1
        if not all(folder.exists() for folder in disk.catalog.layout.folders):
            disk.catalog.rebuild()
        # A chain that cannot stay whole would be written again and again.
        room = disk.settings.disk_size * (disk.settings.tenant_share if chain.tenant else 1)
        fits = stop * sum(it.block_bytes for it in chain.namespace.parts) <= room / 2
        while (missing := disk.search(chain, lambda search: search.first_missing(part, start, stop))) < stop:
            self._check_mode()
            if missing <= written:  # it was evicted at once
                raise SaveDroppedError("no_parent")
            if blocks and missing >= start:
                rows = blocks.between(missing, stop).joined().rows()
                disk.put(chain, part, missing, rows, self._check_mode, verdict)
                return
            held = self._ram.find(chain, part, missing, start if blocks else stop, unbroken=True) if fits else []
            if not held or held[0].pending:
                raise SaveDroppedError("no_parent")
            disk.put(dated(chain, held[0].source), part, missing, held[0].blocks.rows(), self._check_mode, verdict)
            written = missing

    def _check_mode(self) -> None:
        if self.queue.is_closed or self._disk.settings.mode != "on":
            raise SaveDroppedError("closed" if self.queue.is_closed else "mode")
