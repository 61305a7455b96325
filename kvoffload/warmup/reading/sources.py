"""Files, folders and standard input, and which form each is in."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from kvoffload.errors import InputError
from kvoffload.warmup.prompt import FileProblem, Problem, Prompt
from kvoffload.warmup.reading import tables
from kvoffload.warmup.reading.json_forms import Record, looks_like_json, read_json, read_lines
from kvoffload.warmup.reading.parquet import read_parquet
from kvoffload.warmup.reading.records import prompts_of
from kvoffload.warmup.reading.roles import NO_ROLES, FieldRoles
from kvoffload.warmup.reading.streams import (
    MAX_RECORD_LENGTH,
    NOT_A_TEXT_FILE,
    READ_ERRORS,
    TOO_LONG,
    is_text,
    open_binary,
    open_text,
)
from kvoffload.warmup.reading.vllm_log import is_vllm_log, read_vllm_log

Source = str | os.PathLike[str] | Mapping[str, Any] | Prompt
"""A file, a folder, "-" for standard input, a request body, or a prompt that was already read."""

# The recorder's files, which it may be writing or deleting while they are read. Each is named by its time and process.
RECORDED_FILES = f"requests-{'[0-9]' * 8}T{'[0-9]' * 6}.{'[0-9]' * 6}-[0-9]*.jsonl"

_PACKING = re.compile(r"(\.(gz|gzip|zst|zstd|xz|bz2|[0-9]+))+$")  # as in requests.jsonl.1.gz
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jsonlines")
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".prompt")
_PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
_CLUTTER = ("Thumbs.db", "desktop.ini", "__MACOSX", "lost+found")
_log = logging.getLogger(__name__)


def read_prompts(sources: Source | Iterable[Source], roles: FieldRoles = NO_ROLES) -> Iterator[Prompt | Problem]:
    """Streams the prompts in order, with a `Problem` in place of whatever cannot be read.

    A path that does not exist raises `InputError` at once, unless the sources are themselves a stream.
    """
    if isinstance(sources, str | os.PathLike | Mapping | Prompt):
        sources = [sources]
    if isinstance(sources, list | tuple):
        for source in sources:
            if isinstance(source, str | os.PathLike):
                _require_path(os.fspath(source))
    return (item for number, source in enumerate(sources, 1) for item in _read(number, source, roles))


def require_prompts(sources: Source | Iterable[Source], roles: FieldRoles = NO_ROLES) -> list[Prompt]:
    """Return all the prompts, for a command that must not act on some of them. Any problem raises `InputError`."""
    prompts = []
    for item in read_prompts(sources, roles):
        if isinstance(item, Problem):
            raise InputError(str(item))
        prompts.append(item)
    if not prompts:
        raise InputError("no prompt was given")
    return prompts


def _require_path(path: str) -> None:
    if path != "-" and not os.path.exists(path):
        raise InputError(f"there is no file or folder {path[:200]!r} to read prompts from")


def _read(number: int, source: Source, roles: FieldRoles) -> Iterator[Prompt | Problem]:
    if isinstance(source, Prompt):
        yield source
    elif not isinstance(source, str | os.PathLike):
        yield from prompts_of(source, f"prompt {number}", roles)
    else:
        for found in files_of(os.fspath(source)):
            yield from [found] if isinstance(found, Problem) else _read_file(found, roles)


def files_of(path: str) -> Iterator[str | FileProblem]:
    """Yield the path itself, or if it is a folder, the files in it and below it, in name order."""
    return _files_in(Path(path), ()) if os.path.isdir(path) else iter([path])


def _files_in(folder: Path, above: tuple[Path, ...]) -> Iterator[str | FileProblem]:
    if folder.resolve() in above:
        return
    try:
        # A mounted ConfigMap holds each file twice, once under a hidden folder.
        paths = sorted(path for path in folder.iterdir() if path.name[0] != "." and path.name not in _CLUTTER)
    except OSError as error:
        yield FileProblem(_shown(folder), f"it cannot be read: {error.strerror}")
        return
    if not paths and not above:
        yield FileProblem(_shown(folder), "it holds no prompts")
    for path in paths:
        if path.is_dir():
            yield from _files_in(path, (*above, folder.resolve()))
        elif path.is_file() or (path.match(RECORDED_FILES) and not path.exists()):
            yield str(path)
        else:
            yield FileProblem(_shown(path), "it is not a regular file")


def _read_file(path: str, roles: FieldRoles) -> Iterator[Prompt | Problem]:
    name, is_empty = "stdin" if path == "-" else _shown(path), True
    is_recorded = Path(path).match(RECORDED_FILES)
    try:
        with contextlib.ExitStack() as stack:
            records: Iterator[Record | Prompt | Problem]
            if Path(path).suffix.lower() in _PARQUET_SUFFIXES:
                records = read_parquet(path, name)
            else:
                binary = sys.stdin.buffer if path == "-" else stack.enter_context(open_binary(path))
                head, text = open_text(binary)
                records = read_lines(text, name, is_growing=True) if is_recorded else _records(head, text, name, roles)
            for item in _prompts(records, roles):
                is_empty = False
                yield item
    except InputError as error:
        yield FileProblem(name, str(error))
    except READ_ERRORS as error:
        if is_recorded and isinstance(error, FileNotFoundError):
            return
        cause = getattr(error, "strerror", None) or error
        yield FileProblem(name, f"it cannot be read{'' if is_empty else ' to its end'}: {cause}")
    else:
        if is_empty and not is_recorded:
            yield FileProblem(name, "it holds no prompts")


def _records(head: str, text: IO[str], name: str, roles: FieldRoles) -> Iterator[Record | Prompt | Problem]:
    suffix = Path(_PACKING.sub("", name.lower())).suffix
    # Prose may quote a request or a table, so a file that calls itself text must be one from its first line.
    is_prose = suffix in _TEXT_SUFFIXES
    if suffix in (".csv", ".tsv"):
        headings = tables.find_headings(head, tables.DELIMITERS, tables.MAX_TITLE_LINES, roles)
        return tables.read_table(headings, text, name, roles)
    if suffix in _JSON_SUFFIXES or looks_like_json(head, lines_of_title=0 if is_prose else 2):
        return read_json(head, text, name)
    if is_vllm_log(head, from_first_line=is_prose):
        return read_vllm_log(text, name)
    headings = tables.find_headings(head, "\t" if is_prose else tables.DELIMITERS, 0 if is_prose else 3, roles)
    if headings and tables.is_surely_table(headings, head, is_prose, roles):
        return tables.read_table(headings, text, name, roles)
    return _read_text(text, name)


def _prompts(records: Iterator[Record | Prompt | Problem], roles: FieldRoles) -> Iterator[Prompt | Problem]:
    for item in records:
        yield from prompts_of(item.value, item.where, roles) if isinstance(item, Record) else [item]


def _read_text(text: IO[str], name: str) -> Iterator[Prompt]:
    content = text.read(MAX_RECORD_LENGTH + 1)
    if len(content) > MAX_RECORD_LENGTH:
        raise InputError(f"{TOO_LONG}, and a text file is one prompt")
    if not is_text(content):
        raise InputError(NOT_A_TEXT_FILE)
    if "\r" in content:
        _log.warning("%s has CRLF or CR line ends, which are kept: requests with LF will not match", name)
    if content.strip():
        yield Prompt(where=name, text=content)


def _shown(path: str | Path) -> str:
    return os.fsencode(path).decode(errors="replace")
