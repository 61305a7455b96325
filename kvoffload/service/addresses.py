"""Where a service listens, and who may reach it there.

`kvoffload serve` listens in the store's folder, whose rights guard the socket, so containers reach it through the
volume. A service that engines start has a name in the abstract namespace instead, which needs no writable folder and
leaves nothing behind. Such a name has no rights, so both sides check that the other is the same user.
"""

import contextlib
import functools
import importlib.metadata
import os
import socket
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

from blake3 import blake3

from kvoffload.errors import StoreError
from kvoffload.tiers.disk.layout import Layout, open_folder

SOCKET_NAME = "service.sock"
_BACKLOG = 512
OF_ENGINES_ONLY = frozenset({"load", "audit", "save_generated", "weights_id", "persist_weight_versions"})
_MAY_DIFFER = OF_ENGINES_ONLY | {"ram_size", "staging_size", "load_timeout"}  # between engines that share their own


@functools.cache
def version() -> str:
    """The release, with a digest of the protocol, since two checkouts may call themselves the same."""
    protocol = blake3(Path(__file__).with_name("protocol.py").read_bytes()).hexdigest(length=4)
    return f"{importlib.metadata.version('kvoffload')}+{protocol}"


def private_address(given: Mapping[str, object], key_ids: object, group: str | None) -> str:
    """The address that processes of one container agree on, if they were given these settings and keys.

    Engines with no store folder have nothing in common, so they share a service only within a `group`.
    """
    settings = sorted((name, str(value)) for name, value in given.items() if name not in _MAY_DIFFER)
    container = [os.stat(f"/proc/self/ns/{kind}").st_ino for kind in ("mnt", "pid")]
    cgroup, has_disk = Path("/proc/self/cgroup").read_text(), given.get("disk_size") != 0
    identity = (version(), os.geteuid(), container, cgroup, settings, key_ids, has_disk, group)
    return f"\0kvoffload-{blake3(ascii(identity).encode()).hexdigest(length=16)}"


def peer_uid(link: socket.socket) -> int:
    _, uid, _ = struct.unpack("3I", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return int(uid)


def is_same_user(link: socket.socket) -> bool:
    return peer_uid(link) == os.geteuid()


def listen_at(address: str) -> socket.socket:
    """Raises OSError if the address is taken."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(address)
        listener.listen(_BACKLOG)
    except OSError:
        listener.close()
        raise
    return listener


def connect_to(address: str) -> socket.socket | None:
    """Return None if nothing listens there."""
    link = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        link.connect(address)
    except OSError as error:
        link.close()
        if isinstance(error, ConnectionRefusedError | FileNotFoundError):
            return None
        raise
    return link


def connect_in_store(store: Path) -> socket.socket | None:
    """Connect to the `kvoffload serve` of a store, if one is running."""
    try:
        with _short_path(Layout(store)) as folder:
            return connect_to(f"{folder}/{SOCKET_NAME}")
    except (FileNotFoundError, NotADirectoryError):
        return None


def listen_in_store(layout: Layout) -> socket.socket:
    """Listen at the store's socket, which gets the rights of the store's files before anybody can find it."""
    layout.make_folder(layout.live)
    with _short_path(layout) as folder:
        if running := connect_to(f"{folder}/{SOCKET_NAME}"):
            running.close()
            raise StoreError(f"a kvoffload service is already running for the store at {layout.root}")
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(aside := f"{folder}/.{os.urandom(8).hex()}.sock")
        uid, gid, mode = layout.new_file_rights()
        with contextlib.suppress(OSError):  # not every user is in the owning group
            os.chown(aside, uid, gid, follow_symlinks=False)
        os.chmod(aside, 0o600 if mode < 0 else mode)
        listener.listen(_BACKLOG)
        os.replace(aside, f"{folder}/{SOCKET_NAME}")
    return listener


@contextlib.contextmanager
def _short_path(layout: Layout) -> Iterator[str]:
    """A socket's path may have 107 bytes, and a store's may have more."""
    with open_folder(layout.live) as descriptor:
        yield f"/proc/self/fd/{descriptor}"
