"""Stamps uses on the index: each gives a chain, from its root down and in all parts, one time and its ranks.

So a parent is never older than its child, nor of a lower rank, and no rank of an engine differs from another.
"""

import time
from collections.abc import Iterable
from typing import NamedTuple

from kvoffload.format.header import Header
from kvoffload.keys import Chain
from kvoffload.policy.sharing import LONG_BLOCKS, OPEN_USES, is_recent
from kvoffload.policy.verdict import ALL_BLOCKS, Ranks, Verdict
from kvoffload.tiers.disk.search import Run
from kvoffload.tiers.disk.tables import OpenUse, Tables
from kvoffload.tiers.entry import Entry, Stretch
from kvoffload.units import NS_PER_SECOND

_CLOCK_SLACK_SECONDS = 1


class UseStamp(NamedTuple):
    """The time and the ranks that one use gives to a chain's blocks."""

    used_at: int  # no other chain has it
    ranks: Ranks
    goes_on: bool  # with an earlier save's use


def stamp_use(tables: Tables, chain: Chain, blocks: int, verdict: Verdict, start: int | None = None) -> UseStamp:
    """Return the time and ranks for a use of the chain's first `blocks` blocks. A save gives its `start`."""
    totals, ledger, now = tables.totals, tables.ledger, time.time_ns()
    if (use := (earlier := _open_use(tables, chain, start or 0))) is None:
        totals.clock, ledger.clock = max(now, totals.clock + 1), ledger.clock + 1
        others = [
            it for it in totals.open_uses if it.depth + 1 >= LONG_BLOCKS and is_recent(now - it.used_at, it.depth)
        ]
        totals.open_uses = [*others[-OPEN_USES:], use := OpenUse(totals.clock, b"", 0, ledger.clock)]
    if not verdict.is_fresh(use.began, ledger.clock):
        use.began = ledger.clock
    use.depth = max(use.depth, blocks - 1)
    use.tip = _key(chain, use.depth)
    use.is_saving = (use.is_saving or start is not None) and use.depth + 1 < len(chain)
    return UseStamp(use.used_at, verdict.ranks(use.began), earlier is not None)


def record_use(tables: Tables, runs: Iterable[Run], stamp: UseStamp, hits: int = 0) -> None:
    for run in {run.entry.header.id: run for run in runs}.values():
        tables.replace(run.entry, run.entry.used(run.positions[1], stamp.used_at, hits, stamp.ranks))


def new_entry(header: Header, payload_offset: int, stamp: UseStamp, runs: Iterable[Run] = ()) -> Entry:
    """Return a new pack's entry, whose blocks rank no lower than in the other full-attention parts among `runs`."""
    entry = Entry(header, payload_offset, (Stretch(header.blocks, stamp.used_at, 0),))
    entry = entry.used(header.blocks, stamp.used_at, 0, stamp.ranks)
    for run in runs:
        if not (header.checkpoint or run.entry.header.checkpoint) and run.stop > header.depth:
            for stretch, rank in run.entry.ranked():
                if (end := min(run.entry.header.depth + stretch.end, run.stop) - header.depth) > 0:
                    entry = entry.used(end, stamp.used_at, 0, ((ALL_BLOCKS, rank),))
    return entry


def pull_back_clock(tables: Tables) -> None:
    """After the machine's clock was ahead, bring times of use that lie in the future back to now, in their order."""
    now = time.time_ns()
    if tables.totals.clock <= now + _CLOCK_SLACK_SECONDS * NS_PER_SECOND:
        return
    tables.unrank()
    ahead = [row for key_schema in tables.key_schemas() for row in tables.by_age(key_schema, now)]
    times = {used_at: now + rank for rank, used_at in enumerate(sorted({used_at for used_at, _ in ahead}))}
    for entry in filter(None, map(tables.entry, {key for _, key in ahead})):
        stretches = tuple(it._replace(used_at=times.get(it.used_at, it.used_at)) for it in entry.stretches)
        tables.replace(entry, Entry(entry.header, entry.payload_offset, stretches, entry.ranks))
    tables.totals.clock = now + len(times)
    tables.unrank()


def _open_use(tables: Tables, chain: Chain, start: int) -> OpenUse | None:
    """Find the open use that a save from block `start` on continues, so that it need not restamp earlier packs."""
    totals, now = tables.totals, time.time_ns()
    for use in reversed(totals.open_uses):
        is_same_chain = use.depth < len(chain) and _key(chain, use.depth) == use.tip
        if is_same_chain and (use.used_at == totals.clock or start >= LONG_BLOCKS):
            return use if is_recent(now - use.used_at, use.depth) else None
    return None


def _key(chain: Chain, depth: int) -> bytes:
    return bytes.fromhex(chain.namespace.id) + chain.hashes[depth]
