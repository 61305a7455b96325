"""Adds blocks to the shared tier, sending only those that it lacks. Every call blocks."""

import time
from collections import deque
from collections.abc import Callable

import msgspec

from kvoffload.format.buffers import Bytes
from kvoffload.format.header import Header, encode_head
from kvoffload.format.pack import Pack, build_pack
from kvoffload.keys import Chain, Namespace
from kvoffload.tiers.entry import Entry, Stretch
from kvoffload.tiers.rates import CodecTrials
from kvoffload.tiers.shared import key_ids, names, records
from kvoffload.tiers.shared.reading import REMEMBER_SECONDS, Reader
from kvoffload.tiers.shared.recent import Recent
from kvoffload.tiers.shared.storage import SharedError

_LOST_RACES = 3
_NAMESPACES = 16
_LATEST_UPLOADS = 8192

Source = Callable[[int, int], tuple[Chain, Bytes] | None]
"""Gives leading blocks of [start, stop), under a chain that says when and by what they were computed."""


def mark_content(header: Header) -> bytes:
    """A mark is a hint for nodes with any key or none, so it is plain, and has nothing that depends on the KV."""
    blank = {"checksums": bytes(8 * header.blocks), "payload_checksum": b"", "codec": "raw", "ends": ()}
    return encode_head(msgspec.structs.replace(header, key_id=None, tag=b"", **blank), b"")


class Writer:
    def __init__(self, reader: Reader, compression: Callable[[], str]) -> None:
        self._reader, self._link, self._setting = reader, reader.link, compression
        self._trials = CodecTrials(is_remote=True)
        self.announced: Recent[bool] = Recent(8192, REMEMBER_SECONDS)  # namespaces and marks
        self.namespaces: Recent[Namespace] = Recent(_NAMESPACES, REMEMBER_SECONDS)
        self._landed: deque[tuple[float, Entry]] = deque(maxlen=_LATEST_UPLOADS)

    def write(self, chain: Chain, part: int, start: int, stop: int, source: Source) -> bool:
        """Completes blocks [start, stop) of one cell. False if the source runs out, or its blocks are purged."""
        position, lost_races, entry = start, 0, None
        self.announce(chain.namespace)  # first, or a purge by model might not find the packs
        while position < stop:
            if run := self._reader.covering(chain, part, position):
                position, entry = run.stop, run.entry
            elif (pack := self._pack(part, position, source(position, stop))) is None:
                return False
            elif created := self._create(chain, pack):
                position, entry = position + created.blocks, created
            elif (lost_races := lost_races + 1) == _LOST_RACES:
                raise SharedError("a name is taken, but its object cannot be read")
            if entry and part == names.marked_part(chain.namespace):
                self._mark(chain, entry, min(position, stop))
        return True

    def uploaded_since(self, moment: float) -> list[Entry]:
        """Return the latest packs whose upload ended after this time of the monotonic clock."""
        return [entry for landed_at, entry in self._landed.copy() if landed_at >= moment]

    def announce(self, namespace: Namespace) -> None:
        if not self.announced.get(namespace.id):
            key_ids.announce(self._link, namespace.id, self._reader.keyring.writing_id)
            records.add_namespace(self._link, namespace)
            self.announced.put(namespace.id, True)
            self.namespaces.put(namespace.id, namespace)

    def _pack(self, part: int, start: int, given: tuple[Chain, Bytes] | None) -> Pack | None:
        if given is None:
            return None
        (chain, blocks), link_rate = given, self._link.write_rate.bytes_per_second()
        compress = self._trials.should_compress(self._setting(), link_rate, blocks, chain.namespace.parts[part].dtype)
        pack = build_pack(
            chain, part, start, blocks, compress=compress, keep_tokens=False, keyring=self._reader.keyring
        )
        return None if self._reader.is_purged(pack.header) else pack

    def _create(self, chain: Chain, pack: Pack) -> Entry | None:
        name = names.pack_of(pack.header)
        self._reader.clear_way(chain, pack.header.part, pack.header.depth)
        if not self._link.create(name, b"".join((pack.head, pack.payload.data))):
            return None
        entry = Entry(pack.header, len(pack.head), (Stretch(pack.header.blocks, pack.header.created_at, 0),))
        self._reader.seen.put(name, entry)
        self._landed.append((time.monotonic(), entry))
        self._link.counters.add("uploaded.blocks", pack.header.blocks)
        if self._reader.is_purged(pack.header):  # since the upload began
            self._link.delete([name])
        return entry

    def _mark(self, chain: Chain, entry: Entry, stop: int) -> None:
        """A mark holds its checkpoint's header, by which a purge knows whose it is. Writing it again renews it."""
        places = ((position, span) for position in (entry.header.depth, stop - 1) for span in names.MARK_SPANS)
        for name in dict.fromkeys(names.mark_over(chain, *place) for place in places):
            if not self.announced.get(name) and not self._reader.is_purged(entry.header):
                self._link.replace(name, mark_content(entry.header))
                self.announced.put(name, True)
