"""Where a store's files are, who owns them, and which folders may become a store."""

import contextlib
import errno
import os
import re
import shlex
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from kvoffload.errors import DamageError, InputError, StoreError
from kvoffload.format.header import ENCRYPTED_FORMAT, PLAIN_FORMAT
from kvoffload.settings import SECOND_SETTINGS_FILE, SETTINGS_FILE
from kvoffload.tiers.disk.mounts import mount_of

# An empty file whose name carries the version: it appears atomically and has no content to damage.
_MARKER = re.compile(r"kvoffload-format-([0-9]+)")
_FOUND_ON_FRESH_VOLUMES = {"lost+found", ".snapshot", ".snapshots", ".zfs", ".DS_Store", ".gitkeep"}
_PUT_THERE_BEFOREHAND = {SETTINGS_FILE, SECOND_SETTINGS_FILE, "fingerprints"}
_NETWORK_FILESYSTEMS = re.compile(r"nfs4?|cifs|smb3|ceph|lustre|beegfs|fuse\.(glusterfs|sshfs|s3fs|gcsfuse|juicefs)")
_LOCAL_FILESYSTEMS = re.compile(r"ext[234]|xfs|btrfs|zfs|f2fs|bcachefs|jfs|reiserfs|nilfs2|tmpfs|ramfs|rootfs|overlay|")
ASIDE_SUFFIX = ".aside"


class Layout:
    """The paths within a store's folder, and the creation of files that all of its users can work with."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.plain_marker, self.encrypted_marker = (
            root / f"kvoffload-format-{it}" for it in (PLAIN_FORMAT, ENCRYPTED_FORMAT)
        )
        self.packs = root / "packs"
        self.incoming = root / "incoming"
        self.index = root / "index"
        self.namespaces = root / "namespaces"
        self.pins = root / "pins"
        self.tombstones = root / "tombstones"
        self.live = root / "live"  # a file or two for each running process
        self.drives = root / "drives"  # only in a store that has had any
        self.write_lock = root / "write.lock"
        self.read_lock = root / "read.lock"
        self.queue_lock = root / "queue.lock"
        self.counters = root / "counters.json"
        self.speeds = root / "speeds.json"
        self.ranks = root / "ranks.json"
        self.folders = (self.packs, self.incoming, self.index, self.namespaces, self.pins, self.tombstones)

    def holds_store(self) -> bool:
        """Return whether the folder is a store: False if it is missing or empty. Raise if it must not become one."""
        try:
            names = set(os.listdir(self.root))
        except FileNotFoundError:
            names = set()
        except NotADirectoryError:
            raise InputError(f"{self.root} is a file or lies under one, but a store is a folder") from None
        except OSError as error:
            raise StoreError(f"cannot open the store at {self.root}: {error.strerror}") from None
        if kind := network_filesystem(self.root):
            raise StoreError(
                f"{self.root} is on a network filesystem ({kind}), where the index's locks and memory map are unsafe: "
                "keep the store on a local disk, and use the network one as the shared tier"
            )
        is_marked = self._check_format(names)
        if linked := [folder for folder in self.folders if folder.is_symlink()]:
            raise StoreError(f"{linked[0]} is a symbolic link, but a store's folders must lie inside it")
        if is_marked or {self.packs.name, self.write_lock.name, self.read_lock.name} <= names:
            return True
        # Another process may have begun to create the store while we listed it.
        if (foreign := sorted(names - _FOUND_ON_FRESH_VOLUMES - _PUT_THERE_BEFOREHAND)) and not self.is_marked():
            raise InputError(
                f"{self.root} is not empty and not a kvoffload store (it holds {foreign[0]!r}): "
                "give a new or empty folder. If it holds another cache, such as vLLM's or LMCache's, "
                f"`kvoffload migrate scan {shlex.quote(str(self.root))}` says what can be carried over"
            )
        return bool(foreign)

    def create(self) -> None:
        """Makes whatever is missing of the store."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self.is_marked():
            os.close(self.open_or_create(self.plain_marker))
        for folder in self.folders:
            self.make_folder(folder)

    def is_marked(self) -> bool:
        return self.plain_marker.exists() or self.is_encrypted()

    def is_encrypted(self) -> bool:
        return os.path.lexists(self.encrypted_marker)

    def mark_encrypted(self) -> None:
        """Mark the store as format 2, in place of format 1."""
        if not self.is_encrypted():
            os.close(self.open_or_create(self.encrypted_marker))
        self.plain_marker.unlink(missing_ok=True)

    def restore(self) -> None:
        """Recreate folders that were deleted under a live process, but not the root, which may be a lost mount."""
        self._check_format(os.listdir(self.root))
        self.create()

    def make_folder(self, folder: Path) -> None:
        owner = self._owner()
        with contextlib.suppress(FileExistsError):
            folder.mkdir(mode=0o700)
            with open_folder(folder) as descriptor:
                _set_owner_and_mode(descriptor, owner, private=0o700, shared=0o2770)

    def create_file(self, path: Path) -> int:
        """A descriptor of a new file that every user of the store can read, cut and delete."""
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            _set_owner_and_mode(descriptor, self._owner(), private=0o600, shared=0o660)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def new_file_rights(self) -> tuple[int, int, int]:
        """The owner, group and mode that `create_file` would give, each as -1 where a new file has it anyway."""
        owner = self._owner()
        is_shared, is_root = bool(owner.st_mode & stat.S_IWGRP), os.geteuid() == 0
        is_foreign = is_shared or (is_root and (owner.st_uid, owner.st_gid) != (0, os.getegid()))
        return owner.st_uid if is_root else -1, owner.st_gid if is_foreign else -1, 0o660 if is_shared else -1

    def open_or_create(self, path: Path) -> int:
        with contextlib.suppress(FileNotFoundError):
            return open_regular(path, os.O_RDWR)
        try:
            return self.create_file(path)
        except FileExistsError:
            return open_regular(path, os.O_RDWR)

    def replace_file(self, path: Path, data: bytes, *, durable: bool = True) -> None:
        """Write a file atomically. With `durable`, the new content also survives power loss."""
        aside = path.with_name(f".{os.urandom(8).hex()}{ASIDE_SUFFIX}")
        try:
            with open(self.create_file(aside), "wb") as file:
                file.write(data)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            aside.replace(path)
        finally:
            aside.unlink(missing_ok=True)
        if durable:
            with open_folder(path.parent.resolve()) as folder:
                os.fsync(folder)

    def _check_format(self, names: Iterable[str]) -> bool:
        """Whether there is a marker. Raises if it is a newer format's."""
        versions = [int(match[1]) for name in names if (match := _MARKER.fullmatch(name))]
        if versions and max(versions) > ENCRYPTED_FORMAT:
            raise StoreError(
                f"the store at {self.root} has format {max(versions)} and this kvoffload reads up to format "
                f"{ENCRYPTED_FORMAT}: upgrade kvoffload"
            )
        return bool(versions)

    def _owner(self) -> os.stat_result:
        # The packs folder names the first user; the root of a mounted volume often belongs to root.
        try:
            return self.packs.lstat()
        except FileNotFoundError:
            return self.root.stat()


