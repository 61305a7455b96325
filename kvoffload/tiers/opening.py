"""Opens a store's folder, for an engine or for maintenance, and edits its lasting settings."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from kvoffload import settings as settings_module
from kvoffload.errors import InputError, StoreError
from kvoffload.settings import ENV_PREFIX, SECOND_SETTINGS_FILE, SETTINGS_FILE
from kvoffload.tiers.disk import crashes, locks
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.layout import Layout, doubt_about_filesystem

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


def set_lasting(catalog: Catalog, changes: Mapping[str, object]) -> None:
    """Write settings into the store's own file, which live engines follow. None unsets one."""
    root = catalog.layout.root
    with _turn_to_edit(root):
        if (text := settings_module.edited_file(root, changes)) is not None:
            catalog.layout.replace_file(root / SETTINGS_FILE, text.encode())
        (root / SECOND_SETTINGS_FILE).unlink(missing_ok=True)


@contextlib.contextmanager
def _turn_to_edit(root: Path) -> Iterator[None]:
    """Editors take turns, so that none undoes another's change. One that is frozen holds up no off switch."""
    descriptor, deadline = os.open(root, os.O_RDONLY | os.O_DIRECTORY), time.monotonic() + _EDITOR_SECONDS
    locks.keep_from_children(descriptor)
    try:
        locks.try_lock_until(descriptor, deadline)
        yield
    finally:
        locks.release(descriptor)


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
