"""The PEM files that a storage's variables name."""

import codecs
import os

from kvoffload.errors import InputError
from kvoffload.units import MIB

_MAX_BYTES = 4 * MIB


def read_pem(variable: str) -> bytes | None:
    """Return the file's content, or None if the variable is not set."""
    if not (path := os.environ.get(variable)):
        return None
    if "-----BEGIN" in path:
        raise InputError(f"{variable} must name a PEM file, and not hold its content")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{variable}: cannot read {path}: {error.strerror}") from None
    if len(content) > _MAX_BYTES or b"-----BEGIN" not in content:
        raise InputError(f"{variable}: {path} is not a PEM file of up to 4MiB")
    return content.removeprefix(codecs.BOM_UTF8)
