"""Checks a store, or an empty folder meant for one, and the machine around it."""

import contextlib
import os
import shlex
import shutil
import stat
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import entry_points
from pathlib import Path

from kvoffload import settings
from kvoffload.errors import InputError, KVOffloadError, StoreError
from kvoffload.inspection import disk_speed
from kvoffload.inspection.check import Check, check_filesystem
from kvoffload.inspection.disk_speed import DiskSpeed
from kvoffload.inspection.drive_checks import check_drives
from kvoffload.inspection.models import TokenSize, token_size
from kvoffload.keys import KEY_SCHEMA
from kvoffload.tiers.disk import space
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.disk.tables import Tables
from kvoffload.tiers.measured import read_speeds
from kvoffload.units import MIB, NS_PER_SECOND, format_size

_ENGINE_HOOKS = "kvoffload.inspection"
_SLOW_READS = 200 * MIB


def examine(root: Path, model: str | None) -> list[Check]:
    if not os.path.lexists(root):
        raise InputError(f"there is no kvoffload store or folder at {root}")
    layout = Layout(root)
    try:
        exists = layout.holds_store()
    except StoreError as error:
        remedy = "use a local folder that the engine's user owns" if os.access(root, os.R_OK) else _give_access(root)
        return [Check("store", "failed", str(error), remedy), _routines(), *_engines()]
    with contextlib.closing(Catalog(layout, writable=False)) as catalog:
        permissions = _permissions(layout)
        is_readable = exists and permissions.status != "failed"
        size = token_size(model, catalog if is_readable else None) if model else None
        checks = [check_filesystem(root), permissions]
        try:
            values = settings.resolve({"store": root})
            checks += [_mode(values), *_encryption(catalog, values)]
        except (InputError, OSError) as error:
            values = settings.Settings()
            checks.append(Check("settings", "failed", str(error), "correct it: engines refuse to start with it"))
        try:
            checks += _contents(catalog) if is_readable else ()
            used = catalog.read(lambda tables: tables.totals.disk_bytes) if is_readable else 0
            if not catalog.drives.listed:
                checks.append(_space(catalog, values, used))
            elif is_readable and catalog.drives.writable():
                checks.append(_space_of_drives(catalog, values))
        except (KVOffloadError, OSError) as error:
            checks.append(
                Check("index", "failed", str(error), "end the process that is stuck, or run kvoffload verify")
            )
        of_drives, speeds = check_drives(catalog, values.min_free)
        checks += [*of_drives, *_speed(None if catalog.drives.listed else root, speeds, values, size)]
        return [*checks, *_measured(catalog.layout), _routines(), *_engines()]


def _give_access(root: Path) -> str:
    return f"run as the engine's user, or chown -R {os.geteuid()} {shlex.quote(str(root))}"


def _permissions(layout: Layout) -> Check:
    root, uid = layout.root, os.geteuid()
    folders = [folder for folder in (root, *layout.folders) if os.path.exists(folder)]

    def lacking(access: int) -> Path | None:
        return next((path for path in folders if not os.access(path, access | os.X_OK, effective_ids=True)), None)

    if folder := lacking(os.R_OK):
        return Check("permissions", "failed", f"uid {uid} cannot read {folder}", _give_access(root))
    if folder := lacking(os.W_OK):
        remedy = "mount it writable" if os.statvfs(folder).f_flag & os.ST_RDONLY else _give_access(root)
        return Check("permissions", "warning", f"uid {uid} cannot write to {folder}, so it could save nothing", remedy)
    if layout.packs in folders and all(path.stat().st_mode & stat.S_IXOTH for path in (root, layout.packs)):
        finding = "every user of this machine can enter the store, and KV reveals prompts"
        return Check("permissions", "warning", finding, f"chmod -R o-rwx {shlex.quote(str(root))}")
    return Check("permissions", "ok", f"uid {uid} can read and write")


def _mode(values: settings.Settings) -> Check:
    if values.mode == "on":
        return Check("settings", "ok", "valid, and mode is on")
    return Check("settings", "warning", f"mode is {values.mode}", "kvoffload config mode=on, or unset KVOFFLOAD_MODE")


def _encryption(catalog: Catalog, values: settings.Settings) -> Iterator[Check]:
    try:
        keyring = catalog.encryption.keyring
    except InputError as error:
        yield Check("encryption", "failed", str(error), "correct it: engines refuse to start with it")
        return
    if keyring:
        older = f", and also reads {', '.join(map(str, keyring.ids[1:]))}" if keyring.ids[1:] else ""
        yield Check("encryption", "ok", f"{values.encryption_key_file} encrypts under key {keyring.writing_id}{older}")
    elif catalog.layout.is_encrypted():
        finding = "the store is encrypted, and an engine without its key misses and saves nothing"
        yield Check("encryption", "warning", finding, f"set {settings.ENV_PREFIX}ENCRYPTION_KEY_FILE, here too")


