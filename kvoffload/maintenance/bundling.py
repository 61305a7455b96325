"""Export to a bundle, and import from one."""

import contextlib
import os
import stat
import tempfile
import time
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from kvoffload.errors import InputError
from kvoffload.keys import KEY_SCHEMA
from kvoffload.keys.hashing import HASH_BYTES
from kvoffload.maintenance import bundle_pins
from kvoffload.maintenance.bundle import BundleReader, BundleWriter
from kvoffload.maintenance.copy.block_table import BlockTable, CopySide
from kvoffload.maintenance.copy.ends import Progress, Route
from kvoffload.maintenance.copy.job import CopyJob
from kvoffload.maintenance.copy.local import LocalTier
from kvoffload.maintenance.copy.report import CopyReport
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.disk.tables import Tables
from kvoffload.tiers.key_file import configured_keyring
from kvoffload.tiers.opening import open_or_create
from kvoffload.tiers.records import Pin

ORIGIN = "bundle"


def export_bundle(
    catalog: Catalog,
    stream: IO[bytes] | None,
    *,
    namespace_ids: Collection[str] | None = None,
    hottest: int | None = None,
    progress: Progress = lambda done, total: None,
) -> CopyReport:
    """Write the blocks and pins of these namespaces, or of all. Without a stream it only plans."""
    tier = LocalTier(catalog, asks_fleet=False)
    described, usage = tier.namespaces(), catalog.read(Tables.usage)
    wanted, left_out = {}, Counter[tuple[str, str, int]]()
    for row in usage:
        if namespace_ids is None or row.namespace in namespace_ids:
            if row.key_schema == KEY_SCHEMA and row.namespace in described:
                wanted[row.namespace] = described[row.namespace]
            else:
                reason = "undescribed" if row.key_schema == KEY_SCHEMA else "stale"
                left_out[reason, row.namespace, row.part] += row.blocks
    current = {name: it for name, it in described.items() if it.key_schema == KEY_SCHEMA}
    chosen = current.keys() if namespace_ids is None else current.keys() & set(namespace_ids)
    pins = bundle_pins.that_fit(held := [it for it in catalog.records.pins.all().values() if it.namespace in chosen])
    wanted |= {pin.namespace: described[pin.namespace] for pin in pins}  # a prefix may be pinned before it is stored
    numbers = {namespace_id: number for number, namespace_id in enumerate(wanted)}
    keyring = catalog.encryption.keyring
    for entry in catalog.entries() if keyring else ():
        if entry.header.namespace in wanted and not keyring.can_read(entry.header):
            left_out["other_key", entry.header.namespace, entry.header.part] += entry.blocks
    writer = BundleWriter(stream, compress=tier.settings.compression == "zstd", keyring=keyring)
    with contextlib.closing(BlockTable()) as table:
        for segment in tier.segments(*wanted):
            table.add(numbers[segment.header.namespace], CopySide.SOURCE, segment)
        routes = [Route.unchanged(namespace) for namespace in wanted.values()]
        job = CopyJob(table, routes, tier, writer, origin=None, hottest=hottest)
        if stream is not None:
            writer.begin(list(wanted.values()), pins)
            job.apply(progress)
            writer.end()
        report = _completed(job.report(), left_out, pins)
    if len(pins) < len(held):
        report.problems.append(f"a bundle has no room for the oldest {len(held) - len(pins):,} of {len(held):,} pins")
    return report


def import_bundle(
    root: Path,
    stream: IO[bytes],
    name: str,
    *,
    trusts_plain: bool = False,
    dry_run: bool = False,
    progress: Progress = lambda done, total: None,
) -> CopyReport:
    """Checks the whole bundle, and only then adds the hottest of it that fit. The store is made if it is missing."""
    layout = Layout(root)
    layout.holds_store()  # refuses a foreign folder before a long read
    keyring = configured_keyring(root)
    with contextlib.ExitStack() as stack:
        spool = None
        if not stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
            nearest = next(folder for folder in (root, *root.parents) if folder.exists())
            spool = stack.enter_context(tempfile.TemporaryFile(dir=nearest if os.access(nearest, os.W_OK) else None))
        reader = BundleReader(stream, name, spool, keyring.with_plain() if trusts_plain else keyring)
        table = stack.enter_context(contextlib.closing(BlockTable()))
        current = [namespace for namespace in reader.namespaces.values() if namespace.key_schema == KEY_SCHEMA]
        numbers = {namespace.id: number for number, namespace in enumerate(current)}
        left_out = Counter[tuple[str, str, int]]()
        for segment in reader.segments():
            if (number := numbers.get(segment.header.namespace)) is None:
                left_out["stale", segment.header.namespace, segment.header.part] += segment.blocks
            else:
                table.add(number, CopySide.SOURCE, segment)

        catalog = Catalog(layout, writable=False) if dry_run else open_or_create(root, "on")
        tier = LocalTier(stack.enter_context(contextlib.closing(catalog)))
        for segment in tier.segments(*numbers):
            table.add(numbers[segment.header.namespace], CopySide.TARGET, segment)
        job = CopyJob(table, [Route.unchanged(namespace) for namespace in current], reader, tier, origin=ORIGIN)

        def is_purged(pin: Pin) -> bool:
            fate = table.decision(numbers[pin.namespace], pin.hashes[:HASH_BYTES])
            return fate is not None and fate.name == "purged"

        offered = (pin for pin in reader.pins if pin.namespace in numbers)
        pins = bundle_pins.to_import(catalog, offered, time.time_ns(), is_purged)
        if not dry_run:
            tier.sweep()
            for pin in pins:  # first, so that a busy engine cannot evict the blocks in between
                catalog.records.add_namespace(reader.namespaces[pin.namespace])
                layout.make_folder(layout.pins)
                catalog.records.pins.add(pin)
            job.apply(progress)
        return _completed(job.report(), left_out, pins)


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[IO[bytes]]:
    """Yield a private file that gets its name once it is complete. Pipes and devices are written as they are."""
    if path.is_dir():
        raise InputError(f"{path} is a folder: name a file")
    if path.exists() and not path.is_file():
        with path.open("wb") as stream:
            yield stream
        return
    path = path.resolve()
    try:
        descriptor, aside = tempfile.mkstemp(".partial", f".{path.name[:64]}.", path.parent)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    try:
        with open(descriptor, "wb") as stream:
            yield stream
            stream.flush()
            os.fsync(descriptor)  # its source may be gone a moment later
        os.replace(aside, path)
    finally:
        Path(aside).unlink(missing_ok=True)


def _completed(report: CopyReport, blocks_by_part: Counter[tuple[str, str, int]], pins: Collection[Pin]) -> CopyReport:
    """Add the pins to a report, and the blocks that were left out before its plan was made."""
    report.pins = len(pins)
    most = Counter[tuple[str, str]]()
    for (reason, namespace_id, _), blocks in blocks_by_part.items():
        most[reason, namespace_id] = max(most[reason, namespace_id], blocks)
    for (reason, _), blocks in most.items():
        report.dropped[reason] = report.dropped.get(reason, 0) + blocks
    return report
