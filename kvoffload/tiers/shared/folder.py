"""The shared tier's objects on a shared filesystem. It relies on link and rename being atomic, and on no lock."""

import contextlib
import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from kvoffload.errors import DamageError
from kvoffload.tiers.disk.layout import Layout, open_folder, open_regular
from kvoffload.tiers.shared.durability import sync_filesystem
from kvoffload.tiers.shared.names import CONTROLS, INCOMING, TOMBSTONES
from kvoffload.tiers.shared.storage import ROOT, DeniedError, Listed, Operation, SharedError, Slice, Storage

_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


class Folder(Storage):
    PERMISSIONS: ClassVar[Mapping[Operation, str]] = {
        "create": "write access to the tier's folders",
        "read": "read access to the tier's files",
        "list": "read access to the tier's folders",
        "delete": "write access to the tier's folders",
    }

    def __init__(self, base: Path, *, create: bool, mount: str | None) -> None:
        self._base, self._root, self.mount = base, base / ROOT, mount
        self._may_create = create
        self._owner = Layout(base)  # files are private to the folder's owner, or to its group if that may write

    def read(self, name: str, start: int, stop: int) -> Slice | None:
        with self._explained():
            try:
                with open(open_regular(self._root / name), "rb") as file:
                    size = os.fstat(file.fileno()).st_size
                    file.seek(start)
                    return Slice(memoryview(file.read(max(0, min(stop, size) - start))), size)
            except DamageError:  # a link or a pipe
                return Slice(memoryview(b""), 0)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE):  # the latter: deleted by another host just now
                    raise
            self._check_base()
        return None

    def create(self, name: str, data: bytes) -> bool:
        with self._explained(), self._written_aside(name, data, durable=False) as aside:
            try:
                os.link(aside, self._root / name)
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno not in _NO_HARD_LINKS:
                    raise
                if os.path.lexists(self._root / name):
                    return False
                aside.rename(self._root / name)  # if two writers get here at once, the loser's blocks are missed
        return True

    def replace(self, name: str, data: bytes) -> None:
        with self._explained(), self._written_aside(name, data, durable=True) as aside:
            aside.replace(self._root / name)

    def delete(self, names: Sequence[str]) -> None:
        with self._explained():
            for name in names:
                (self._root / name).unlink(missing_ok=True)

    def list(self, folder: str) -> Iterator[Listed]:
        with self._explained():
            self._check_base()
            yield from self._walk(folder)

    def sync(self) -> None:
        with self._explained():
            sync_filesystem(self._root)

    def make_durable(self) -> None:
        """The files are synced as they are written, and their names here."""
        with self._explained():
            for folder in (self._root / TOMBSTONES, self._root / CONTROLS, self._root, self._base.resolve()):
                with contextlib.suppress(FileNotFoundError), open_folder(folder) as descriptor:
                    os.fsync(descriptor)

    def _walk(self, folder: str) -> Iterator[Listed]:
        with contextlib.suppress(FileNotFoundError), os.scandir(self._root / folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    yield from self._walk(f"{folder}/{entry.name}")
                    continue
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    yield Listed(f"{folder}/{entry.name}", status.st_size, status.st_mtime)

    @contextlib.contextmanager
    def _written_aside(self, name: str, data: bytes, *, durable: bool) -> Iterator[Path]:
        aside = self._root / INCOMING / os.urandom(16).hex()
        self._make_folder(aside.parent)
        self._make_folder((self._root / name).parent)
        try:
            with open(self._owner.create_file(aside), "wb") as file:
                file.write(data)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            yield aside
        finally:
            aside.unlink(missing_ok=True)

    def _make_folder(self, folder: Path) -> None:
        if folder == self._base:
            self._check_base()
        elif not folder.is_dir():
            self._make_folder(folder.parent)
            self._owner.make_folder(folder)

    def _check_base(self) -> None:
        """A lost mount is an outage. Taken for an empty tier, it would hide purges and fill the disk beneath it."""
        if self.mount and not self._root.is_dir() and not os.path.ismount(self.mount):
            raise SharedError(f"nothing is mounted at {self.mount}; if the tier has moved for good, mkdir {self._root}")
        if self._may_create:
            self._base.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._may_create = False
        self._base.stat()
        if self.mount is None:
            real = self._base.resolve()
            self.mount = str(next(filter(os.path.ismount, (real, *real.parents))))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = DeniedError if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS) else SharedError
            raise kind(f"{error.filename or self._base}: {error.strerror}") from None
