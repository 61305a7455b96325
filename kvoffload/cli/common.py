"""Options and output that commands share. Results go to standard output; progress and errors to standard error."""

import contextlib
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from kvoffload import settings
from kvoffload.errors import InputError
from kvoffload.keys import Namespace
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.hosts import read_ranks
from kvoffload.tiers.opening import open_existing

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2

_SHORT_ID_LENGTH = 12
_ROWS_THAT_SET_WIDTHS = 1000
_NUMBER = re.compile(r"-|-?[0-9][0-9,.]*(?:%|x| \S+)?")

StoreOption = Annotated[
    str | None, typer.Option("--store", metavar="DIR", help="The store's folder; by default $KVOFFLOAD_STORE.")
]
SharedOption = Annotated[
    str | None,
    typer.Option("--shared", metavar="URL", help="The shared tier: s3://, gs://, az://, valkey:// or file://."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Print the plan and change nothing.")]


def store_path(store: str | None) -> Path:
    path: Path | None = (settings.environment_values() | settings.parse_values({"store": store})).get("store")
    if path is None:
        raise InputError("no store was given: pass --store DIR, or set KVOFFLOAD_STORE")
    return path


@contextlib.contextmanager
def opened(store: str | None, *, writable: bool = False) -> Iterator[Catalog]:
    """Open an existing store. Unless `writable`, nothing in it changes."""
    with contextlib.closing(open_existing(store_path(store), writable=writable)) as catalog:
        for name, ranks in read_ranks(catalog.layout).items():
            if namespace := catalog.records.namespace(name):
                print_error(_some_ranks_only(namespace, ranks))
        yield catalog
        catalog.make_durable()


def _some_ranks_only(namespace: Namespace, ranks: Sequence[int]) -> str:
    held = f"only rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" if ranks else "none"
    return (
        f"this store holds {held} of the {len({part.rank for part in namespace.parts})} ranks of namespace "
        f"{short(namespace.id)} ({namespace.model}). The others are on other hosts, and a hit needs them all."
    )


def check_output(name: str) -> Path:
    """Return an output file's path, or refuse it, so that long work is not lost to a mistyped one."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}")
    return path


def write_output(name: str, text: str) -> Path:
    """Write a command's output file. A new one is private, as the store is."""
    path = check_output(name)
    with open(path, "w", encoding="utf-8", opener=lambda file, flags: os.open(file, flags, 0o600)) as file:
        file.write(text)
    return path


def plain(text: object) -> str:
    """Escape control characters, since names and prompts come from outside and must not drive the terminal."""
    shown = str(text)
    return shown if shown.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)


def short(digest: str | None) -> str:
    """Shorten an id for display. Commands take any beginning of an id that is unique."""
    return digest[:_SHORT_ID_LENGTH] if digest else "-"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"


def format_time(when: datetime) -> str:
    return f"{when:%Y-%m-%d %H:%M:%S} UTC"


def format_age(when: datetime | None) -> str:
    """Return how long ago a time was, in the largest unit that fits."""
    if when is None:
        return "-"
    seconds = max(0, int((datetime.now(UTC) - when).total_seconds()))
    length, unit = next((pair for pair in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= pair[0]), (1, "s"))
    return f"{seconds // length} {unit}"


def print_fields(fields: Mapping[str, object]) -> None:
    width = max((len(plain(name)) for name in fields), default=0)
    for name, value in fields.items():
        print(f"{plain(name).ljust(width)}  {plain(value)}")


def to_json(value: Any) -> str:
    """Return a value as one line of ASCII JSON, in which no name means anything to a terminal."""
    builtins = msgspec.to_builtins(value, enc_hook=str)
    try:
        return json.dumps(builtins, allow_nan=False)
    except ValueError:  # JSON has no infinity and no NaN
        return json.dumps(json.loads(json.dumps(builtins), parse_constant=lambda name: None))


def print_json(value: Any) -> None:
    print(to_json(value))


def print_json_array(items: Iterable[Any]) -> None:
    """Print a JSON array with one item a line, each as it comes."""
    separator = "["
    for item in items:
        print(f"{separator}\n{to_json(item)}", end="")
        separator = ","
    print("[]" if separator == "[" else "\n]")


def print_error(message: str) -> None:
    print(f"kvoffload: {plain(message)}", file=sys.stderr)


def print_unseen_ram(services: Iterable[str]) -> None:
    for service in services:
        print_error(f"this leaves out the RAM of {service}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, never cut or wrapped. Those that hold only numbers and sizes are aligned right."""
    lines = ([f"{cell:,}" if isinstance(cell, int) else plain(cell) for cell in row] for row in rows)
    first = list(itertools.islice(lines, _ROWS_THAT_SET_WIDTHS))  # the rest stream
    columns = list(zip(headings, *first, strict=True))
    widths = [max(map(len, column)) for column in columns]
    numeric = [all(map(_NUMBER.fullmatch, column[1:])) and set(column[1:]) != {"-"} for column in columns]
    for line in itertools.chain([headings], first, lines):
        cells = zip(line, widths, numeric, strict=True)
        print("  ".join(cell.rjust(width) if right else cell.ljust(width) for cell, width, right in cells).rstrip())


@contextlib.contextmanager
def progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of (done, total), which draws a bar if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
