"""One finding of `doctor`, and the check of a filesystem, which serves the store's folder and its drives alike."""

from pathlib import Path
from typing import Literal

import msgspec

from kvoffload.tiers.disk import layout

_FLEETING = {"tmpfs": "a reboot", "ramfs": "a reboot", "overlay": "the container"}


class Check(msgspec.Struct):
    name: str
    status: Literal["ok", "warning", "failed"]
    finding: str
    remedy: str | None = None
    figures: dict[str, int] = {}


def check_filesystem(folder: Path) -> Check:
    kind = layout.filesystem_type(folder) or "unknown"
    if kind in _FLEETING:
        return Check("filesystem", "warning", f"{kind} does not outlive {_FLEETING[kind]}", "mount a local disk here")
    if doubt := layout.doubt_about_filesystem(folder):
        return Check("filesystem", "warning", doubt, "keep the store on a local disk, and use this as the shared tier")
    return Check("filesystem", "ok", kind)
