"""Opens a store's folder, for an engine or for maintenance, and edits its lasting settings."""

import contextlib
import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvoffload import settings as settings_module
from kvoffload.errors import InputError, StoreError
from kvoffload.settings import ENV_PREFIX, SECOND_SETTINGS_FILE, SETTINGS_FILE, Settings
from kvoffload.tiers.disk import crashes, locks
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.layout import Layout, doubt_about_filesystem
from kvoffload.units import format_size

_EDITOR_SECONDS = 1.0
_log = logging.getLogger("kvoffload")


def required_path(store: Path | None) -> Path:
    if store is None:
        raise InputError(f"no store was given: name its folder, or set {ENV_PREFIX}STORE")
    return store


def open_existing(root: Path, *, writable: bool) -> Catalog:
    """Open a store for maintenance. It never creates one, and unless `writable` it changes nothing."""
    layout = Layout(root)
    if not layout.holds_store():
        raise InputError(f"there is no kvoffload store at {root}")
    _check_access(layout, os.W_OK if writable else os.R_OK)
    return _open_writable(layout) if writable else Catalog(layout, writable=False)


def open_or_create(root: Path, mode: str) -> Catalog:
    """A store that exists but cannot be written is opened for reading."""
    layout = Layout(root)
    exists = layout.holds_store()
    if doubt := doubt_about_filesystem(root):
        _log.warning("the store at %s may not be safe: %s", root, doubt)
    if exists:
        _check_access(layout, os.R_OK)
    if mode != "on":
        if mode == "read_only" and not root.exists():
            raise InputError(f"there is no kvoffload store at {root} to read from")
        return Catalog(layout, writable=False)
    try:
        layout.create()
        _check_access(layout, os.W_OK)
    except (OSError, StoreError) as error:
        cause = getattr(error, "strerror", None) or error
        if not exists:
            raise StoreError(f"cannot create a store at {root}: {cause}") from None
        _log.warning("the store at %s is read-only, so nothing new is saved: %s", root, cause)
        return Catalog(layout, writable=False)
    return _open_writable(layout)


def join(catalog: Catalog, disk_size: int | None) -> int | None:
    """Count this process among the store's users. If it gives a `disk_size`, return the limit that then holds.

    Its size becomes the store's, unless that would lower the limit under others that are running.
    """
    root = catalog.layout.root
    with locks.turn_at(root, _EDITOR_SECONDS) if disk_size else contextlib.nullcontext():
        has_company = bool(disk_size) and crashes.is_in_use(catalog.layout)
        crashes.register(catalog)
        if not disk_size:
            return None
        remembered: int | None = settings_module.file_values(root).get("disk_size")
        if has_company and disk_size < (limit := remembered or Settings.disk_size):
            _log.warning(
                "disk_size stays %s, since other processes use the store. To lower it: kvoffload config --store %s "
                "disk_size=%s",
                *(format_size(limit), shlex.quote(str(root)), _exact_size(disk_size)),
            )
            return limit
        if disk_size != remembered:
            _edit(catalog, {"disk_size": _exact_size(disk_size)})
    return disk_size


def remember_drives(catalog: Catalog, drives: Sequence[Path]) -> None:
    """Make these the store's drives. One that is left out takes no more packs, and keeps those that it has."""
    if tuple(drives) != settings_module.file_values(catalog.layout.root).get("drives", ()):
        set_lasting(catalog, {"drives": list(map(str, drives)) or None})
        catalog.drives.refresh()


def set_lasting(catalog: Catalog, changes: Mapping[str, object]) -> None:
    """Write settings into the store's own file, which live engines follow. None unsets one."""
    # Editors take turns, so that none undoes another's change. One that is frozen holds up no off switch.
    with locks.turn_at(catalog.layout.root, _EDITOR_SECONDS):
        _edit(catalog, changes)


def _edit(catalog: Catalog, changes: Mapping[str, object]) -> None:
    root = catalog.layout.root
    if (text := settings_module.edited_file(root, changes)) is not None:
        catalog.layout.replace_file(root / SETTINGS_FILE, text.encode())
    (root / SECOND_SETTINGS_FILE).unlink(missing_ok=True)


def _exact_size(size: int) -> str | int:
    units = (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("TB", 10**12), ("GB", 10**9), ("MB", 10**6))
    return next((f"{size // unit}{name}" for name, unit in units if size % unit == 0), size)


def _open_writable(layout: Layout) -> Catalog:
    crashes.check_after_crashes(catalog := Catalog(layout, writable=True))
    _merge_second_settings_file(catalog)
    return catalog


def _merge_second_settings_file(catalog: Catalog) -> None:
    """Links are left alone, since whoever deploys them would lose their hold on the settings. Both files then count."""
    first, second = (catalog.layout.root / name for name in (SETTINGS_FILE, SECOND_SETTINGS_FILE))
    with contextlib.suppress(OSError, InputError):
        if second.exists() and not (first.is_symlink() or second.is_symlink()):
            set_lasting(catalog, {})


def _check_access(layout: Layout, access: int) -> None:
    for folder in (layout.root, *layout.folders):
        with contextlib.suppress(FileNotFoundError):
            owner = folder.stat()
            if not os.access(folder, access | os.X_OK, effective_ids=True):
                raise StoreError(
                    f"uid {os.geteuid()} cannot {'write to' if access == os.W_OK else 'read'} {folder}, "
                    f"which belongs to uid {owner.st_uid} and gid {owner.st_gid}"
                    + (" and is on a read-only mount" if os.statvfs(folder).f_flag & os.ST_RDONLY else "")
                )
