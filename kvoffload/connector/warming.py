"""Checks the command line of an engine that `kvoffload warm` starts, before its weights are loaded."""

import argparse
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kvoffload.errors import InputError
from kvoffload.settings import resolve
from kvoffload.tiers.opening import required_path


def check_model_path(model: str) -> None:
    """Refuse a path that does not exist, which the engine would take for an id on the hub."""
    if model.startswith(("/", ".")) and not os.path.exists(model):
        raise InputError(f"there is no model at {model}")


def flag_value(arguments: Sequence[str], *spellings: str) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(*spellings, dest="value", nargs="?")
    value: str | None = parser.parse_known_args(arguments)[0].value
    return value


def configured_store(
    flag: str, config: str, connector: str, find_settings: Callable[[Any], Mapping[str, Any] | None], store: Path | None
) -> Path:
    """Return the store that `config`, the JSON value of `flag`, gives the connector. It must agree with `store`.

    `find_settings` returns the connector's settings in the parsed value, or None if that names another connector.
    """
    try:
        settings = find_settings(json.loads(config))
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(f"{flag} is not a JSON object: {error}") from None
    if settings is None:
        raise InputError(f"{flag} does not name {connector}")
    own = resolve({"store": store, **settings}).store
    if own and store and own.resolve() != store.resolve():
        raise InputError(f"the store is {store}, but {flag} says {own}")
    return required_path(own)
