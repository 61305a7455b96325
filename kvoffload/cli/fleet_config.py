"""`kvoffload config --shared`: the settings that a shared tier holds for all its nodes."""

from collections.abc import Mapping, Sequence

from kvoffload import settings
from kvoffload.cli import common, shared_tier
from kvoffload.errors import InputError
from kvoffload.tiers.shared import controls

_MEANINGS = {
    controls.MODE: "on, read_only or off, for every node; a node's own may be stricter",
    controls.ENCRYPTED: "whether a node without a key saves nothing",
}


def configure(
    url: str, store: str | None, names: Sequence[str], changes: Mapping[str, str | None], as_json: bool
) -> None:
    """Make the changes, of which None restores a default, and show the named settings or all."""
    if unknown := [name for name in names if name not in _MEANINGS]:
        raise InputError(f"a shared tier holds only {' and '.join(_MEANINGS)}: set {unknown[0]!r} on each node")
    values = {name: _parse(name, value) for name, value in changes.items()}
    with shared_tier.connected(url, store) as link:
        if values:
            controls.change(link, values)
        found = controls.read(link)
    rows = [(it, controls.value_of(found, it), "tier" if it in found else "default") for it in names or _MEANINGS]
    if as_json:
        typed = {"true": True, "false": False}
        common.print_json({name: {"value": typed.get(value, value), "origin": origin} for name, value, origin in rows})
    else:
        common.print_table(("setting", "value", "origin", "meaning"), [(*row, _MEANINGS[row[0]]) for row in rows])


def _parse(name: str, value: str | None) -> str:
    if value is None:
        return controls.VALUES[name][0]
    if name == controls.ENCRYPTED:
        return str(settings.parse_flag(value)).lower()
    return str(settings.parse_values({name: value})[name])
