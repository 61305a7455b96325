"""Which keys a namespace's packs were written under, so that a node can say why it misses them.

Objects under another key have other names, and a lookup never sees them. A tier in which no node has a key has no
such record.
"""

import contextlib
import time
from collections.abc import Collection

import msgspec

from kvoffload.format.keyring import Keyring
from kvoffload.tiers.shared import names, records
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.reading import REMEMBER_SECONDS
from kvoffload.tiers.shared.recent import Recent
from kvoffload.tiers.shared.storage import SharedError

_PLAIN = "none"
_DAY = 86400
_FORGOTTEN_AFTER = 7 * _DAY
_COUNTER = "errors.shared_encryption_key"

_Record = dict[str, int]  # when a node last wrote under each key id, in seconds


def announce(link: Link, namespace_id: str, key_id: str | None, retired: Collection[str | None] = ()) -> None:
    """Call it before the namespace's record is written. Of racing writers one is lost, until it announces again."""
    if key_id is None and not _exists(link, names.KEYS, namespace_id):
        return
    before, now = _read(link, namespace_id), int(time.time())
    after = {name: at for name, at in before.items() if _key_id(name) not in retired and at > now - _FORGOTTEN_AFTER}
    if after.get(key_id or _PLAIN, 0) < now - _DAY:
        after[key_id or _PLAIN] = now
    if after != before:
        link.replace(names.record(names.KEYS, namespace_id), msgspec.json.encode(after))


def has_any(link: Link) -> bool:
    """Return whether any namespace was written under a key."""
    found = link.stream(lambda namespace_id: _read(link, namespace_id), records.listed(link, names.KEYS))
    return any(record.keys() - {_PLAIN} for _, record in found)


class Mismatches:
    """Says once that others write a namespace under a key that this process lacks."""

    def __init__(self, link: Link, keyring: Keyring) -> None:
        self._link, self._keyring = link, keyring
        self._asked: Recent[bool] = Recent(64, REMEMBER_SECONDS)
        self._has_told = False

    def is_due(self, namespace_id: str) -> bool:
        """Return whether a miss should be explained now."""
        if is_due := not (self._has_told or self._asked.get(namespace_id)):
            self._asked.put(namespace_id, True)
        return is_due

    def explain(self, namespace_id: str) -> None:
        with contextlib.suppress(SharedError):
            for name, at in _read(self._link, namespace_id).items():
                if _key_id(name) not in self._keyring.ids and at > time.time() - _FORGOTTEN_AFTER:
                    self._has_told, why = True, self._keyring.mismatch(_key_id(name))
                    where = f"some KV of namespace {namespace_id[:12]} in {self._link.url}"
                    self._link.counters.warn_once(_COUNTER, f"{where} misses, since it is {why}")
                    return


def _read(link: Link, namespace_id: str) -> _Record:
    name = names.record(names.KEYS, namespace_id)
    if (data := records.read_whole(link, name)) is None:
        if not _exists(link, names.NAMESPACES, namespace_id):
            return {}
        # A namespace without this record is a plain one, unless a node with a key has written both just now.
        if (data := records.read_whole(link, name)) is None:
            return {_PLAIN: int(time.time())}
    found = records.decoded(data, _Record) or {}
    return {name: at for name, at in found.items() if name == _PLAIN or names.is_key_id(name)}


def _exists(link: Link, folder: str, namespace_id: str) -> bool:
    return link.read(names.record(folder, namespace_id), 0, 1) is not None


def _key_id(name: str) -> str | None:
    return None if name == _PLAIN else name
