"""Rewrites the shared tier's packs under the first encryption key. Each goes only once its successor is there."""

import functools
from collections.abc import Iterator

from kvoffload.format.header import Header
from kvoffload.format.keyring import Keyring
from kvoffload.format.pack import repack
from kvoffload.maintenance.copy.ends import Progress
from kvoffload.maintenance.encrypting import KeyChangeReport
from kvoffload.maintenance.rewriting import batches
from kvoffload.maintenance.shared import inventory
from kvoffload.tiers.entry import Entry
from kvoffload.tiers.shared import controls, key_ids, names, reports
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.reading import is_current, read_blocks
from kvoffload.tiers.shared.tombstones import SharedTombstones
from kvoffload.tiers.shared.writing import mark_content


def convert(link: Link, keyring: Keyring, *, trusts_plain: bool, dry_run: bool, progress: Progress) -> KeyChangeReport:
    keyring = keyring.with_plain() if trusts_plain else keyring
    report, tombstones = KeyChangeReport.under(keyring), SharedTombstones(link)
    link.storage.ttl = reports.fleet_ttl(link)
    if trusts_plain and not dry_run and not controls.is_encrypted(controls.read(link)):
        controls.change(link, {controls.ENCRYPTED: "true"})  # first, so that no node adds more plain packs
    objects, converted = list(inventory.objects(link)), set[str]()

    def wanted() -> Iterator[Entry]:
        for done, (item, found) in enumerate(inventory.read_heads(link, objects)):
            progress(done, len(objects))
            if isinstance(found, Entry):
                yield from [found] if report.takes(found.header, keyring) else ()
            elif isinstance(found, Header):  # a mark, which an older release wrote with checksums of plain blocks
                if trusts_plain and not dry_run and any(found.checksums) and not tombstones.cover_now(found):
                    link.replace(item.name, mark_content(found))
            elif (parsed := names.parse(item.name)) and parsed.key_id in keyring.ids[1:]:
                report.dropped["damaged"] += 1
                link.delete([] if dry_run else [item.name])

    for batch in batches(wanted()):
        purged = [entry for entry in batch if tombstones.cover_now(entry.header)]
        report.dropped.update("purged" for _ in purged)
        kept = [entry for entry in batch if entry not in purged]
        rewrite = functools.partial(_rewrite, link, keyring, tombstones)
        counts = [entry.blocks for entry in kept] if dry_run else link.each(rewrite, kept)
        for entry, valid_blocks in zip(kept, counts, strict=True):
            if valid_blocks is not None:
                report.count(entry, valid_blocks)
        if not dry_run:
            link.sync()
            link.delete([names.pack_of(entry.header) for entry in batch])
            converted.update(entry.header.namespace for entry in batch)
    for namespace_id in converted:
        key_ids.announce(link, namespace_id, report.key_id, retired=keyring.ids[1:])
    return report


def _rewrite(link: Link, keyring: Keyring, tombstones: SharedTombstones, entry: Entry) -> int | None:
    """Return how many of the pack's blocks were valid, or None if it has expired meanwhile."""
    blocks = read_blocks(link, entry, 0, entry.blocks, keyring=keyring)
    if len(blocks) < entry.blocks and not is_current(link, entry):
        return None
    if len(blocks):
        pack = repack(entry.header, blocks, b"", keyring)
        name = names.pack_of(pack.header)
        # If the name is taken, a node has uploaded these blocks under the new key, or an earlier run has.
        if link.create(name, b"".join((pack.head, pack.payload.data))) and tombstones.cover_now(pack.header):
            link.delete([name])
    return len(blocks)
