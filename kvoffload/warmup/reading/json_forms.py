"""JSON Lines, JSON arrays and indented objects, a record at a time. A bad line of JSON Lines costs only itself."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import msgspec

from kvoffload.errors import InputError
from kvoffload.units import KIB, MIB
from kvoffload.warmup.prompt import Problem
from kvoffload.warmup.reading.fields import is_message, is_request
from kvoffload.warmup.reading.streams import MAX_RECORD_LENGTH, NOT_TEXT, TOO_LONG, bounded_lines

_PADDING = " \t\r\n\ufeff\x1a\x1e"  # joined files keep their byte-order marks, and old tools end a file with Ctrl-Z
_OPENS_ARRAY = re.compile(r'\[\s*(?:[\[\]{"]|[0-9]+\s*[,\]]|\Z)')
_OPENS_OBJECT = re.compile(r'\{\s*"')
_GAP = re.compile(f"[{_PADDING},]*")
_DECODER = json.JSONDecoder()  # which, unlike faster parsers, takes the NaN that Python's own logs hold
_TOO_DEEP = "it is nested too deeply, or has too long a number"
_LOOKAHEAD = 64 * KIB
# A comment or a Markdown fence on a line of its own. No line of JSON begins so, since a string holds no line end.
_REMARKS = ("#", "//", "```")
_REMARK_LINE = re.compile(r"\n[ \t]*+(?:#|//|```)[^\r\n]*+(?=[\r\n])")


class Record(NamedTuple):
    where: str
    value: Any


def looks_like_json(head: str, lines_of_title: int) -> bool:
    head = head.lstrip(_PADDING)
    if any(is_request(_value_or_none(line)) for line in _first_lines(head, lines_of_title + 1)):
        return True
    if _OPENS_OBJECT.match(head):
        return bool(lines_of_title) or is_request(_value_or_none(head))
    return bool(lines_of_title and _OPENS_ARRAY.match(head))


def read_json(head: str, text: IO[str], name: str) -> Iterator[Record | Problem]:
    head = _REMARK_LINE.sub("\n", f"\n{head.lstrip(_PADDING)}").lstrip(_PADDING)
    first, second, *_ = [*_first_lines(head, 2), "", ""]
    has_lines = first.strip() not in ("[", "{") and second[:1] == "{" and _value_or_none(second) is not None
    if _value_or_none(first) is not None or (has_lines and not first.rstrip().endswith(",")):
        return read_lines(text, name)
    if _OPENS_ARRAY.match(head) or first.strip() == "{" or (_OPENS_OBJECT.match(head) and second[:1].isspace()):
        return _read_document(text, name, is_array=head.startswith("["))
    return read_lines(text, name)


def read_lines(text: IO[str], name: str, *, is_growing: bool = False) -> Iterator[Record | Problem]:
    """Yield the record on each line. In a file that `is_growing`, a line without its end is still being written."""
    for number, line in enumerate(bounded_lines(text), 1):
        if is_growing and line and not line.endswith("\n"):
            return
        if line is None or ((line := line.strip(_PADDING)) and not line.startswith(_REMARKS)):
            try:
                yield Record(f"{name}:{number}", json_value(line and line.removesuffix(",")))
            except InputError as error:
                yield Problem(f"{name}:{number}", str(error))


def _read_document(text: IO[str], name: str, is_array: bool) -> Iterator[Record | Problem]:
    # An array of numbers or of messages is one prompt, which is known only from what it holds.
    pieces: list[Any] = []
    first_line = length = 0
    for number, (line, size, value) in enumerate(_values(text, is_array), 1):
        where = f"{name}:{line} item {number}" if is_array else f"{name}:{line}"
        if isinstance(value, InputError):
            yield Problem(where, str(value))
        elif is_array and (pieces or number == 1) and (type(value) is int or is_message(value)):
            first_line, length = first_line or line, length + size
            if length > MAX_RECORD_LENGTH:
                raise InputError(TOO_LONG)
            pieces.append(value)
        else:
            yield Record(where, value)
    if pieces:
        yield Record(f"{name}:{first_line}", pieces)


def _values(text: IO[str], is_array: bool) -> Iterator[tuple[int, int, Any]]:
    """Yield the first line, the length and the value of each top-level value or array element.

    An `InputError` stands for one that cannot be used. After bad syntax, nothing says where the next one begins.
    """
    held, at, line, wanted, has_ended, in_array = "\n", 0, 0, _LOOKAHEAD, False, False
    while True:
        while len(held) - at < wanted and not has_ended:
            has_ended = not (chunk := text.read(MIB))
            held, at = _REMARK_LINE.sub("\n", held[at:] + (chunk or "\n")), 0
        if (gap := _GAP.match(held, at)) and gap.end() > at:
            line, at = line + gap[0].count("\n"), gap.end()
        elif at == len(held):
            break
        elif is_array and held[at] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
        else:
            try:
                value, end = _DECODER.raw_decode(held, at)
            except (ValueError, RecursionError) as error:
                if not has_ended and len(held) - at <= MAX_RECORD_LENGTH:  # it may only be incomplete
                    wanted = min(2 * (len(held) - at), MAX_RECORD_LENGTH + 1)
                    continue
                yield line, 0, InputError(f"{_fault(error, len(held), at)}, so the rest of the file is not read")
                return
            yield line, end - at, InputError(TOO_LONG) if end - at > MAX_RECORD_LENGTH else _if_text(value)
            line, at, wanted = line + held.count("\n", at, end), end, _LOOKAHEAD
    if in_array:
        raise InputError("its array is never closed: the file is cut short, or a quote or bracket is missing")


def _fault(error: Exception, held: int, start: int) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return _TOO_DEEP
    is_incomplete = error.msg.startswith("Unterminated") or error.pos > held - 8  # or within a word such as false
    if is_incomplete:
        return TOO_LONG if held - start > MAX_RECORD_LENGTH else "it is cut short"
    return f"it is not JSON: {_syntax(error)}"


def _if_text(value: Any) -> Any:
    """Return the value, or an `InputError` if a string in it holds a bad byte or half a surrogate pair."""
    try:
        msgspec.json.encode(value)
    except UnicodeError:
        return InputError(NOT_TEXT)
    except (RecursionError, OverflowError):
        return InputError(_TOO_DEEP)
    return value


def json_value(source: str | None) -> Any:
    """Parse one line. None stands for a line above the limit."""
    if source is None:
        raise InputError(TOO_LONG)
    try:
        value = _if_text(_DECODER.decode(source))
    except json.JSONDecodeError as error:
        raise InputError(f"it is not JSON: {_syntax(error)} at column {error.pos + 1}") from None
    except (ValueError, RecursionError):
        raise InputError(_TOO_DEEP) from None
    if isinstance(value, InputError):
        raise value
    return value


def _syntax(error: json.JSONDecodeError) -> str:
    return error.msg.removesuffix(" at").lower()


def _value_or_none(source: str) -> Any:
    try:
        return json_value(source)
    except InputError:
        return None


def _first_lines(head: str, count: int) -> list[str]:
    lines = (found[0] for found in re.finditer(r"[^\r\n]+", head))
    return list(itertools.islice(filter(str.strip, lines), count))
