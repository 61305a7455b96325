"""What sets two namespaces apart."""

import json
from collections.abc import Iterator
from typing import Any

from kvoffload.keys import Namespace


def fields_of(namespace: Namespace) -> dict[str, Any]:
    """Return all that decides a namespace's id, under dotted names."""
    return dict(_flattened({name: value for name, value in namespace.to_dict().items() if name != "model"}, ""))


def differences(first: Namespace, second: Namespace) -> dict[str, list[Any]]:
    """Return each field in which two namespaces differ, with both values. A missing one is None."""
    left, right = fields_of(first), fields_of(second)

    def differs(name: str) -> bool:
        # As JSON, since 1, 1.0 and true give different ids.
        return name not in left or name not in right or json.dumps(left[name]) != json.dumps(right[name])

    # The shapes of the parts follow from the rest, so they come last.
    names = sorted(filter(differs, left | right), key=lambda name: (name.startswith("parts."), name != "weights", name))
    return {name: [left.get(name), right.get(name)] for name in names}


def _flattened(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _flattened(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value
