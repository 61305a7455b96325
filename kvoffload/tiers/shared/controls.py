"""Settings that the shared tier holds for all its nodes: the fleet's `mode`, and whether the tier is `encrypted`."""

import time
from collections.abc import Mapping

import msgspec

from kvoffload.errors import InputError
from kvoffload.format.keyring import Keyring
from kvoffload.settings import ENV_PREFIX, MODES
from kvoffload.tiers.shared import key_ids, names, records
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.node import Control

MODE, ENCRYPTED = "mode", "encrypted"
VALUES = {MODE: MODES, ENCRYPTED: ("false", "true")}  # from the default to the strictest


def read(link: Link) -> dict[str, Control]:
    """Return the controls that are set. One that cannot be understood has its strictest value."""
    found = {}
    for name, values in VALUES.items():
        if (data := records.read_whole(link, names.record(names.CONTROLS, name))) is not None:
            control = records.decoded(data, Control)
            found[name] = control if control and control.value in values else Control(values[-1])
    if ENCRYPTED not in found and key_ids.has_any(link):  # a node of release 0.1 sets no control
        found[ENCRYPTED] = Control("true")
    return found


def value_of(controls: Mapping[str, Control], name: str) -> str:
    return controls[name].value if name in controls else VALUES[name][0]


def is_encrypted(controls: Mapping[str, Control]) -> bool:
    return value_of(controls, ENCRYPTED) == "true"


def lacks_key(controls: Mapping[str, Control], keyring: Keyring) -> bool:
    return is_encrypted(controls) and not keyring


def require_key(controls: Mapping[str, Control], keyring: Keyring, url: str) -> None:
    """Raise if a command would write plain KV for a fleet that encrypts."""
    if lacks_key(controls, keyring):
        raise InputError(f"the shared tier {url} is encrypted: set {ENV_PREFIX}ENCRYPTION_KEY_FILE")


def latest(first: Mapping[str, Control], second: Mapping[str, Control]) -> dict[str, Control]:
    """Return the later of each control, or the second where they are as old."""
    return {**first, **{name: it for name, it in second.items() if it.set_at >= first.get(name, it).set_at}}


def change(link: Link, values: Mapping[str, str]) -> None:
    """Set controls for the fleet. They win over those before, whatever this machine's clock says."""
    after = max([time.time_ns(), *(control.set_at + 1 for control in read(link).values())])
    for name, value in values.items():
        link.replace(names.record(names.CONTROLS, name), msgspec.json.encode(Control(value, after)))
    records.wake_nodes(link)
    link.storage.make_durable()


def put_back(link: Link, wanted: Mapping[str, Control]) -> None:
    """Write those that the tier lacks, or has in an older version."""
    for name, control in wanted.items():
        path = names.record(names.CONTROLS, name)
        data = records.read_whole(link, path)
        if data is None or (records.decoded(data, Control) or Control("", -1)).set_at < control.set_at:
            (link.create if data is None else link.replace)(path, msgspec.json.encode(control))
            records.wake_nodes(link)
