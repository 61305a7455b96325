"""Room on disk for work that would not fit a bounded amount of memory."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import msgspec

_Row = TypeVar("_Row")


@contextlib.contextmanager
def scratch_database() -> Iterator[sqlite3.Connection]:
    """Open an SQLite database that keeps 2 MiB in memory, and the rest in a nameless temporary file."""
    try:
        with contextlib.closing(sqlite3.connect("")) as database:
            yield database
    except sqlite3.OperationalError as error:
        raise OSError(f"cannot use a temporary file ({error}): set TMPDIR to a folder with room") from None


def sorted_on_disk(
    rows: Iterable[_Row], kind: type[_Row], key: Callable[[_Row], float | bytes], *, reverse: bool = False
) -> Iterator[_Row]:
    """Sort rows in a temporary file. Those with equal keys keep their order."""
    decoder = msgspec.msgpack.Decoder(kind)
    with scratch_database() as database:
        database.execute("create table rows (key, row)")
        database.executemany("insert into rows values (?, ?)", ((key(r), msgspec.msgpack.encode(r)) for r in rows))
        for (encoded,) in database.execute(f"select row from rows order by key {'desc' if reverse else 'asc'}, rowid"):
            yield decoder.decode(encoded)
