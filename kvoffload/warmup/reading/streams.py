"""From a file's bytes to its text: compression, encoding, and lines of bounded length."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import zstandard

from kvoffload.errors import InputError
from kvoffload.units import KIB, MIB

MAX_RECORD_LENGTH = 16 * MIB
TOO_LONG = "it is longer than the limit of 16 MiB"
NOT_TEXT = "it holds bytes that are not valid UTF-8: save the file as UTF-8"
READ_ERRORS = (OSError, EOFError, zlib.error, zstandard.ZstdError, InputError)

_MOST_BLANK_LINES = 100_000
_HEAD_BYTES = 256 * KIB
_SURROGATE = re.compile("[\ud800-\udfff]")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook: unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook: save it as CSV",
    b"PAR1\x15": "a Parquet file: convert it to JSON Lines",
    b"\xfd7zXZ": "compressed with xz: pipe it through xzcat",
    b"BZh91AY": "compressed with bzip2: pipe it through bzcat",
    b"%PDF-": "a PDF: extract its text",
}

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


def open_text(binary: IO[bytes]) -> tuple[str, IO[str]]:
    """The beginning of the text, and a stream of all of it with its line ends as they are."""
    head, stream = _peek(binary)
    if head.startswith(b"\x1f\x8b"):
        head, stream = _peek(gzip.GzipFile(fileobj=stream))
    elif head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":  # pzstd begins with a skippable frame
        frames = _expand_zstd(stream)
        head, stream = _peek(io.BufferedReader(_Chunks(b"", lambda: next(frames, b""))))
    encoding = _encoding(head)
    text = io.TextIOWrapper(stream, encoding, errors="kvoffload.mark", newline="")
    return head.decode(encoding, errors="replace"), text


def bounded_lines(text: IO[str]) -> Iterator[str | None]:
    """Each line with its end, or None for one above the limit, which is never held whole."""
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
    head, failure = b"", None
    try:
        while len(head) < _HEAD_BYTES and (chunk := stream.read1(_HEAD_BYTES)):
            head += chunk
    except READ_ERRORS as error:
        failure = error  # raised once the lines before it have been read

    def more() -> bytes:
        if failure:
            raise failure
        return bytes(stream.read1(_HEAD_BYTES)) if len(head) >= _HEAD_BYTES else b""

    return head, io.BufferedReader(_Chunks(head, more), _HEAD_BYTES)


def _expand_zstd(stream: IO[bytes]) -> Iterator[bytes]:
    """The library's own reader takes a file that was cut short for a whole one."""
    frame = None
    while data := stream.read(KIB):  # so little, since a kibibyte can expand to 32 MiB
        while data:
            frame = frame or zstandard.ZstdDecompressor().decompressobj()
            if expanded := frame.decompress(data):
                yield expanded
            frame, data = (None, frame.unused_data) if frame.eof else (frame, b"")
    if frame:
        raise EOFError("the compressed file is cut short")


def _encoding(head: bytes) -> str:
    if found := next((name for mark, name in _MARKS if head.startswith(mark)), None):
        return found
    if foreign := next((what for magic, what in _FOREIGN.items() if head.startswith(magic)), None):
        raise InputError(f"it is {foreign}")
    sample = head[: 4 * KIB]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 8 > 8 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    if sample.count(0) > len(sample) / 16 + 1 or sample.startswith((b"\x89PNG", b"\xff\xd8\xff")):
        raise InputError("it is not text")
    return "utf-8-sig"
