"""Goes on with a load where the local tiers run out, and keeps there what it brings."""

import functools
import threading
from collections.abc import Callable, Sequence

from kvoffload.errors import DamageError
from kvoffload.format.header import PACK_BYTES
from kvoffload.keys import Chain
from kvoffload.service.loads import LoadRange
from kvoffload.service.saves import Saves
from kvoffload.threads import ThreadPool
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.load_handle import Load
from kvoffload.tiers.ram.tier import RamTier
from kvoffload.tiers.records import Source, dated
from kvoffload.tiers.shared import names
from kvoffload.tiers.shared.reading import Piece, Reader
from kvoffload.tiers.shared.storage import SharedError
from kvoffload.tiers.tier import Searchable
from kvoffload.transfer.host import HostBlocks, ScatteredBlocks

MAX_DOWNLOADERS = 16
_MAX_QUEUED_CELLS = 65536
_SECONDS_TO_KEEP = 2.0

_Keep = Callable[[Piece], Sequence[HostBlocks]]


class Downloads:
    def __init__(
        self,
        disk: DiskTier,
        ram: RamTier,
        local: Searchable,
        saves: Saves,
        reader: Reader,
        is_up: Callable[[], bool],
        confirm: Callable[[Chain, int, int], None],
    ) -> None:
        """`confirm` hears of (chain, part, stop) for each cell that came from its first block on."""
        self._disk, self._saves, self._reader, self._is_up, self._confirm = disk, saves, reader, is_up, confirm
        self._ram, self._local = ram, local
        # Each holds a pack, and perhaps its expansion, outside the arena.
        threads = max(2, min(MAX_DOWNLOADERS, disk.settings.staging_size // (4 * PACK_BYTES)))
        self._pool = ThreadPool("download", threads)

    def extend(self, load: Load, request: LoadRange, is_backward: bool) -> None:
        chain, part, start, stop, _ = request
        if not self._is_up() or self._pool.backlog() > _MAX_QUEUED_CELLS:
            load._stop_at(start, "queue_full" if self._is_up() else "shared_down")
            return
        cells, may_save = names.cells(chain.namespace.parts[part], start, stop), self._disk.settings.mode == "on"
        keep: _Keep = functools.partial(self._keep_in_ram, chain, part)
        if not (is_backward and may_save):
            keep = _Keeper(self._local, self._saves, chain, part, start, may_save).keep
        for cell in reversed(cells) if is_backward else cells:
            if not self._pool.submit(functools.partial(self._fetch, load, keep, chain, part, *cell)):
                load._stop_at(cell[0], "error")
                return

    def close(self) -> None:
        self._pool.close()

    def _keep_in_ram(self, chain: Chain, part: int, piece: Piece) -> Sequence[HostBlocks]:
        """The disk takes no block before its parent, so the engine saves these once it has all of the prompt."""
        if (staged := self._saves.allocate_for_load(chain, part, piece.start, piece.stop)) is None:
            return [HostBlocks.of(piece.start, piece.blocks)]
        staged.fill_from(piece.blocks)
        self._ram.add(chain, part, staged, Source.of_chain(dated(chain, piece.header)))
        return staged.pieces

    def _fetch(self, load: Load, keep: _Keep, chain: Chain, part: int, start: int, stop: int) -> None:
        position, reason = start, "absent" if self._is_up() else "shared_down"
        try:
            for piece in self._reader.pieces(chain, part, start, stop) if load._wants(start) and self._is_up() else ():
                if not load._wants(position):
                    return
                if piece.stop == stop and start % names.stride(chain.namespace.parts[part]) == 0:
                    self._confirm(chain, part, stop)
                # Queued before the load can end, since the engine then saves the blocks that follow.
                load._deliver(keep(piece), "shared")
                load._await_copies()
                position = piece.stop
        except DamageError:
            reason = "damaged"
            # The object is deleted by now, so the engine's next lookup finds its valid blocks here or nowhere.
            self._saves.flush(_SECONDS_TO_KEEP)
        except Exception as error:
            reason = "shared_down" if isinstance(error, SharedError) else "error"
            self._disk.counters.warn("errors.download", f"a download failed: {error}")
        if position < stop:
            load._stop_at(position, reason)


class _Keeper:
    """Saves the pieces of one load. They arrive in any order, but a block can be saved only after its parent."""

    def __init__(self, local: Searchable, saves: Saves, chain: Chain, part: int, start: int, may_save: bool) -> None:
        self._saves, self._chain, self._part = saves, chain, part
        has_parent = local.search(chain, lambda search: search.first_missing(part, start, start)) == start
        self._next, self._stop = start, len(chain) if has_parent and may_save else start
        self._waiting: dict[int, tuple[Chain, ScatteredBlocks]] = {}
        self._lock = threading.Lock()

    def keep(self, piece: Piece) -> Sequence[HostBlocks]:
        """Gives the piece back in staging, which is pinned, if there was room."""
        if piece.start >= self._stop:
            return [HostBlocks.of(piece.start, piece.blocks)]
        if (staged := self._saves.allocate_for_load(self._chain, self._part, piece.start, piece.stop)) is None:
            self._stop = min(self._stop, piece.start)
            self._saves.drops.add("queue_full")
            return [HostBlocks.of(piece.start, piece.blocks)]
        staged.fill_from(piece.blocks)
        with self._lock:
            self._waiting[piece.start] = (dated(self._chain, piece.header), staged)
            while self._next in self._waiting:
                chain, blocks = self._waiting.pop(self._next)
                self._next = blocks.stop
                self._saves.keep(chain, self._part, blocks, is_new=False)
        return staged.pieces
