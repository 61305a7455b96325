"""The prefixes of a stored namespace, hottest first, as token ids that another engine can compute."""

from collections.abc import Iterator
from typing import NamedTuple

from kvoffload.errors import DamageError, InputError
from kvoffload.format.header import label
from kvoffload.keys import Lora
from kvoffload.keys.hashing import TOKEN_BYTES, unpack_tokens
from kvoffload.policy.heat import heat
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.visibility import Visibility
from kvoffload.tiers.entry import Entry


class PrefixEnd(NamedTuple):
    """Where a prefix ends: after `blocks` blocks of a pack."""

    entry: Entry
    blocks: int
    is_pinned: bool
    hits: int
    used_at: int

    @property
    def last_hash(self) -> bytes:
        return self.entry.header.hash_at(self.blocks - 1)


class StoredPrefixes:
    def __init__(self, catalog: Catalog, namespace_id: str, ttl: float) -> None:
        catalog.encryption.require_key()
        self._catalog = catalog
        visible, pins = Visibility(catalog.records, ttl, {}, catalog.hides), catalog.records.pins.summary()
        # Every part holds the tokens, and the first has no gaps unless all may. What was purged is not brought back.
        wanted = (namespace_id, 0)
        entries = []
        for entry in catalog.entries():
            if (entry.header.namespace, entry.header.part) == wanted and (kept := entry.cut(visible(entry))):
                entries.append(kept)
        if entries and not any(entry.header.has_tokens or entry.header.tenant for entry in entries):
            raise InputError(f"namespace {namespace_id[:12]} holds no token ids: its engine must run with keep_tokens")
        ends = [end for entry in entries for end in _ends(entry, pins.within(entry))]
        # A prefix that goes on in another pack, just as hot, needs no request of its own.
        passed = {(end.entry.header.parent, end.is_pinned, end.hits) for end in ends}
        self.ends = [end for end in ends if (end.last_hash, end.is_pinned, end.hits) not in passed]
        self.ends.sort(
            key=lambda end: heat(
                hits=end.hits, used_at=end.used_at, depth=end.entry.header.depth, is_pinned=end.is_pinned
            ),
            reverse=True,
        )
        parents = {entry.header.parent for entry in entries}
        self._holders = {
            block_hash: (entry, position + 1)
            for entry in entries
            for position in range(entry.blocks)
            if (block_hash := entry.header.hash_at(position)) in parents
        }

    def tokens_of(self, lora: Lora | None) -> Iterator[list[int]]:
        """Yield the tokens of this adapter's or the base model's prefixes without salt or media, the hottest first."""
        wanted = (label(lora.name), label(lora.digest)) if lora else (None, None)
        for end in self.ends:
            header = end.entry.header
            is_wanted = (header.adapter, header.adapter_digest) == wanted and not (header.tenant or header.has_media)
            if is_wanted and not isinstance(tokens := self.tokens(end), str):
                yield tokens

    def tokens(self, end: PrefixEnd) -> list[int] | str:
        pieces, entry, blocks = [], end.entry, end.blocks
        while True:
            if not entry.header.has_tokens:
                return "no_tokens"
            try:
                packed = self._catalog.encryption.kept_tokens(entry.header)
            except (OSError, DamageError):
                return "incomplete"
            if not packed:  # they are under another key
                return "no_tokens"
            pieces.append(packed[: blocks * entry.header.block_tokens * TOKEN_BYTES])
            if entry.header.parent is None:
                return unpack_tokens(b"".join(reversed(pieces)))
            if entry.header.parent not in self._holders:
                return "incomplete"
            entry, blocks = self._holders[entry.header.parent]


def _ends(entry: Entry, pinned: int) -> Iterator[PrefixEnd]:
    """Yield the end of a prefix wherever the heat changes within a pack, and at the pack's end."""
    ends = [PrefixEnd(entry, it.end, it.end <= pinned, it.hits, it.used_at) for it in entry.split_at(pinned)]
    for end, following in zip(ends, [*ends[1:], None], strict=True):
        if following is None or (end.is_pinned, end.hits) != (following.is_pinned, following.hits):
            yield end
