"""Options that select by tier, namespace, adapter or tenant. No message here quotes a salt."""

import contextlib
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from kvoffload import settings
from kvoffload.errors import InputError
from kvoffload.format.header import label
from kvoffload.keys import tenant_digest
from kvoffload.maintenance.selection import by_short_id
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.live import all_usage
from kvoffload.tiers.shared.node import tier_of
from kvoffload.units import MIB

_MAX_FILE_BYTES = 16 * MIB

NamespacesOption = Annotated[list[str] | None, typer.Option("--namespace", metavar="ID", help="A namespace.")]
ModelsOption = Annotated[list[str] | None, typer.Option("--model", metavar="NAME", help="A model's namespaces.")]
AdaptersOption = Annotated[list[str] | None, typer.Option("--adapter", metavar="NAME", help="An adapter, any version.")]
TenantsOption = Annotated[
    list[str] | None, typer.Option("--tenant", metavar="ID", help="A tenant, by its id in stats.")
]
SaltsOption = Annotated[list[str] | None, typer.Option("--salt", metavar="TEXT", help="A tenant, by its cache salt.")]
SaltFileOption = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Salts, one a line; - is standard input. Keeps them out of the shell's history."),
]


def places(store: str | None, shared: str | None) -> tuple[Path | None, str | None]:
    """Return the store's folder and its shared tier's URL: the given one, or that which its engines were given."""
    given = settings.resolve({"store": store, "shared": shared})
    return given.store, tier_of(given)


def read_salts(given: Sequence[str] | None, file: str | None) -> list[str]:
    if not all(given or ()):
        raise InputError("--salt is empty")
    return list(dict.fromkeys([*(given or ()), *(() if file is None else _lines(file))]))


def tenant_ids(catalog: Catalog, salts: Sequence[str], short_ids: Sequence[str] | None) -> list[str]:
    return [*map(tenant_digest, salts), *(_tenant(catalog, short_id) for short_id in short_ids or ())]


def header_labels(option: str, names: Sequence[str] | None) -> list[str]:
    """Return an option's names as a pack's header holds them."""
    if not all(names or ()):
        raise InputError(f"{option} is empty")
    return [label(name) for name in names or ()]


def _tenant(catalog: Catalog, short_id: str) -> str:
    if re.fullmatch("[0-9a-f]{32}", short_id.lower()):
        return short_id.lower()  # it may have nothing here yet, and something in an engine's queue
    try:
        return by_short_id(short_id, (row.tenant for row in all_usage(catalog) if row.tenant), "tenant")
    except InputError:
        # Not echoed, since it may be a salt that was given to the wrong option.
        raise InputError("--tenant must begin the id of exactly one tenant in stats; a salt goes with --salt") from None


def _lines(file: str) -> list[str]:
    name = "standard input" if file == "-" else file
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if file == "-" else Path(file).open("rb") as stream:
            data = stream.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise InputError(f"{name} is larger than 16MiB, which is too much for a list of salts")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{name} is not UTF-8 text")
    # Blanks around a salt are seldom meant. One that has them can be given with --salt.
    lines = text.replace("\r", "\n").split("\n")
    salts = [salt for line in lines if (salt := line.lstrip("\ufeff").strip())]  # joined files keep their marks
    if not salts:
        raise InputError(f"{name} holds no salt")
    return salts