def _contents(catalog: Catalog) -> Iterator[Check]:
    if catalog.index.is_sealed() and catalog.state().rebuild:
        finding = "a rebuild has not ended, so older packs miss"
        yield Check("index", "warning", finding, "leave the engine running, or run kvoffload gc, which finishes it")
    elif catalog.index.is_sealed() or not catalog.files.exceed(0):
        yield Check("index", "ok", "in use as it was last written")
    else:
        finding = "lost, touched from outside or left unsynced before a reboot, so each reading command builds its own"
        yield Check("index", "warning", finding, "start an engine or run kvoffload gc, which rebuild it")
    if damaged := catalog.records.unreadable():
        yield Check("records", "failed", f"cannot read {', '.join(map(str, damaged))}", "run kvoffload verify")
    if ahead := catalog.records.tombstones.ahead():
        until = datetime.fromtimestamp(max(it.purged_at for it in ahead.values()) // NS_PER_SECOND, UTC)
        finding = f"a purge is dated {until:%Y-%m-%d %H:%M} UTC, which is ahead of this clock"
        remedy = "check the clocks. Engines go on caching, and at that time lose what the purge matches once more"
        yield Check("clock", "warning", finding, remedy)
    if stale := sum(row.disk_bytes for row in catalog.read(Tables.usage) if row.key_schema != KEY_SCHEMA):
        finding = f"{format_size(stale)} are of another key schema and never served"
        yield Check("key_schema", "warning", finding, "kvoffload gc --stale, once no other release uses the store")


def _space(catalog: Catalog, values: settings.Settings, used: int) -> Check:
    spare, limit = -space.free_space_shortfall(catalog, values), values.disk_size
    figures = {"free_bytes": shutil.disk_usage(catalog.layout.root).free}
    if spare + used <= 0:
        finding = "the filesystem is below min_free, so nothing is saved"
        return Check("space", "failed", finding, "free some space, or lower min_free", figures)
    if spare + used < limit:
        finding = f"disk_size is {format_size(limit)}, but the filesystem has room for {format_size(spare + used)}"
        return Check("space", "warning", finding, "use a larger volume, or lower disk_size", figures)
    return Check("space", "ok", f"the filesystem has room for all {format_size(limit)} of disk_size", None, figures)


def _space_of_drives(catalog: Catalog, values: settings.Settings) -> Check:
    room = sum(catalog.read(lambda tables: space.rooms_if_emptied(catalog, tables, values)).values())
    spaces = {drive.device: it for drive, it in space.measure(catalog.drives.writable()).items()}
    figures, limit = {"free_bytes": sum(it.free_bytes for it in spaces.values())}, format_size(values.disk_size)
    finding = f"disk_size is {limit} for all drives together, which have room for {format_size(room)}"
    if room < values.disk_size:
        return Check("space", "warning" if room else "failed", finding, "add drives, or lower disk_size", figures)
    return Check("space", "ok", finding, None, figures)


def _speed(
    root: Path | None, of_drives: list[DiskSpeed], values: settings.Settings, size: TokenSize | None
) -> Iterator[Check]:
    """Measure the store's folder, or without a `root` add up its drives."""
    if size:
        tokens = values.disk_size // size.bytes
        finding = f"{format_size(size.bytes)} a token, by {size.source}; disk_size holds {tokens:,} tokens"
        yield Check("model", "ok", finding, None, {"bytes_per_token": size.bytes, "capacity_tokens": tokens})
    try:
        speeds = [disk_speed.measure(root)] if root else of_drives
    except OSError as error:
        yield Check("disk_speed", "warning", f"not measured: {error.strerror}", "run doctor where it can write")
        return
    if not speeds:
        return
    speed = DiskSpeed(sum(it.write for it in speeds), sum(it.read for it in speeds), all(it.is_direct for it in speeds))
    if speed.is_direct:
        yield Check("direct_io", "ok", "available")
    else:
        finding = "not available, so KV is copied through the page cache and crowds it"
        yield Check("direct_io", "warning", finding, "use ext4 or XFS on a local disk")
    finding = f"reads {format_size(speed.read)}/s, writes {format_size(speed.write)}/s"
    finding += "" if root else ", as the sum over its drives"
    figures = {"read_bytes_per_second": int(speed.read), "write_bytes_per_second": int(speed.write)}
    if speed.read < _SLOW_READS:
        yield Check("disk_speed", "warning", finding, "use a local NVMe disk, or raise ram_size", figures)
    else:
        yield Check("disk_speed", "ok", finding, None, figures)
    if size:
        rate = int(speed.read / size.bytes)
        finding = f"loading from this disk beats a prefill that is slower than {rate:,} tokens a second"
        yield Check("break_even", "ok", finding, None, {"tokens_per_second": rate})


def _measured(layout: Layout) -> Iterator[Check]:
    """Report the speeds of loading and prefill that the last engine measured under its own traffic."""
    last = next(reversed(read_speeds(layout).values()), None)
    if last and last.break_even and (rate := last.tiers.get("disk")):
        finding = f"the last engine loaded {rate:,.0f} tokens a second from disk, and prefilled {last.break_even:,.0f}"
        figures = {"disk_tokens_per_second": int(rate), "prefill_tokens_per_second": int(last.break_even)}
        verdict = "" if rate > last.break_even else ", so the disk pays only while requests queue"
        yield Check("measured", "ok", finding + verdict, None, figures)


def _routines() -> Check:
    from kvoffload import native  # which needs numpy

    if cause := native.why_missing():
        finding = f"kvoffload runs without them, since {cause}, so copies and disk I/O are slower"
        return Check("c_routines", "warning", finding, native.REMEDY)
    return Check("c_routines", "ok", "installed")


def _engines() -> Iterator[Check]:
    for hook in entry_points(group=_ENGINE_HOOKS):
        yield hook.load().check_version()
