"""What a job sees of the store that the engine writes to."""

import time
from pathlib import Path

from kvoffload.errors import InputError
from kvoffload.keys import Chain, Namespace
from kvoffload.keys.hashing import HASH_BYTES
from kvoffload.settings import resolve
from kvoffload.tiers.disk.search import Search
from kvoffload.tiers.disk.visibility import Visibility
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.hosts import read_ranks
from kvoffload.tiers.opening import open_existing
from kvoffload.tiers.records import Pin
from kvoffload.warmup.clock import Clock

Hashes = tuple[bytes, ...]

_POLL_SECONDS = 0.02


def split_hashes(joined: bytes) -> Hashes:
    return tuple(joined[start : start + HASH_BYTES] for start in range(0, len(joined), HASH_BYTES))


class Stored:
    def __init__(self, path: Path, *, writable: bool, pin_seconds: float | None = None) -> None:
        self.path, self._pin_seconds = path, pin_seconds
        self._catalog = open_existing(path, writable=writable)
        self._settings = resolve({"store": path})
        self._namespaces: dict[str, Namespace] = {}

    def close(self) -> None:
        self._catalog.close()

    def namespace(self, namespace_id: str) -> Namespace | None:
        """Return a namespace's description, which is None until the engine's first save."""
        if namespace_id not in self._namespaces and (found := self._catalog.records.namespace(namespace_id)):
            self._namespaces[namespace_id] = found
        return self._namespaces.get(namespace_id)

    def blocks(self, namespace_id: str, hashes: Hashes, written_before: int = 2**63) -> int:
        """Return how many leading blocks a request would hit, as far as this host's ranks go. It is no use of them."""
        if (namespace := self.namespace(namespace_id)) is None:
            return 0
        chain = Chain(namespace, hashes)
        visible = Visibility(self._catalog.records, self._settings.ttl, {}, self._catalog.hides)
        ranks = read_ranks(self._catalog.layout).get(namespace_id)

        def older(entry: Entry) -> int:
            return visible(entry) if entry.header.created_at < written_before else 0

        return self._catalog.read(lambda tables: Search(tables, chain, older).hit(ranks))

    def wait_for(self, namespace_id: str, hashes: Hashes, timeout: float, clock: Clock) -> int:
        """Return the number of stored blocks once all are there, or once no more have come for `timeout` seconds."""
        most, grew_at = 0, time.monotonic()
        while (blocks := self.blocks(namespace_id, hashes)) < len(hashes) and time.monotonic() < grew_at + timeout:
            if blocks > most:
                most, grew_at = blocks, time.monotonic()
            clock.sleep(_POLL_SECONDS)
        return blocks

    def pin(self, namespace_id: str, hashes: Hashes, label: str) -> None:
        if (namespace := self.namespace(namespace_id)) is None:
            raise InputError("it cannot be pinned, since its namespace has left the store")
        pin = Pin.of(Chain(namespace, hashes), label)
        if (known := self._catalog.records.pins.get(pin.id)) is None or known.expires_at:
            self._catalog.records.pins.keep(known or pin, self._pin_seconds)
