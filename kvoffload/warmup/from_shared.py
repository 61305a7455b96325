"""Fills a node's disk with the fleet's hottest prefixes. It needs no engine, since nothing is computed."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

from kvoffload.errors import DamageError, InputError, StoreError
from kvoffload.format.header import PAGE_BYTES
from kvoffload.keys import KEY_SCHEMA, Chain, Lora, Namespace, Part
from kvoffload.maintenance.copy.local import LocalTier
from kvoffload.maintenance.selection import select_namespaces
from kvoffload.maintenance.shared import inventory
from kvoffload.maintenance.shared.heat import FleetHits, HotRange
from kvoffload.settings import Settings
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.commit import SaveDroppedError
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.hosts import read_ranks
from kvoffload.tiers.opening import open_or_create, required_path
from kvoffload.tiers.records import dated
from kvoffload.tiers.shared import names, reports
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.purges import FleetPurges
from kvoffload.tiers.shared.reading import Piece, Reader, head_bytes
from kvoffload.warmup.budget import Budget
from kvoffload.warmup.clock import Clock
from kvoffload.warmup.report import Planned, WarmupProgress

_CELLS_AT_ONCE = 8


def warm_from_shared(
    settings: Settings, model: str | None, budget: Budget, report: WarmupProgress, clock: Clock
) -> None:
    """Download the fleet's hottest prefixes, and evict nothing. What is here already counts towards the budget."""
    path = required_path(settings.store)
    if settings.shared is None:
        raise InputError("no shared tier was given: pass --shared URL, or set KVOFFLOAD_SHARED")
    with inventory.connected(settings.shared) as link:
        with inventory.temporary_catalog(link) as known:
            chosen = select_namespaces(known, (), [model]) if model else None
            namespaces = {
                name: namespace
                for name, namespace in known.records.namespaces().items()
                if namespace.key_schema == KEY_SCHEMA and (chosen is None or name in chosen)
            }
        with contextlib.closing(open_or_create(path, "off" if report.summary.dry_run else "on")) as catalog:
            if not (catalog.writable or report.summary.dry_run):
                raise StoreError(f"the store at {path} cannot be written")
            _Filling(catalog, link, settings.ttl or reports.fleet_ttl(link), report, clock).run(
                FleetHits(link).stages(namespaces), budget
            )


