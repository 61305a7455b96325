"""From a file's bytes to its text: compression, encoding, and lines of bounded length."""

import codecs
import io
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from xopen import xopen

from kvoffload.errors import InputError
from kvoffload.units import KIB, MIB

MAX_RECORD_LENGTH = 16 * MIB
TOO_LONG = "it is longer than the limit of 16 MiB"
NOT_TEXT = "it holds bytes that are not valid UTF-8: save the file as UTF-8"
READ_ERRORS = (OSError, InputError)

_MOST_BLANK_LINES = 100_000
_HEAD_BYTES = 256 * KIB
_READ_BYTES = 32 * KIB  # a codec gives none of a read that it cannot finish
_PZSTD = b"P*M\x18"  # a skippable frame, by which xopen does not know zstd
_SURROGATE = re.compile("[\ud800-\udfff]")
NOT_A_TEXT_FILE = (
    "it is not text in UTF-8 or UTF-16: save text as UTF-8 and an Excel workbook as CSV, unpack an archive, "
    "or name a Parquet file *.parquet"
)

# A bad byte becomes a lone surrogate, which spoils its own line and no other.
codecs.register_error("kvoffload.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


class _Chunks(io.RawIOBase):
    """A stream of some bytes that were already read, and then of whatever `more` gives."""

    def __init__(self, first: bytes, more: Callable[[], bytes]) -> None:
        self._pending, self._more = memoryview(first), more

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._pending = self._pending or memoryview(self._more())
        count = min(len(buffer), len(self._pending))
        buffer[:count], self._pending = self._pending[:count], self._pending[count:]
        return count


def open_binary(path: str | os.PathLike[str]) -> IO[bytes]:
    """Open a file without its name, so that its content and not its suffix says how it is compressed."""
    return open(os.open(path, os.O_RDONLY), "rb")


def open_text(binary: IO[bytes]) -> tuple[str, IO[str]]:
    """Return the beginning of a file's text, and a stream of all of it with its line ends as they are."""
    packed, stream = _peek(binary)
    head, stream = _peek(xopen(stream, "rb", threads=0, format="zst" if packed.startswith(_PZSTD) else None))
    encoding = json.detect_encoding(head)  # UTF-8, -16 or -32: a guess at a legacy code page would alter prompts
    beginning = head.decode(encoding, errors="replace")
    sample = beginning[: 4 * KIB]
    if sample.count("\0") + sample.count("\ufffd") > len(sample) / 8 + 1:
        raise InputError(NOT_A_TEXT_FILE)
    return beginning, io.TextIOWrapper(stream, encoding, errors="kvoffload.mark", newline="")


def bounded_lines(text: IO[str]) -> Iterator[str | None]:
    """Yield each line with its end, or None for one above the limit, which is never held whole."""
    rest_of_long_line, blank_lines = "", 0
    while line := text.readline(MAX_RECORD_LENGTH + 2):
        if (blank_lines := blank_lines + 1 if line.isspace() else 0) > _MOST_BLANK_LINES:
            raise InputError(f"it has more than {_MOST_BLANK_LINES:,} blank lines in a row")
        if line == "\n" and rest_of_long_line.endswith("\r"):  # a read ended between the two
            rest_of_long_line = ""
        elif len(line) <= MAX_RECORD_LENGTH + 1:
            rest_of_long_line = ""
            yield line
        else:
            yield None
            rest_of_long_line = line[-1]
            while rest_of_long_line and not rest_of_long_line.endswith(("\n", "\r")):
                rest_of_long_line = text.readline(MIB)


def is_text(text: str) -> bool:
    return text.isascii() or not _SURROGATE.search(text)


def _peek(stream: Any) -> tuple[bytes, IO[bytes]]:
    """Return the first bytes of a stream that may be a pipe, and a stream that begins with them again."""
    head, failure = b"", None
    try:
        while len(head) < _HEAD_BYTES and (chunk := _read_some(stream)):
            head += chunk
    except READ_ERRORS as error:
        failure = error  # raised once the lines before it have been read

    def more() -> bytes:
        if failure:
            raise failure
        return _read_some(stream) if len(head) >= _HEAD_BYTES else b""

    return head, io.BufferedReader(_Chunks(head, more), _HEAD_BYTES)


def _read_some(stream: Any) -> bytes:
    try:
        return bytes(stream.read1(_READ_BYTES))
    except EOFError:
        raise OSError("the compressed file is cut short") from None
    except Exception as error:  # each codec has an error of its own
        raise OSError(getattr(error, "strerror", None) or str(error)) from None
