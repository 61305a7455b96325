"""CSV and TSV as spreadsheets save them: any usual delimiter, and a title above the headings."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from kvoffload.errors import InputError
from kvoffload.warmup.prompt import Problem, Prompt
from kvoffload.warmup.reading import records
from kvoffload.warmup.reading.fields import CONTENT_FIELDS, decoded, field_name
from kvoffload.warmup.reading.streams import MAX_RECORD_LENGTH, NOT_TEXT, TOO_LONG, bounded_lines, is_text

DELIMITERS = ",\t;|"
MAX_TITLE_LINES = 20

_ONE_COLUMN = "\ud800"  # no decoded text holds it, so a lone column's cells are never split
_PROMPT_COLUMNS = (*CONTENT_FIELDS, "instruction")
_WORD_COLUMNS = {"chat_template", "reasoning_effort", "tool_choice", "truncation_side"}
_JSON_COLUMNS = {*records.CHAT_OPTIONS, *records.TEXT_OPTIONS} - _WORD_COLUMNS
_USED_COLUMNS = {
    *(*_PROMPT_COLUMNS, *_WORD_COLUMNS, *records.CHAT_OPTIONS),
    *("model", "adapter", "cache_salt", "extra_key", "input", "context", "instructions", "model_parameters"),
    *("call_type", "spend", "proxy_server_request"),
}
_log = logging.getLogger(__name__)


class Headings(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    is_spaced: bool  # a space follows each delimiter


def find_headings(head: str, delimiters: str, lines_of_title: int) -> Headings | None:
    """Return the first line with a prompt column. A title that says "Prompt" gives way to a wider line below it."""
    found = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", head, maxsplit=lines_of_title + 1)[: lines_of_title + 1], 1):
        for delimiter in delimiters if len(line) < 10_000 else ():
            cells = next(csv.reader([line], delimiter=delimiter), [])
            names = [field_name(cell) for cell in cells]
            if any(name in names for name in _PROMPT_COLUMNS):
                is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                found.append(Headings(number, delimiter if len(names) > 1 else _ONE_COLUMN, names, is_spaced))
    near = [headings for headings in found if headings.line <= found[0].line + 2]
    return max(near, key=lambda it: (len(_USED_COLUMNS.intersection(it.names)), -it.line, len(it.names)), default=None)


def read_table(headings: Headings | None, text: IO[str], name: str) -> Iterator[Prompt | Problem]:
    if headings is None:
        raise InputError(
            f"none of its first {MAX_TITLE_LINES} lines has a column named prompt, messages or prompt_token_ids"
        )
    names = headings.names
    if twice := sorted(column for column in _USED_COLUMNS if names.count(column) > 1):
        raise InputError(f"it has two columns for {twice[0]}")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_LENGTH))
    lines = _Lines(text)
    next(itertools.islice(lines, headings.line - 1, None), None)
    rows = csv.reader(lines, delimiter=headings.delimiter, skipinitialspace=headings.is_spaced, strict=True)
    has_warned = False
    while True:
        where = f"{name}:{lines.count + 1}"
        try:
            if (cells := next(rows, None)) is None:
                return
            if not has_warned and any("\r\n" in cell for cell in cells):
                has_warned = True
                _log.warning("%s: a cell has CRLF line ends, which are kept: requests with LF will not match", where)
            if record := _record(names, cells):
                yield from records.prompts_of(record, where)
        except InputError as error:
            yield Problem(where, str(error))
        except csv.Error as error:
            hint = "a quoted cell must end with its quote, and a quote inside it must be doubled"
            yield Problem(where, TOO_LONG if "field limit" in str(error) else f"{error}: {hint}")


def _record(names: list[str], cells: list[str]) -> dict[str, object] | None:
    if not any(cell.strip(" \t\xa0\x1a") for cell in cells) or (cells == ["```"] and len(names) > 1):
        return None
    if all(len(cell) < 100 for cell in cells) and [field_name(cell) for cell in cells] == names:
        return None  # the headings again, in files that were joined
    if any(cell.strip() for cell in cells[len(names) :]):
        raise InputError(
            f"it has {len(cells)} cells under {len(names)} headings: quote a cell that holds the delimiter"
        )
    if not all(map(is_text, cells)):
        raise InputError(NOT_TEXT)
    record: dict[str, object] = {}
    for name, cell in zip(names, cells, strict=False):
        if name in _JSON_COLUMNS and (cell := cell.strip()):
            record[name] = decoded(cell.lower() if cell.isalpha() else cell, name)
        elif name in _USED_COLUMNS and cell.strip():
            record[name] = cell.strip() if name in ("model", "adapter") else cell
    if not any(name in record for name in _PROMPT_COLUMNS):
        raise InputError("its prompt is empty")
    return record


class _Lines:
    """Counts lines, and unlike a generator goes on after it has refused one."""

    def __init__(self, text: IO[str]) -> None:
        self.count, self._lines = 0, bounded_lines(text)

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = next(self._lines)
        self.count += 1
        if line is None:
            raise InputError(TOO_LONG)
        return line
