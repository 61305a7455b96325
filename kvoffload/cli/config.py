"""`kvoffload config`."""

import re
from collections.abc import Sequence
from typing import Annotated

import typer

from kvoffload import settings
from kvoffload.cli import common
from kvoffload.errors import InputError
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.enrolment import check_new_drive, enrol
from kvoffload.tiers.opening import set_lasting
from kvoffload.units import format_size

_SIZES = ("disk_size", "min_free", "ram_size", "staging_size", "disk_writes_per_day")
_READ_AT_START = ("ram_size", "staging_size", "weights_id", "shared", "encryption_key_file")


def _names(incomplete: str) -> list[str]:
    return [name for name in settings.MEANINGS if name.startswith(incomplete)]


def config(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME[=VALUE]", help="Settings to show, or to set.", autocompletion=_names),
    ] = None,
    store: common.StoreOption = None,
    shared: common.SharedOption = None,
    unset: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Go back to the default.", autocompletion=_names)
    ] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Show each setting and where it comes from, or set it in the store, where running engines find it.

    With --shared, it is about the two that a shared tier holds for all its nodes: mode and encrypted.

    \b
    Examples:
      kvoffload config --store /var/cache/kv disk_size=200GiB mode=read_only
      kvoffload config --shared s3://bucket/kv mode=off
    """
    names, changes = _parse(words or (), unset or ())
    if shared is not None:
        from kvoffload.cli import fleet_config

        fleet_config.configure(shared, store, names, changes, as_json)
        return
    _check(names, changes)
    if changes or store is not None or "store" in settings.environment_values():
        with common.opened(store, writable=bool(changes)) as catalog:
            if changes:
                _set(catalog, changes)
    values, origins = settings.combine(settings.layers({"store": store}))
    shown = {name: getattr(values, name) for name in names or settings.MEANINGS}
    if as_json:
        common.print_json({name: {"value": value, "origin": origins[name]} for name, value in shown.items()})
    else:
        rows = [(name, _text(name, value), origins[name], settings.MEANINGS[name]) for name, value in shown.items()]
        common.print_table(("setting", "value", "origin", "meaning"), rows)
        if not names:
            print("An engine's own arguments and variables win over these, and cannot be seen from here.")
    for name, value in changes.items():
        if value is not None and origins[name] == "environment":
            common.print_error(f"{name} is saved, but {settings.ENV_PREFIX}{name.upper()} wins wherever it is set")
        elif name in _READ_AT_START:
            common.print_error(f"engines read {name} when they start")


def _set(catalog: Catalog, changes: dict[str, str | None]) -> None:
    if "drives" not in changes:
        set_lasting(catalog, changes)
        return
    drives, paths = catalog.drives, settings.parse_values({"drives": changes["drives"]}).get("drives", ())
    for path in (path for path in paths if drives.at(path) is None):
        check_new_drive(catalog.layout, drives, path)
    set_lasting(catalog, {**changes, "drives": list(map(str, paths)) or None})
    drives.refresh()
    for failure in enrol(catalog.layout, drives).values():
        common.print_error(failure)
    for drive in drives.removed():
        common.print_error(f"{drive.path} takes no new packs. `kvoffload gc` moves those that it has, and forgets it")


def _parse(words: Sequence[str], unset: Sequence[str]) -> tuple[list[str], dict[str, str | None]]:
    is_spaced = len(words) == 2 and "=" not in "".join(words) and words[0] in settings.MEANINGS
    if (words and words[0] in ("set", "get", "unset")) or (is_spaced and words[1] not in settings.MEANINGS):
        raise InputError("write NAME to show a setting, NAME=VALUE to set it, and --unset NAME to unset it")
    if re.search("[\ud800-\udfff\x7f]", "".join(words)):
        raise InputError("a setting is not UTF-8 text")
    if any(word.startswith("drives=") for word in words) and any(word.startswith("/") for word in words):
        raise InputError("write commas and no spaces between drives, as in drives=/mnt/nvme0,/mnt/nvme1")
    parts = [word.partition("=") for word in words]
    changes: dict[str, str | None] = {name: value for name, equals, value in parts if equals}
    if "drives" in changes:  # a shell makes a word for each of drives=/mnt/nvme{0,1}
        changes["drives"] = ",".join(value for name, _, value in parts if name == "drives")
    if both := changes.keys() & set(unset):
        raise InputError(f"{both.pop()} is both set and unset")
    changes |= dict.fromkeys(unset)
    return [*(name for name, _, _ in parts), *unset], changes


def _check(names: Sequence[str], changes: dict[str, str | None]) -> None:
    parsed = settings.parse_values(dict.fromkeys(names) | changes)
    if "encryption_key_file" in parsed:  # engines run in other folders
        changes["encryption_key_file"] = str(parsed["encryption_key_file"])
    if "store" in changes:
        raise InputError("store names the folder that holds these settings, so it cannot be set in it")


def _text(name: str, value: object) -> str:
    if value is None or value == ():
        return "-"
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return format_size(value) if name in _SIZES else f"{value:.10g}"
    return str(value)