class _Filling:
    def __init__(self, catalog: Catalog, link: Link, ttl: float, report: WarmupProgress, clock: Clock) -> None:
        self._link, self._report, self._clock = link, report, clock
        self._tier, purges = LocalTier(catalog, asks_fleet=False), FleetPurges(catalog, link)
        self._catch_up = purges.catch_up
        self._catch_up()
        self._disk = DiskTier(catalog, self._tier.settings, Counters())
        self._disk.bars = purges.cover
        self._reader = Reader(link, purges.cover, lambda: False, self._disk.keyring, lambda: ttl)
        self._gone: set[tuple[Namespace, bytes]] = set()
        self._filled: list[Chain] = []
        self._ranks = read_ranks(catalog.layout)

    def run(self, stages: Iterator[HotRange], budget: Budget) -> None:
        left, room, ends_at = budget.bytes, self._tier.room(), time.monotonic() + budget.seconds
        for stage in self._for_this_host(stages):
            self._catch_up()
            chain, specs = stage.chain, [stage.chain.namespace.parts[part] for part in stage.parts]
            if (
                specs[0].window is None
                and stage.start
                and (chain.namespace, chain.hashes[stage.start - 1]) in self._gone
            ):
                self._skip(stage, stage.start)
                continue
            block_bytes, held = sum(spec.block_bytes for spec in specs), self._held(stage)
            heads = sum(self._overhead(spec) * len(names.cells(spec, held, len(chain))) for spec in specs)
            stop = int(min(len(chain), stage.start + left / block_bytes, held + max(0, room - heads) / block_bytes))
            if stop > stage.start and time.monotonic() < ends_at:
                reached = self._fill(stage._replace(chain=chain.head(stop)), min(held, stop), block_bytes)
                left -= (reached - stage.start) * block_bytes
                room -= max(0, reached - held) * block_bytes + heads
            if stop < len(chain) or time.monotonic() >= ends_at:
                self._report.summary.stopped = "budget"
                break
        for chain in reversed(self._filled):  # the hottest came first, which would also make them the first to go
            self._tier.touch(chain)
        self._report.summary.confirmed = not self._report.summary.dry_run

    def _for_this_host(self, stages: Iterator[HotRange]) -> Iterator[HotRange]:
        """Yield the stages without the ranks that the namespace's last engine here had on other hosts."""
        for stage in stages:
            namespace = stage.chain.namespace
            ranks = self._ranks.get(namespace.id)
            if parts := [at for at in stage.parts if ranks is None or namespace.parts[at].rank in ranks]:
                yield stage._replace(parts=parts)

    def _fill(self, stage: HotRange, held: int, block_bytes: int) -> int:
        """Download a stage, and return how many of its blocks are here afterwards."""
        chain, report = stage.chain, self._report
        # A checkpoint's tokens are those of the full-attention blocks beside it, if there are any.
        parts = chain.namespace.parts
        rank = min(self._ranks.get(chain.namespace.id) or [parts[0].rank])
        own = [index for index, part in enumerate(parts) if part.rank == rank]
        lead = next((index for index in own if parts[index].window is None), own[0])
        tokens, reached = chain.namespace.block_tokens * (lead in stage.parts), len(chain)
        if held < reached and report.summary.dry_run:
            new = reached - held
            report.tell(
                Planned(chain.hashes[-1].hex()[:12], stage.hits, reached * tokens, new * tokens, new * block_bytes)
            )
        elif held < reached:
            self._download(stage, held)
            reached = self._held(stage)
            self._filled += [chain.head(reached)] if reached > held else []
        report.add(tokens=(reached - stage.start) * tokens, cached_tokens=(held - stage.start) * tokens)
        report.add(bytes=max(0, reached - held) * block_bytes)
        if reached < len(chain):
            self._skip(stage, reached)
        else:
            report.add(prompts=1, **{"cached" if held == reached else "warmed": 1})
        return reached

    def _download(self, stage: HotRange, start: int) -> None:
        chain = stage.chain

        def fetch(part: int, cell: tuple[int, int]) -> list[Piece]:
            pieces: list[Piece] = []
            with contextlib.suppress(DamageError):
                pieces.extend(self._reader.pieces(chain, part, *cell))
            return pieces

        work = [
            (part, cell) for part in stage.parts for cell in names.cells(chain.namespace.parts[part], start, len(chain))
        ]
        try:
            for (part, _), pieces in self._link.stream(lambda item: fetch(*item), work, _CELLS_AT_ONCE):
                self._clock.left(0)
                for piece in pieces:
                    self._tier.put(_owned(chain, piece), part, piece.start, piece.blocks, lambda: None)
        except SaveDroppedError as dropped:
            if dropped.reason == "disk_full":
                raise StoreError("the filesystem is at its floor of free space") from None

    def _overhead(self, spec: Part) -> int:
        """Return what a pack takes besides its blocks. Their tags fit one page."""
        return head_bytes(names.stride(spec)) + (PAGE_BYTES if self._disk.keyring else 0)

    def _held(self, stage: HotRange) -> int:
        stop = len(stage.chain)
        ends = self._disk.search(
            stage.chain, lambda search: [search.first_missing(p, stage.start, stop) for p in stage.parts]
        )
        return max(stage.start, min(ends))

    def _skip(self, stage: HotRange, start: int) -> None:
        self._report.add(prompts=1)
        self._report.skip("gone from the shared tier")
        if stage.chain.namespace.parts[stage.parts[0]].window is None:
            self._gone.update((stage.chain.namespace, block_hash) for block_hash in stage.chain.hashes[start:])


def _owned(chain: Chain, piece: Piece) -> Chain:
    """Return a chain with the keys and labels of a piece's own pack, since nothing vouches for the hot lists."""
    header, hashes = piece.header, list(chain.hashes)
    hashes[header.depth : piece.stop] = map(header.hash_at, range(piece.stop - header.depth))
    if header.depth and header.parent:
        hashes[header.depth - 1] = header.parent
    chain = replace(chain, hashes=(header.root, *hashes[1:]))
    lora = Lora(header.adapter or "", header.adapter_digest) if header.adapter_digest else None
    return replace(dated(chain, header), tenant=header.tenant, lora=lora, has_media=header.has_media)
