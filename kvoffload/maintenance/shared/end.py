"""The shared tier as either end of a copy job, for `migrate rehome`."""

from collections.abc import Callable, Iterator, Sequence

from kvoffload.format.buffers import Bytes
from kvoffload.format.header import Header
from kvoffload.format.keyring import Keyring
from kvoffload.keys import Chain, Namespace
from kvoffload.maintenance.copy.ends import ReadResult, Segment
from kvoffload.maintenance.shared import inventory
from kvoffload.tiers.disk.commit import SaveDroppedError
from kvoffload.tiers.entry import Entry, Stretch
from kvoffload.tiers.shared import controls, names, records, reports
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.reading import Reader, is_current, is_expired, read_blocks
from kvoffload.tiers.shared.tombstones import SharedTombstones
from kvoffload.tiers.shared.writing import Writer


class SharedCopyTier:
    def __init__(self, link: Link, compression: str, keyring: Keyring) -> None:
        self._link, self._keyring = link, keyring
        self._tombstones = SharedTombstones(link)
        controls.require_key(controls.read(link), keyring, link.url)
        self._ttl = link.storage.ttl = reports.fleet_ttl(link)
        self._writer = Writer(Reader(link, self.bars, lambda: True, keyring, lambda: self._ttl), lambda: compression)

    def namespaces(self) -> dict[str, Namespace]:
        return records.read_namespaces(self._link)

    def segments(self, *namespace_ids: str) -> Iterator[Segment]:
        for entry in inventory.packs(inventory.scan(self._link, set(namespace_ids))):
            if self._keyring.trusts(entry.header) and not (
                self.bars(entry.header) or is_expired(entry.header, self._ttl)
            ):
                yield Segment(
                    entry.header, entry.blocks, ((entry.blocks, entry.header.created_at),), entry.payload_offset
                )

    def read(self, segment: Segment, first: int, stop: int) -> ReadResult:
        entry = Entry(segment.header, segment.offset, (Stretch(segment.blocks, 0, 0),))
        blocks = read_blocks(self._link, entry, first, stop, keyring=self._keyring)
        if self.bars(segment.header):
            return ReadResult(blocks[:0], "purged")
        return ReadResult(
            blocks, "evicted" if len(blocks) < stop - first and not is_current(self._link, entry) else "damaged"
        )

    def room(self) -> None:
        return None

    def is_encrypted(self) -> bool:
        return bool(self._keyring)

    def keeps_tokens(self) -> bool:
        return False

    def bars(self, header: Header) -> bool:
        return self._tombstones.cover_now(header)

    def put(self, chain: Chain, part: int, start: int, blocks: Bytes, wait_for_turn: Callable[[], None]) -> None:
        def source(first: int, stop: int) -> tuple[Chain, Bytes]:
            return chain, blocks[first - start : stop - start]

        spec = chain.namespace.parts[part]
        if start % names.stride(spec):
            wait_for_turn()  # the way to these blocks leads through the earlier ones of their cell
        if not all(
            self._writer.write(chain, part, *cell, source) for cell in names.cells(spec, start, start + len(blocks))
        ):
            raise SaveDroppedError("purged")
        wait_for_turn()

    def touch(self, chain: Chain) -> None:
        """The shared tier keeps no record of use."""

    def delete(self, segments: Sequence[Segment]) -> None:
        self._link.sync()
        list(inventory.delete(self._link, [names.pack_of(segment.header) for segment in segments]))
