"""What the shared tier needs from a bucket, a folder or a server."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple

from kvoffload.errors import StoreError

# Everything lies under this name, so that another layout, or anybody else's files, can share the prefix.
# Encrypted packs lie here too: nodes with any key or none read the same tombstones.
ROOT = "kvoffload-1"

Operation = Literal["create", "read", "list", "delete"]


class SharedError(StoreError):
    """A request to the shared tier failed. The message holds no credential."""


class DeniedError(SharedError):
    """The storage knows who asks, and does not permit the request."""


class Slice(NamedTuple):
    data: memoryview  # shorter than was asked for where the object ends
    object_bytes: int


class Listed(NamedTuple):
    name: str
    size: int
    created_at: float  # seconds since the epoch, by the storage's clock


class Hazard(NamedTuple):
    """Something in the storage's own configuration that will cost KV or purges."""

    finding: str
    remedy: str


class Storage(ABC):
    """Objects appear whole or not at all. Every call may block for long, and raises `SharedError` when it fails."""

    PERMISSIONS: ClassVar[Mapping[Operation, str]]  # what each operation needs, in the storage's own terms
    mount: str | None = None  # where a folder's filesystem is mounted, once that is known
    ttl = 0.0  # after which new packs expire, in a storage that expires objects one by one

    @abstractmethod
    def read(self, name: str, start: int, stop: int) -> Slice | None:
        """Return a range of an object's bytes, or None when there is no such object."""

    @abstractmethod
    def create(self, name: str, data: bytes) -> bool:
        """Create an object. Return False only when another object has the name."""

    @abstractmethod
    def replace(self, name: str, data: bytes) -> None: ...

    @abstractmethod
    def delete(self, names: Sequence[str]) -> None:
        """Delete objects. Those that are gone already are no error."""

    @abstractmethod
    def list(self, folder: str) -> Iterator[Listed]:
        """Yield all objects below a folder, in no particular order."""

    @abstractmethod
    def sync(self) -> None:
        """Makes all that was created survive a loss of power."""

    def make_durable(self) -> None:
        """Return once tombstones and controls would survive a crash of the storage, as far as it can see to that."""
        self.sync()

    def hazards(self) -> Sequence[Hazard]:
        return ()
