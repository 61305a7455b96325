"""Reads the file that `encryption_key_file` names. No message quotes any of its content."""

import json
import os
import re
import shlex
import stat
from pathlib import Path

from kvoffload import settings
from kvoffload.errors import InputError
from kvoffload.format.keyring import NO_KEYS, Keyring
from kvoffload.units import KIB

MAX_KEYS = 16  # each costs a request for every miss in the shared tier
_MAX_BYTES = 64 * KIB
_KEY = re.compile(r"[0-9a-fA-F]{64}")
_HOW = "make a key with `openssl rand -hex 32`"


def read_keyring(path: Path | None) -> Keyring:
    if path is None:
        return NO_KEYS
    try:
        return Keyring(_parse(_read(path)))
    except InputError as error:
        raise InputError(f"encryption_key_file: {path} {error}") from None
    except ModuleNotFoundError:
        raise InputError("encryption_key_file needs cryptography: pip install 'kvoffload[encryption]'") from None


def configured_keyring(store: Path | None) -> Keyring:
    """Return the keys that the environment or the store's own settings name, for a command."""
    return read_keyring(settings.resolve({"store": store}).encryption_key_file)


def _read(path: Path) -> str:
    try:
        # Links are followed, since Kubernetes mounts a secret through them. A pipe in its place must not hang us.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(mode := os.fstat(file.fileno()).st_mode):
                raise InputError("is not a regular file, which each process of an engine must be able to read")
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    if mode & (stat.S_IROTH | stat.S_IWOTH):
        raise InputError(
            f"is {'readable' if mode & stat.S_IROTH else 'writable'} by every user of this machine: "
            f"chmod o-rw {shlex.quote(str(path))}, or mount the secret with defaultMode 0440"
        )
    if len(data) > _MAX_BYTES:
        raise InputError("is larger than 64KiB")
    if len(data) == 32 and not data.isascii():
        raise InputError(f"holds raw bytes, but a key is written as 64 hex digits: {_HOW}")
    return data.decode(json.detect_encoding(data), errors="replace")  # which only a comment gets away with


def _parse(text: str) -> list[bytes]:
    keys: dict[bytes, None] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        # Files that were joined keep their byte order marks.
        if not (word := line.partition("#")[0].replace("\ufeff", "").strip()):
            continue
        if not _KEY.fullmatch(word):
            fault = f"has {len(word)} characters" if len(word) != 64 else "has other characters"
            raise InputError(f"is malformed: a key is 64 hex digits, and line {number} {fault}; {_HOW}")
        keys[bytes.fromhex(word)] = None
    if not keys:
        raise InputError(f"holds no key: {_HOW}")
    if len(keys) > MAX_KEYS:
        raise InputError(f"holds more than {MAX_KEYS} keys: remove those that nothing is encrypted under any more")
    return list(keys)
