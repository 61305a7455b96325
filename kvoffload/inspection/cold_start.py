"""Tells an engine that starts in a new namespace which stored one it has just missed, and by what."""

import json
import shlex
from collections.abc import Iterable

from kvoffload.errors import InputError
from kvoffload.inspection.differences import differences
from kvoffload.keys import Namespace
from kvoffload.keys.fingerprint import model_label
from kvoffload.maintenance import migrations
from kvoffload.tiers.inventory import TierInventory
from kvoffload.units import format_size

_MOST_MEASURED, _MOST_FIELDS, _LONGEST_VALUE = 4, 8, 40


def explain_cold_start(namespace: Namespace, inventories: Iterable[TierInventory]) -> str | None:
    """Say how an empty namespace differs from the nearest filled one with its weights or its label, if any."""
    near = [
        (differences(other, namespace), other, inventory)
        for inventory in inventories
        for other in inventory.namespaces
        if other.weights == namespace.weights or model_label(other.model) == namespace.model
    ]
    near.sort(key=lambda it: (it[1].weights != namespace.weights, len(it[0])))
    for fields, other, inventory in near[:_MOST_MEASURED]:
        nbytes, is_whole = inventory.size(other)
        if nbytes:
            return (
                f"kvoffload starts cold, in the new namespace {namespace.id[:12]}. {inventory.place} holds "
                f"{'' if is_whole else 'at least '}{format_size(nbytes)} in namespace {other.id[:12]} ({other.model}), "
                f"which differs in {_listed(fields)}. {_remedy(other, namespace, inventory)}"
            )
    return None


def _listed(fields: dict[str, list[object]]) -> str:
    shown = [
        f"{name.removeprefix('traits.')} ({_brief(old)}, now {_brief(new)})"
        for name, (old, new) in list(fields.items())[:_MOST_FIELDS]
    ]
    more = [name.removeprefix("traits.") for name in list(fields)[_MOST_FIELDS:] if not name.startswith("parts.")]
    return ", ".join(shown + more[: 2 * _MOST_FIELDS]) + (" and more" if len(more) > 2 * _MOST_FIELDS else "")


def _brief(value: object) -> str:
    text = "unset" if value is None else json.dumps(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def _remedy(old: Namespace, new: Namespace, inventory: TierInventory) -> str:
    try:
        command = migrations.load("rehome").command(old, new)
    except InputError:
        return "That KV cannot be carried over."
    place = f"{inventory.option} {shlex.quote(inventory.place)}"
    return f"To carry it over, send this engine one cached prompt and run: {command} {place}"
