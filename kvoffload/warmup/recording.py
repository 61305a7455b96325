"""A folder of recorded requests: private JSON Lines files, of which the oldest make room for the newest."""

import asyncio
import contextlib
import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import aiofiles
import msgspec

from kvoffload.errors import InputError
from kvoffload.settings import parse_flag, parse_path, parse_share
from kvoffload.units import GIB, MIB, parse_size
from kvoffload.warmup.engines import is_warmup
from kvoffload.warmup.reading import MAX_RECORD_LENGTH
from kvoffload.warmup.reading.labels import may_save
from kvoffload.warmup.reading.sources import RECORDED_FILES

_VARIABLE = "KVOFFLOAD_RECORD_{}"
_FILES_KEPT = 16
_MAX_QUEUED_BYTES = 64 * MIB
_BATCH_BYTES = MIB  # parsing holds the GIL, which the server's own loop needs
_SECONDS_BETWEEN_WARNINGS = 60.0
_SECONDS_TO_FINISH = 2.0


@dataclass(frozen=True)
class Options:
    folder: Path
    size: int = GIB  # of all files together
    sample: float = 1.0
    salted: bool = False

    @classmethod
    def from_environment(cls) -> "Options":
        def value(name: str, parse: Callable[[str], Any], default: object) -> Any:
            try:
                return parse(given) if (given := os.environ.get(_VARIABLE.format(name), "").strip()) else default
            except InputError as error:
                raise InputError(f"{_VARIABLE.format(name)}: {error}") from None

        if (folder := value("DIR", parse_path, None)) is None:
            raise InputError(f"{_VARIABLE.format('DIR')} must name a folder")
        if (size := value("SIZE", parse_size, cls.size)) < MIB:
            raise InputError(f"{_VARIABLE.format('SIZE')} must be at least 1MiB")
        return cls(folder, size, value("SAMPLE", parse_share, cls.sample), value("SALTED", parse_flag, cls.salted))


class RecordedRequest(NamedTuple):
    route: str
    body: bytes
    at: datetime


class RequestLog:
    """A bounded queue, and the one task that empties it into this process's file."""

    def __init__(self, options: Options, log: logging.Logger) -> None:
        self.options, self._log = options, log
        self._queue: deque[RecordedRequest] = deque()
        self._queued_bytes = self._file_bytes = 0
        self._file: Path | None = None
        self._file_limit = options.size // _FILES_KEPT
        self._writer: asyncio.Task[None] | None = None
        self._warned_at = -math.inf

    def add(self, request: RecordedRequest) -> None:
        """Queue a request, or leave it out if the queue is full. It never waits, and needs a running event loop."""
        if self._queued_bytes + len(request.body) > _MAX_QUEUED_BYTES:
            self._warn("its disk does not keep up")
            return
        self._queue.append(request)
        self._queued_bytes += len(request.body)
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._drain())

    async def finish(self) -> None:
        """Wait briefly for what is queued to be written."""
        if self._writer:
            await asyncio.wait([self._writer], timeout=_SECONDS_TO_FINISH)

    async def _drain(self) -> None:
        while self._queue:
            batch, size = [], 0
            while self._queue and size < _BATCH_BYTES:
                batch.append(request := self._queue.popleft())
                size += len(request.body)
            try:
                await self._write(deque(filter(None, await asyncio.to_thread(list, map(self._line, batch)))))
            except OSError as error:
                self._warn(str(error))
            finally:
                self._queued_bytes -= size

    def _line(self, request: RecordedRequest) -> bytes | None:
        """Return a request's line, or None if it is not to be recorded."""
        try:
            fields = msgspec.json.decode(request.body, type=dict[str, msgspec.Raw])
            parameters = msgspec.json.decode(fields.pop("kv_transfer_params", b"null"))
            salt = msgspec.json.decode(fields.get("cache_salt", b"null"))
            if (
                is_warmup(parameters)
                or not may_save({"kv_transfer_params": parameters})
                or (salt and not self.options.salted)
            ):
                return None
            record = msgspec.json.encode({"time": request.at, "url": request.route, "body": fields})
            line = msgspec.json.format(record, indent=-1) + b"\n"
        except (ValueError, RecursionError):
            return None
        if len(line) <= min(MAX_RECORD_LENGTH, self._file_limit):
            return line
        self._warn(f"one is larger than 16MiB, or than a sixteenth of {_VARIABLE.format('SIZE')}")
        return None

    async def _write(self, lines: deque[bytes]) -> None:
        while lines:
            if self._file is None or self._file_bytes + len(lines[0]) > self._file_limit:
                self._file, self._file_bytes = await asyncio.to_thread(self._next_file), 0
            data = bytearray()
            while lines and self._file_bytes + len(data) + len(lines[0]) <= self._file_limit:
                data += lines.popleft()
            path, self._file = self._file, None  # a failure may leave half a line, after which nothing may follow
            async with aiofiles.open(path, "ab", opener=_open_private) as file:
                await file.write(data)
            self._file, self._file_bytes = path, self._file_bytes + len(data)

    def _next_file(self) -> Path:
        """Delete the oldest files, whichever process wrote them, until there is room for one more, and name that."""
        folder = self.options.folder
        folder.mkdir(0o700, parents=True, exist_ok=True)
        room = self.options.size - self._file_limit
        for path in sorted(folder.glob(RECORDED_FILES), reverse=True):
            with contextlib.suppress(FileNotFoundError):
                # Each failed write leaves a file, which must not pile up for being small.
                if (room := room - max(path.stat().st_size, self._file_limit // _FILES_KEPT)) < 0:
                    path.unlink()
        return folder / f"requests-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{os.getpid()}.jsonl"

    def _warn(self, cause: str) -> None:
        if time.monotonic() >= self._warned_at + _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            self._log.warning("kvoffload left requests out of %s: %s", self.options.folder, cause)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