def _set_owner_and_mode(descriptor: int, owner: os.stat_result, private: int, shared: int) -> None:
    is_shared, is_root = bool(owner.st_mode & stat.S_IWGRP), os.geteuid() == 0
    # Not every filesystem has owners, and not every user is in the owning group.
    with contextlib.suppress(OSError):
        if is_root or is_shared:
            os.fchown(descriptor, owner.st_uid if is_root else -1, owner.st_gid)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, shared if is_shared else private)


@contextlib.contextmanager
def open_folder(path: Path | str) -> Iterator[int]:
    """Yield a descriptor of a folder. A link is refused, so that nothing done through it can leave the store."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def open_regular(path: Path | str, flags: int = os.O_RDONLY, folder: int | None = None) -> int:
    """Opens a file without following a link to it or waiting on a pipe in its place."""
    try:
        descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.EISDIR, errno.ENXIO):
            raise DamageError(f"{path} is not a regular file") from None
        raise
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise DamageError(f"{path} is not a regular file")
    return descriptor


def read_small_file(path: Path, max_bytes: int) -> bytes:
    with open(open_regular(path), "rb") as file:
        if os.fstat(file.fileno()).st_size > max_bytes:
            raise DamageError(f"{path} is larger than {max_bytes} bytes")
        return file.read()


def allocated_bytes(path: Path) -> int:
    try:
        return path.lstat().st_blocks * 512
    except FileNotFoundError:
        return 0


def doubt_about_filesystem(path: Path) -> str | None:
    if _LOCAL_FILESYSTEMS.fullmatch(kind := filesystem_type(path)):
        return None
    return f"{kind} is not known to be a local filesystem, and the index's locks and memory map need one"


def network_filesystem(path: Path) -> str | None:
    """Return the type of the path's filesystem if that is a network's."""
    return kind if _NETWORK_FILESYSTEMS.fullmatch(kind := filesystem_type(path)) else None


def filesystem_type(path: Path) -> str:
    """Return the type of the path's filesystem, such as ext4 or nfs4, or nothing if the system does not say."""
    return mount_of(path).kind
