"""What a copy job needs from the place that blocks come from, and from the place that they go to."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import msgspec

from kvoffload.format.buffers import Bytes
from kvoffload.format.header import Header
from kvoffload.keys import Chain, Namespace

Progress = Callable[[int, int], None]


class Segment(msgspec.Struct, frozen=True, array_like=True):
    """The first `blocks` blocks of a pack, or of anything else that a header can describe."""

    header: Header
    blocks: int
    uses: tuple[tuple[int, int], ...] = ()  # (so many leading blocks, were last used then)
    # Where its source finds the bytes.
    offset: int = 0
    name: bytes = b""
    tokens: bytes = b""  # for a source that has nowhere else to read them
    hits: tuple[int, ...] = ()  # for each of `uses`, where they are known
    pinned: int = 0  # leading blocks


class ReadResult(NamedTuple):
    """The outcome of a read from a copy's source."""

    blocks: Bytes  # the leading valid ones, a row each
    shortfall: str = "damaged"  # why there are fewer than were asked for, if there are
    tokens: bytes = b""  # of the whole segment, where they are kept


class Source(Protocol):
    """A place that blocks are copied from."""

    def read(self, segment: Segment, first: int, stop: int) -> ReadResult:
        """Read blocks [first, stop) of a segment. It is called on several threads at once."""


class Destination(Protocol):
    """A place that blocks are copied to."""

    def room(self) -> int | None:
        """Return how many bytes fit without evicting anything, or None for any number."""

    def is_encrypted(self) -> bool: ...

    def keeps_tokens(self) -> bool: ...

    def bars(self, header: Header) -> bool:
        """Whether a purge covers such a pack."""

    def put(self, chain: Chain, part: int, start: int, blocks: Bytes, wait_for_turn: Callable[[], None]) -> None:
        """Write a pack, and publish it after `wait_for_turn`. It runs on several threads, and may drop the save."""

    def touch(self, chain: Chain) -> None: ...


class Tier(Source, Destination, Protocol):
    """A store or a shared tier, which can be the source and the destination of one copy."""

    def namespaces(self) -> dict[str, Namespace]: ...

    def segments(self, *namespace_ids: str) -> Iterator[Segment]:
        """Yield the segments of these namespaces that would be served."""

    def delete(self, segments: Sequence[Segment]) -> None:
        """Delete segments, once whatever was put would survive a loss of power."""


@dataclass(frozen=True)
class Conversion:
    """Parts of a block at the source, and the parts of the target namespace that are made of them."""

    sources: tuple[int, ...]
    targets: tuple[int, ...]
    convert: Callable[[Sequence[Bytes]], Sequence[Bytes]] = list


@dataclass(frozen=True)
class Route:
    """How one namespace's blocks become those of a target namespace."""

    target: Namespace
    conversions: tuple[Conversion, ...]

    @classmethod
    def unchanged(cls, target: Namespace) -> "Route":
        return cls(target, tuple(Conversion((part,), (part,)) for part in range(len(target.parts))))

    def is_chained(self, conversion: Conversion) -> bool:
        """Whether its blocks are useless without their parents, as those of full attention are."""
        return self.target.parts[conversion.targets[0]].window is None
