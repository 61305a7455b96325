"""One host's store, in an engine that spans several: which ranks it holds, and the purges and pins that all share."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence

import msgspec

from kvoffload.errors import DamageError, KVOffloadError
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.layout import Layout, read_small_file
from kvoffload.tiers.purging import delete_purged
from kvoffload.tiers.records import Pin, PinnedBlocks, Records, Tombstone
from kvoffload.units import MIB

_POLL_SECONDS = 0.25
_COPIED_PIN = "pinned on the engine's first host"


def read_ranks(layout: Layout) -> dict[str, list[int]]:
    """The ranks that are kept here, for each namespace whose last engine had others on other hosts."""
    with contextlib.suppress(OSError, DamageError, ValueError, msgspec.MsgspecError):
        return msgspec.json.decode(read_small_file(layout.ranks, MIB), type=dict[str, list[int]])
    return {}


def write_ranks(layout: Layout, namespace_id: str, ranks: Collection[int] | None) -> None:
    """Record the ranks that this store holds, or None for all. Only commands go by it, so a failure is ignored."""
    wanted = None if ranks is None else sorted(ranks)
    if (known := read_ranks(layout)).pop(namespace_id, None) != wanted:
        known |= {} if wanted is None else {namespace_id: wanted}
        with contextlib.suppress(OSError):
            layout.replace_file(layout.ranks, msgspec.json.encode(known), durable=False)


class Host:
    """Purges leave it narrowed to the engine's namespace, since other engines may use the other hosts' stores.

    Its calls do no I/O. `on_change` is called on another thread when there is something to take.
    """

    def __init__(
        self,
        layout: Layout,
        counters: Counters,
        namespace_id: str,
        ranks: Collection[int],
        on_change: Callable[[], None],
        delete_purged: Callable[[], None] | None,
    ) -> None:
        """`delete_purged` starts `delete_all_purged` in the service. It is None for a store that may only be read."""
        self._records, self._delete_purged = Records(layout), delete_purged
        self._layout, self._counters, self._namespace, self._on_change = layout, counters, namespace_id, on_change
        self._known: set[str] = set()  # purges, by their narrowed ids
        self._purges: deque[Tombstone] = deque()
        self._pins: deque[list[Pin]] = deque(maxlen=1)
        self._pins_read: PinnedBlocks | None = None
        self._inbox: deque[tuple[Sequence[Tombstone], Sequence[Pin] | None]] = deque([((), None)])
        self._woken, self._is_closed = threading.Event(), False
        threading.Thread(target=self._run, args=(ranks,), name="kvoffload-host", daemon=True).start()

    @property
    def is_adopting(self) -> bool:
        """Whether a lookup might still find what another host has purged."""
        return bool(self._inbox)

    @property
    def has_changes(self) -> bool:
        return bool(self._purges or self._pins)

    def take_purges(self) -> list[Tombstone]:
        return [self._purges.popleft() for _ in range(len(self._purges))]

    def take_pins(self) -> list[Pin] | None:
        """Return all pins of the namespace if they have changed, and otherwise None."""
        return self._pins.popleft() if self._pins else None

    def adopt(self, purges: Iterable[Tombstone], pins: Sequence[Pin] | None = None) -> list[Tombstone]:
        """Take in other hosts' purges, and all of the first host's pins. Return the purges that are new here."""
        if (new := [it for it in purges if it.id not in self._known]) or pins is not None:
            self._inbox.append((new, pins))
            self._woken.set()
        return new

    def close(self) -> None:
        self._is_closed = True
        self._woken.set()

    def _run(self, ranks: Collection[int]) -> None:
        if self._delete_purged:
            write_ranks(self._layout, self._namespace, ranks)
        while not self._is_closed:
            self._woken.clear()
            try:
                self._read()
                while self._inbox:
                    self._write(*self._inbox[0])
                    self._inbox.popleft()
            except Exception as error:  # whatever it is: without this thread, no other host's purge would arrive
                self._counters.warn("errors.purge", f"purges and pins cannot be shared with other hosts: {error}")
            self._woken.wait(_POLL_SECONDS)

    def _read(self) -> None:
        records = self._records
        # One that names nothing stands for a damaged file, which says nothing of other hosts.
        for tombstone in (new := [it for it in records.tombstones.take_new() if it.match]):
            narrowed = Tombstone({"namespace": self._namespace, **tombstone.match}, tombstone.purged_at)
            if narrowed.match["namespace"] == self._namespace and narrowed.id not in self._known:
                self._known.add(narrowed.id)
                self._purges.append(narrowed)
        if new and self._purges:
            self._on_change()
        if (pins := records.pins.summary()) is not self._pins_read:
            self._pins.append([pin for pin in records.pins.all().values() if pin.namespace == self._namespace])
            self._pins_read = pins
            self._on_change()

    def _write(self, purges: Sequence[Tombstone], pins: Sequence[Pin] | None) -> None:
        """A store that is only read takes none. The host that has the purge still misses, and so the engine does."""
        if not self._delete_purged:
            return
        records = self._records
        if new := [it for it in purges if it.id not in self._known]:
            for tombstone in new:
                records.tombstones.add(tombstone)
            self._delete_purged()
        if pins is not None:
            held, wanted = records.pins.all(), {pin.id: pin for pin in pins}
            for name, pin in wanted.items():
                copy, known = msgspec.structs.replace(pin, label=_COPIED_PIN), held.get(name)
                if known is None or (known.label == _COPIED_PIN and known != copy):  # its end may have moved
                    records.pins.add(copy)
            for name in held.keys() - wanted.keys():
                if (held[name].namespace, held[name].label) == (self._namespace, _COPIED_PIN):
                    records.pins.remove(name)


def delete_all_purged(catalog: Catalog, counters: Counters) -> None:
    """Delete the packs that the store's tombstones cover, as after another host's purge was copied here."""
    tombstones = catalog.records.tombstones
    try:
        delete_purged(catalog, tombstones.all().values(), tombstones.summary().cover)
    except (OSError, KVOffloadError) as error:
        counters.warn("errors.purge", f"what another host has purged is barred, but not deleted: {error}")
