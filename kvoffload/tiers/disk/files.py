"""Reads, writes, cuts and deletes pack files, with direct I/O where the filesystem has it."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import mmap
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from kvoffload.errors import DamageError
from kvoffload.format.header import PAGE_BYTES, Header, decode_head, head_length, round_up
from kvoffload.tiers.disk import locks
from kvoffload.tiers.disk.layout import Layout, open_folder, open_regular
from kvoffload.units import MIB

if TYPE_CHECKING:
    from kvoffload.format.pack import Pack

_O_DIRECT = getattr(os, "O_DIRECT", 0)
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ECANCELED)
_NAME = re.compile(r"[0-9a-f]{32}\.pack")


class PackFiles:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.direct = bool(_O_DIRECT)  # until the filesystem refuses it

    def path(self, pack_id: str) -> Path:
        return self._layout.packs / f"{pack_id}.pack"

    def ids(self) -> list[str]:
        return [name.removesuffix(".pack") for name in _pack_names(self._layout.packs)]

    def some_ids(self, most: int) -> list[str]:
        """Return the ids of up to `most` packs, without listing them all."""
        with contextlib.suppress(FileNotFoundError), os.scandir(self._layout.packs) as found:
            names = (it.name.removesuffix(".pack") for it in found if _NAME.fullmatch(it.name))
            return list(itertools.islice(names, most))
        return []

    def exceed(self, count: int) -> bool:
        return len(self.some_ids(count + 1)) > count

    def read_head(self, pack_id: str) -> tuple[Header, bytes, int, int]:
        """The header, the packed tokens, where the payload begins, and the length of the file."""
        descriptor = open_regular(self.path(pack_id))
        try:
            head = os.pread(descriptor, PAGE_BYTES, 0)
            if (length := head_length(head)) > len(head):
                head = os.pread(descriptor, length, 0)
            header, tokens = decode_head(head)
            if header.id != pack_id:
                raise DamageError("it holds another pack")
            return header, tokens, length, os.fstat(descriptor).st_size
        finally:
            os.close(descriptor)

    def read(self, pack_id: str, offset: int, into: memoryview) -> int:
        """Reads from a page boundary into whole pages of aligned memory. Returns how many bytes the file had."""
        descriptor = open_regular(self.path(pack_id))
        try:
            self._use_direct(descriptor)
            return self._read(descriptor, offset, into)
        finally:
            os.close(descriptor)

    def incoming_path(self, pack_id: str) -> Path:
        return self._layout.incoming / f"{pack_id}.pack"

    def write_aside(self, pack: Pack) -> int:
        """Write a pack into `incoming`. The descriptor marks it as a live writer's until `close_aside`."""
        descriptor = locks.create_locked(self._layout, self.incoming_path(pack.header.id))
        try:
            self._use_direct(descriptor)
            self._write(descriptor, pack)
        except BaseException:
            self.close_aside(pack.header.id, descriptor, is_published=False)
            raise
        return descriptor

    def close_aside(self, pack_id: str, descriptor: int, *, is_published: bool) -> None:
        if not is_published:
            with contextlib.suppress(OSError):  # then it is swept as a dead writer's
                self.incoming_path(pack_id).unlink()
        locks.release(descriptor)

    def publish(self, pack_id: str) -> None:
        os.rename(self.incoming_path(pack_id), self.path(pack_id))

    def trim(self, lengths: Mapping[str, int]) -> dict[str, OSError | DamageError]:
        """Cut files down to their lengths, or delete them at 0, following no link. Return those that resisted."""
        failures: dict[str, OSError | DamageError] = {}
        with contextlib.suppress(FileNotFoundError), open_folder(self._layout.packs) as folder:
            for pack_id, length in lengths.items():
                try:
                    _trim(f"{pack_id}.pack", length, folder)
                except FileNotFoundError:
                    continue
                except (OSError, DamageError) as error:
                    failures[pack_id] = error
        return failures

    def abandoned(self, *, delete: bool) -> dict[Path, int]:
        """The files that dead writers left in `incoming`, with their sizes. A live writer holds a lock on its file."""
        found = {}
        for name in _pack_names(self._layout.incoming):
            with contextlib.suppress(OSError, DamageError), open_folder(self._layout.incoming) as folder:
                descriptor = open_regular(name, folder=folder)
                try:
                    if locks.try_lock(descriptor):
                        size = os.fstat(descriptor).st_blocks * 512
                        os.unlink(name, dir_fd=folder) if delete else os.stat(name, dir_fd=folder)
                        found[self._layout.incoming / name] = size
                finally:
                    os.close(descriptor)
        return found

    def _read(self, descriptor: int, offset: int, into: memoryview) -> int:
        done = 0
        while done < len(into):
            try:
                count = os.preadv(descriptor, [into[done:]], offset + done)
            except OSError as error:
                self._fall_back(descriptor, error)
                continue
            done += count
            if not count or (done < len(into) and offset + done >= os.fstat(descriptor).st_size):
                break
        return done

    def _write(self, descriptor: int, pack: Pack) -> None:
        # Direct I/O takes whole, aligned pages, so the head and the payload's last bytes go through pages of their own.
        payload, whole = pack.payload.data, pack.payload.size - pack.payload.size % PAGE_BYTES
        ends = memoryview(mmap.mmap(-1, len(pack.head) + PAGE_BYTES))
        ends[: len(pack.head) + len(payload) - whole] = pack.head + payload[whole:]
        head, body = ends[: len(pack.head)], [payload[:whole], ends[len(pack.head) : round_up(pack.size) - whole]]
        if whole < MIB:
            self._write_at(descriptor, [head, *body], 0)
        else:
            # With a small head in front of it, a large write was measured to take a quarter longer.
            self._write_at(descriptor, body, len(head))
            self._write_at(descriptor, [head], 0)
        if pack.size % PAGE_BYTES:
            os.ftruncate(descriptor, pack.size)

    def _write_at(self, descriptor: int, pieces: list[memoryview], offset: int) -> None:
        while pieces := [piece for piece in pieces if len(piece)]:
            try:
                count = os.pwritev(descriptor, pieces, offset)
            except OSError as error:
                self._fall_back(descriptor, error)
                continue
            if not count:
                raise OSError(errno.EIO, "the disk accepts no more bytes")
            offset += count
            for place, piece in enumerate(pieces):
                pieces[place], count = piece[count:], max(0, count - len(piece))

    def _use_direct(self, descriptor: int) -> None:
        try:
            if self.direct:
                fcntl.fcntl(descriptor, fcntl.F_SETFL, _O_DIRECT)
        except OSError:
            self.direct = False

    def _fall_back(self, descriptor: int, error: OSError) -> None:
        """Goes on through the page cache if direct I/O was what failed, and raises otherwise."""
        if error.errno != errno.EINVAL or not fcntl.fcntl(descriptor, fcntl.F_GETFL) & _O_DIRECT:
            raise error
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)


def _trim(name: str, length: int, folder: int) -> None:
    if not length:
        os.unlink(name, dir_fd=folder)
        return
    descriptor = open_regular(name, os.O_WRONLY, folder)
    try:
        status = os.fstat(descriptor)
        if status.st_size > length:
            if status.st_nlink > 1:
                raise OSError(errno.EMLINK, "cutting it would also cut its other hard links", name)
            os.ftruncate(descriptor, length)
    finally:
        os.close(descriptor)


def is_damage(error: OSError | DamageError) -> bool:
    """Whether a failed read is the pack's fault, and not this process running short of something."""
    return not isinstance(error, TimeoutError) and getattr(error, "errno", None) not in _SHORTAGES


def _pack_names(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if _NAME.fullmatch(name)]
    except FileNotFoundError:
        return []
