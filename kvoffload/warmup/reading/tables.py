"""CSV and TSV as spreadsheets save them: any usual delimiter, and a title above the headings."""

import csv
import io
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO, NamedTuple

from kvoffload.errors import InputError
from kvoffload.warmup.prompt import Problem
from kvoffload.warmup.reading import otel, records
from kvoffload.warmup.reading.fields import CONTENT_FIELDS, decoded, field_name, plain_name
from kvoffload.warmup.reading.json_forms import Record
from kvoffload.warmup.reading.labels import NAME_FIELDS
from kvoffload.warmup.reading.roles import FieldRoles
from kvoffload.warmup.reading.streams import MAX_RECORD_LENGTH, NOT_TEXT, TOO_LONG, bounded_lines, is_text

DELIMITERS = ",\t;|"
MAX_TITLE_LINES = 20

_ONE_COLUMN = "\ud800"  # no decoded text holds it, so a lone column's cells are never split
_PROMPT_COLUMNS = {*CONTENT_FIELDS, "instruction", otel.MESSAGES}
_LANGFUSE_COLUMNS = {"trace_id", "input"}
_WORD_COLUMNS = {"chat_template", "reasoning_effort", "tool_choice", "truncation_side"}
_JSON_COLUMNS = {*records.CHAT_OPTIONS, *records.TEXT_OPTIONS} - _WORD_COLUMNS
_USED_COLUMNS = {
    *(*_PROMPT_COLUMNS, *_WORD_COLUMNS, *records.CHAT_OPTIONS, *NAME_FIELDS),
    *("input", "context", "instructions", "model_parameters", "call_type", "spend", "proxy_server_request"),
}
_log = logging.getLogger(__name__)


class Headings(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    is_spaced: bool  # a space follows each delimiter


def find_headings(head: str, delimiters: str, lines_of_title: int, roles: FieldRoles) -> Headings | None:
    """Return the first line with a prompt column. A title that says "Prompt" gives way to a wider line below it."""
    found = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", head, maxsplit=lines_of_title + 1)[: lines_of_title + 1], 1):
        for delimiter in delimiters if len(line) < 10_000 else ():
            cells = next(csv.reader([line], delimiter=delimiter), [])
            names = [plain_name(cell) for cell in cells]
            usual = set(map(field_name, names))
            if usual & _PROMPT_COLUMNS or usual >= _LANGFUSE_COLUMNS or roles.read_columns.intersection(names):
                is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                found.append(Headings(number, delimiter if len(names) > 1 else _ONE_COLUMN, names, is_spaced))

    def likelihood(headings: Headings) -> tuple[int, ...]:
        used = {name for name in headings.names if field_name(name) in _USED_COLUMNS or name in roles.columns}
        return len(used), len(headings.names) > 1, -headings.line, len(headings.names)

    return max((headings for headings in found if headings.line <= found[0].line + 2), key=likelihood, default=None)


def is_surely_table(headings: Headings, head: str, is_prose: bool, roles: FieldRoles) -> bool:
    """Whether the headings of a file that no suffix calls a table are such. A text may well begin with "System:"."""
    if roles.read_columns.intersection(headings.names):
        return True
    if len(headings.names) == 1:
        return not is_prose and head.splitlines()[0].strip('"').lower() == "prompt"
    if any(field_name(name) in ("prompt", "messages", "prompt_token_ids") for name in headings.names):
        return True
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_LENGTH))
    below = itertools.islice(io.StringIO(head, newline=""), headings.line, None)
    rows = csv.reader(below, delimiter=headings.delimiter, skipinitialspace=headings.is_spaced)
    return len(next(filter(None, rows), ())) == len(headings.names)


def read_table(headings: Headings | None, text: IO[str], name: str, roles: FieldRoles) -> Iterator[Record | Problem]:
    if headings is None:
        raise InputError(
            f"none of its first {MAX_TITLE_LINES} lines has a column named prompt, messages or prompt_token_ids: "
            "say which column is which, as with --field NAME=user"
        )
    columns = _columns(headings.names, roles)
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
            if not _is_filler(headings.names, cells):
                yield Record(where, _record(columns, cells, roles))
        except InputError as error:
            yield Problem(where, str(error))
        except csv.Error as error:
            hint = "a quoted cell must end with its quote, and a quote inside it must be doubled"
            yield Problem(where, TOO_LONG if "field limit" in str(error) else f"{error}: {hint}")


def _columns(names: list[str], roles: FieldRoles) -> list[str]:
    """Return a name of its own for each column. One with no heading, or with an earlier one's, goes by its number."""
    usual = Counter(field_name(name) for name in names if name not in roles.columns)
    twice = [name for name in _USED_COLUMNS if usual[name] > 1] + [
        it for it in roles.read_columns if names.count(it) > 1
    ]
    if twice:
        raise InputError(f"it has two columns for {min(twice)}")
    return [name if name and name not in names[:at] else f"column_{at + 1}" for at, name in enumerate(names)]


def _is_filler(names: list[str], cells: list[str]) -> bool:
    """Whether a row is blank, a Markdown fence, or the headings again, as in files that were joined."""
    if not any(cell.strip(" \t\xa0\x1a") for cell in cells) or (cells == ["```"] and len(names) > 1):
        return True
    return len(cells) == len(names) and all(
        len(cell) < 100 and field_name(cell) == field_name(name) for cell, name in zip(cells, names, strict=True)
    )


def _record(columns: list[str], cells: list[str], roles: FieldRoles) -> dict[str, object]:
    """Return a row with null for each empty cell."""
    if any(cell.strip() for cell in cells[len(columns) :]):
        raise InputError(
            f"it has {len(cells)} cells under {len(columns)} headings: quote a cell that holds the delimiter"
        )
    if not all(map(is_text, cells)):
        raise InputError(NOT_TEXT)
    record: dict[str, object] = {}
    for column, cell in itertools.zip_longest(columns, cells[: len(columns)], fillvalue=""):
        name, word = field_name(column), cell.strip()
        if column.startswith("column_") and column not in roles.columns and (not word or word.isdecimal()):
            continue  # a delimiter that ends each line, or a data frame's index
        if word and name in _JSON_COLUMNS and column not in roles.columns:
            record[column] = decoded(word.lower() if word.isalpha() else word, name)
        else:
            record[column] = (word if name in ("model", "adapter") else cell) if word else None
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
