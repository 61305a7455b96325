"""What a store shows about the point where one chain stops hitting."""

import functools
import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from kvoffload.format.header import Header
from kvoffload.inspection.listing import moment
from kvoffload.inspection.tree import Span, kept_tokens
from kvoffload.keys import Chain, Namespace
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.search import Search
from kvoffload.tiers.disk.tables import LiveTables
from kvoffload.tiers.disk.visibility import Visibility
from kvoffload.tiers.entry import Entry, entry_key
from kvoffload.tiers.hosts import read_ranks
from kvoffload.tiers.records import labels_of
from kvoffload.tiers.tier import Holdings, LocalHoldings, RamRuns
from kvoffload.warmup.prompt import common_length

QUOTED_TOKENS = 12

_MOST_SIBLINGS = 256  # whose kept tokens are read; the most recently used come first


class Reason(msgspec.Struct):
    kind: str
    message: str
    details: dict[str, Any] = {}


def absence(position: int) -> Reason:
    message = f"The block at token {position:,} was never stored or has been evicted: the store cannot tell which."
    return Reason("absent", message)


class Evidence:
    def __init__(self, catalog: Catalog, ttl: float, is_purged: Callable[[Header], bool] | None = None) -> None:
        """`is_purged` is for a store whose fleet may have purges that it has not yet heard of."""
        self._catalog, self._tables = catalog, LiveTables(catalog.read)
        self._visible, self._ranks = (
            Visibility(catalog.records, ttl, {}, catalog.hides),
            read_ranks(catalog.layout),
        )
        self._is_purged = is_purged or catalog.records.tombstones.summary().cover

    def parts(self, namespace: Namespace) -> list[int]:
        """Return the parts that this host answers for."""
        ranks = self._ranks.get(namespace.id)
        return [at for at, part in enumerate(namespace.parts) if ranks is None or part.rank in ranks]

    def hit(self, chain: Chain, ram: RamRuns) -> int:
        """Return the blocks that a lookup would hit, less those missing from the files. No checksum is read."""

        def usable(entry: Entry) -> int:
            return 0 if self._is_purged(entry.header) else min(self._visible(entry), self._on_disk(entry))

        return LocalHoldings(chain, ram, Search(self._tables, chain, usable)).hit(self._ranks.get(chain.namespace.id))

    def reasons(self, chain: Chain, tokens: Sequence[int], hit: int, ram: RamRuns) -> list[Reason]:
        position, indexed = hit * chain.namespace.block_tokens, Search(self._tables, chain, lambda entry: entry.blocks)
        held = LocalHoldings(chain, ram, indexed)
        if (most := held.hit(self._ranks.get(chain.namespace.id))) > hit:
            return [self._withheld([run.entry for run in indexed.needed(most) if run.stop > hit], position)]
        if reasons := list(self._missing_parts(chain, held, hit)):
            return reasons
        runs = indexed.runs(0, 0, hit) if chain.namespace.parts[0].window is None else []
        last = runs[-1].entry if runs and runs[-1].stop == hit else None
        if self._was_stored(chain, hit, last):
            message = f"The block at token {position:,} was stored and is gone: evicted, deleted or found damaged."
            return [Reason("removed", message)]
        return [*self._divergence(chain, tokens, hit, last), *self._purges(chain), absence(position)]

    def _on_disk(self, entry: Entry) -> int:
        status = self._catalog.files.status(entry.header.id)
        return entry.header.blocks_within(status.st_size - entry.payload_offset) if status else 0

    def _withheld(self, entries: Sequence[Entry], position: int) -> Reason:
        where = f"Blocks from token {position:,} on are in the index"
        if any(self._is_purged(entry.header) for entry in entries):
            return Reason("purged", f"{where}, but a purge bars them.")
        if hidden := [entry.header for entry in entries if self._catalog.encryption.hides(entry.header)]:
            why = self._catalog.encryption.keyring.mismatch(hidden[0].key_id)
            return Reason("other_key", f"{where}, but are {why}.", {"key_id": hidden[0].key_id})
        holders = {self._catalog.drives.of(entry.header.id) for entry in entries}
        if away := [drive for drive in self._catalog.drives.away() if drive in holders]:
            return Reason("drive_away", f"{where}, but {away[0].error()}.", {"drive": str(away[0].path)})
        if any(self._on_disk(entry) < entry.blocks for entry in entries):
            return Reason("damaged", f"{where}, but their file is missing or cut short: run kvoffload verify.")
        return Reason("expired", f"{where}, but were unused for longer than the store's ttl.")

    def _missing_parts(self, chain: Chain, held: Holdings, hit: int) -> Iterator[Reason]:
        size = chain.namespace.block_tokens
        parts = {at: chain.namespace.parts[at] for at in self.parts(chain.namespace)}
        full = {at: held.first_missing(at, 0, len(chain)) for at, part in parts.items() if part.window is None}
        shortest, longest = min(full.values(), default=len(chain)), max(full.values(), default=0)
        for at in (at for at, blocks in full.items() if blocks == shortest < longest):
            rank, group = parts[at].rank, parts[at].group
            message = f"Rank {rank} (KV group {group}) holds {shortest * size:,} tokens, where another part holds "
            details = {"rank": rank, "group": group, "tokens": shortest * size}
            yield Reason("missing_part", f"{message}{longest * size:,}. A hit needs all parts.", details)
        for at, part in parts.items() if full and shortest > hit else ():
            if part.window and held.first_missing(at, max(0, shortest - part.window), shortest) < shortest:
                message = (
                    f"Full attention is cached to token {shortest * size:,}, but rank {part.rank} has no state there "
                    f"for KV group {part.group} (a sliding window or recurrent layers). A hit ends where it has."
                )
                details = {"rank": part.rank, "group": part.group, "tokens": shortest * size}
                yield Reason("missing_checkpoint", message, details)

    def _was_stored(self, chain: Chain, hit: int, last: Entry | None) -> bool:
        """Whether the next block was once stored: a header lists blocks that were cut off, and children prove it."""
        if last and last.header.hash_at(hit - last.header.depth) == chain.hashes[hit]:
            return True
        later = (entry_key(block_hash, chain.namespace.id, 0) for block_hash in chain.hashes[hit + 1 :])
        return chain.namespace.parts[0].window is None and any(map(self._tables.entry, later))

    def _purges(self, chain: Chain) -> Iterator[Reason]:
        if (purged_at := self._catalog.records.tombstones.summary().last_purge(labels_of(chain))) is not None:
            when = moment(purged_at)
            message = f"A purge at {when:%Y-%m-%d %H:%M:%S} UTC took whatever had been computed of this prompt by then."
            yield Reason("purged", message, {"purged_at": when})

    def _divergence(self, chain: Chain, tokens: Sequence[int], hit: int, last: Entry | None) -> Iterator[Reason]:
        """Yield where the prompt parts from the stored ones that share its hit and go on with another block."""
        size, parent = chain.namespace.block_tokens, chain.hashes[hit - 1] if hit else None
        owner = (chain.tenant, chain.lora.name, chain.lora.digest) if chain.lora else (chain.tenant, None, None)
        keys = heapq.nlargest(_MOST_SIBLINGS, self._continuations.get((chain.namespace.id, parent, *owner), ()))
        entries = filter(None, (self._tables.entry(key) for _, key in keys))
        siblings = [Span(entry.header, 0, min(2, entry.blocks)) for entry in entries]  # the second is for quoting
        if last and (at := hit - last.header.depth) < last.blocks:
            siblings.append(Span(last.header, at, min(at + 2, last.blocks)))
        start, own = hit * size, list(tokens[hit * size : (hit + 1) * size])
        kept = [block for span in siblings if (block := kept_tokens(self._catalog, [span]))]
        nearest = max(kept, key=lambda block: common_length(block, own), default=None)
        shared = common_length(nearest, own) if nearest else 0
        if nearest and shared == size:
            message = (
                f"A stored prompt has the same tokens from {start:,} to {start + size - 1:,}, but not the same "
                "images, embeddings or lookahead tokens there."
            )
            yield Reason("other_media", message, {"first": start, "last": start + size - 1})
        elif nearest and start + shared:
            at = start + shared
            message = (
                f"The tokens diverge at position {at:,}: {own[shared]} here, {nearest[shared]} in a stored prompt."
            )
            yield Reason(
                "diverges", message, {"first": at, "last": at, "stored_tokens": nearest[shared:][:QUOTED_TOKENS]}
            )
        elif siblings and hit:
            message = f"A stored prompt begins alike, and diverges within tokens {start:,} to {start + size - 1:,}."
            hint = "" if chain.tenant else " With keep_tokens the exact position would be known."
            yield Reason("diverges", message + hint, {"first": start, "last": start + size - 1})

    @functools.cached_property
    def _continuations(self) -> dict[tuple[object, ...], list[tuple[int, bytes]]]:
        """Each pack's time of use and key, by the block that it follows. The index has no such table."""
        found = defaultdict(list)
        for entry in self._tables.entries():
            header = entry.header
            if header.part == 0 and not header.checkpoint and (header.parent or header.has_tokens):
                place = (header.namespace, header.parent, header.tenant, header.adapter, header.adapter_digest)
                found[place].append((entry.stretches[0].used_at, entry.key))
        return dict(found.items())
