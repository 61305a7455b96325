"""What the shared tier needs from a bucket or a folder."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from kvoffload.errors import StoreError
from kvoffload.store.format.header import FORMAT_VERSION

# Everything lies under this name, so that another format, or anybody else's files, can share the prefix.
ROOT = f"kvoffload-{FORMAT_VERSION}"


class SharedError(StoreError):
    """A request to the shared tier failed. The message holds no credential."""


class Slice(NamedTuple):
    data: memoryview  # shorter than was asked for where the object ends
    object_bytes: int


class Listed(NamedTuple):
    name: str
    size: int
    created_at: float  # seconds since the epoch, by the storage's clock


class Storage(Protocol):
    """Objects appear whole or not at all. Every call may block for long, and raises `SharedError` when it fails."""

    mount: str | None  # where a folder's filesystem is mounted, once that is known

    def read(self, name: str, start: int, stop: int) -> Slice | None:
        """None when there is no such object."""

    def create(self, name: str, data: bytes) -> bool:
        """False when the name is taken, or another writer is taking it just now."""

    def replace(self, name: str, data: bytes) -> None: ...

    def delete(self, names: Sequence[str]) -> None:
        """Those that are gone already are no error."""

    def list(self, folder: str) -> Iterator[Listed]:
        """All objects below a folder, in no particular order."""

    def sync(self) -> None:
        """Makes all that was created survive a loss of power."""
