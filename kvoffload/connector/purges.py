"""Carries a purge of the store on into the engine's own prefix cache."""

import contextlib
import logging
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from pathlib import Path

from kvoffload.errors import KVOffloadError
from kvoffload.format.header import label
from kvoffload.keys import Chain
from kvoffload.tiers.admin import Layout, PurgeField, Records, Tombstone

POLL_SECONDS = 0.25
_log = logging.getLogger("kvoffload")

Labels = Mapping[PurgeField, str | None]


def labels_of(chain: Chain) -> Labels:
    """Return the fields that a purge may match this chain by. Chains that share a block have the same."""
    return {
        "namespace": chain.namespace.id,
        "root": chain.hashes[0].hex(),
        "tenant": chain.tenant,
        "adapter": label(chain.lora.name) if chain.lora else None,
        "adapter_digest": label(chain.lora.digest) if chain.lora else None,
    }


class Purged:
    """A set of tombstones, indexed by the fields that they name, since one command may leave thousands."""

    def __init__(self, tombstones: Iterable[Tombstone]) -> None:
        self._values: defaultdict[tuple[PurgeField, ...], set[tuple[str | None, ...]]] = defaultdict(set)
        self.is_by_origin = False
        for tombstone in tombstones:
            self.is_by_origin |= "origin" in tombstone.match
            # A load does not tell which migration its blocks came from, so it may have been any.
            names = tuple(name for name in tombstone.match if name != "origin")
            self._values[names].add(tuple(tombstone.match[name] for name in names))

    def may_cover(self, labels: Labels | None) -> bool:
        """Return whether a tombstone may match KV with these labels. KV with no labels may be anyone's."""
        return labels is None or any(tuple(map(labels.get, names)) in found for names, found in self._values.items())

    def surely_covers(self, chain: Chain) -> bool:
        """Return whether the chain's stored blocks are gone, which a purge by origin leaves in doubt."""
        return not self.is_by_origin and self.may_cover(labels_of(chain))


EVERYTHING = Purged([Tombstone({}, 0)])


class PurgeWatch:
    """Reads the store's tombstones on a thread of its own, since the disk may hang."""

    def __init__(self, store: Path) -> None:
        self._tombstones = Records(Layout(store)).tombstones
        self._new: deque[Tombstone] = deque()
        self._closing = threading.Event()
        self._seen: set[str] = set()
        self._summary: object = None
        self._poll()
        self._new.clear()
        threading.Thread(target=self._run, name="kvoffload-purges", daemon=True).start()

    def take_new(self) -> Purged | None:
        return Purged(self._new.popleft() for _ in range(len(self._new))) if self._new else None

    def close(self) -> None:
        self._closing.set()

    def _run(self) -> None:
        has_failed = False
        while not self._closing.wait(POLL_SECONDS):
            try:
                self._poll()
            except Exception:  # without this thread, no purge would reach the engine's own cache
                if not has_failed:
                    _log.exception("kvoffload could not read the store's purges. Later failures are not logged.")
                has_failed = True

    def _poll(self) -> None:
        with contextlib.suppress(OSError, KVOffloadError):  # the store reports its own faults
            if (summary := self._tombstones.summary()) is self._summary:
                return
            found, self._summary = self._tombstones.all(), summary
            self._new.extend([tombstone for name, tombstone in found.items() if name not in self._seen])
            self._seen = set(found)
