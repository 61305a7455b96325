"""What a migration is. Each is a module under the `kvoffload.migrations` entry point."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, Protocol, cast

from kvoffload.errors import KVOffloadError
from kvoffload.keys import KEY_SCHEMA
from kvoffload.maintenance.copy.ends import Progress
from kvoffload.maintenance.copy.report import CopyReport
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.tables import Tables
from kvoffload.units import format_size

_GROUP = "kvoffload.migrations"


@dataclass(frozen=True)
class Assessment:
    """Whether a migration applies to a store, why, and the command that runs it."""

    migration: str
    applies: bool
    why: str
    command: str | None = None


class MigrationPlan(Protocol):
    """A migration that has been checked and is ready to run."""

    def report(self) -> CopyReport:
        """What `apply` would do or, after it, has done."""

    def apply(self, progress: Progress) -> None: ...


class Migration(Protocol):
    """The functions that a migration's module has."""

    def assess(self, catalog: Catalog) -> Iterable[Assessment]:
        """Return what the migration could do for this store, or why it can do nothing."""

    def plan(self, *arguments: Any, **options: Any) -> AbstractContextManager[MigrationPlan]:
        """Plan the migration without changing anything. Raises `InputError` unless it is shown to be valid."""


def load(name: str) -> Any:
    found = entry_points(group=_GROUP)
    if name not in found.names:
        raise KVOffloadError(f"the {name} migration is not installed: reinstall kvoffload")
    return found[name].load()


def assess(catalog: Catalog) -> Iterator[Assessment]:
    for name in sorted(entry_points(group=_GROUP).names):
        yield from cast(Migration, load(name)).assess(catalog)
    if stale := [row for row in catalog.read(Tables.usage) if row.key_schema != KEY_SCHEMA]:
        schemas = " or ".join(map(str, sorted({row.key_schema for row in stale})))
        why = (
            f"{format_size(sum(row.disk_bytes for row in stale))} have key schema {schemas}, and this release serves "
            f"{KEY_SCHEMA} alone. They cannot be re-keyed and are evicted first, or can go now if nothing uses them"
        )
        yield Assessment("stale", True, why, "kvoffload gc --stale")
    else:
        yield Assessment("stale", False, f"every entry has key schema {KEY_SCHEMA}")
