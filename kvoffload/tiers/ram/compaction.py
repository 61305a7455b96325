"""Empties a segment of one pool, so that its memory can go to another. Its blocks move, if their pool has room."""

import threading
import time

from kvoffload.threads import Chore
from kvoffload.tiers.ram.arena import Arena, Pool, Segment
from kvoffload.tiers.ram.directory import Directory

_LEAVING_SECONDS = 1.0  # that a retired segment is waited for, since a load or a write may still be reading it


class Compaction:
    def __init__(self, arena: Arena, directory: Directory, lock: threading.Lock) -> None:
        """`lock` guards the directory."""
        self._arena, self._directory, self._lock = arena, directory, lock
        self._needy: Pool | None = None
        self._last: Segment | None = None
        self.chore = Chore("compaction", self._run)

    def request(self, needy: Pool | None) -> None:
        """Free a segment for this pool or, with None, as many as the arena has beyond its size."""
        self._needy = needy or self._needy
        self.chore.request()

    def _run(self) -> None:
        arena = self._arena
        arena.release_empty(arena.size)
        needy, self._needy = self._needy, None
        while (arena.mapped > arena.size or (needy and self._lacks_room(needy))) and not self._is_waiting():
            with self._lock:
                if (segment := self._emptiest(needy)) is None:
                    return
                arena.retire(segment)
            self._last, needy = segment, None
            self._empty(segment)

    def _lacks_room(self, pool: Pool) -> bool:
        return self._arena.size - self._arena.mapped < max(pool.block_bytes, self._arena.segment_bytes // 2)

    def _is_waiting(self) -> bool:
        self._arena.used()  # which lets go of retired segments whose slots are all back
        if self._last and self._last.number not in self._arena.segments:
            self._last = None
        return bool(self._last and time.monotonic() < (self._last.retired_at or 0) + _LEAVING_SECONDS)

    def _emptiest(self, spared: Pool | None) -> Segment | None:
        """Return the segment that costs the fewest blocks to empty, of those that only the directory uses."""
        free = self._arena.free_bytes()
        others = [it for it in list(self._arena.segments.values()) if it.pool != spared and it.retired_at is None]
        others.sort(key=lambda it: (max(0, it.size - free.get(it.pool, 0)), it.taken * it.pool.block_bytes))
        for segment in others:
            spans = self._directory.by_segment.get(segment.number, {})
            if sum(len(it.hashes) for it in spans if not it.pending or it.pending.ended.is_set()) == segment.taken:
                return segment
        return None

    def _empty(self, segment: Segment) -> None:
        while True:
            with self._lock:
                if not (spans := self._directory.by_segment.get(segment.number)):
                    return
                span = next(iter(spans))
                blocks, slots = span.blocks, self._arena.take(segment.pool, len(span.hashes), may_grow=False)
                if slots is None:
                    self._directory.truncate(span, 0, "size")
                    continue
            (copy := self._arena.blocks_in(slots, blocks.start)).fill_from(blocks.rows())
            with self._lock:
                if span.blocks is blocks and span in span.cohort.spans:  # or it was cut or evicted meanwhile
                    self._directory.move(span, copy.pieces)
