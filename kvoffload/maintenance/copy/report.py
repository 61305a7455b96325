"""What a migration, an export or an import will do or has done."""

from dataclasses import dataclass, field

# Why a block is left behind.
REASONS = {
    "not_hottest": "outside the size that --hottest gives",
    "no_room": "the store is full, and nothing is evicted for them: raise disk_size, or free space with `kvoffload gc`",
    "purged": "computed before a purge that covers them",
    "damaged": "their bytes are not what was written",
    "evicted": "they were deleted at the source meanwhile",
    "incomplete": "a rank or a KV group of them, or of a block before them, is missing",
    "no_parent": "a block before them is missing",
    "stale": "of another key schema, which is never served",
    "other_key": "they are plain, or under a key that encryption_key_file does not hold",
    "undescribed": "the description of their namespace is lost",
    "unattributed": "no request without adapter, salt, media or embeddings leads to them",
}


@dataclass(frozen=True)
class Proof:
    """A comparison of converted blocks with what an engine computed. Errors are relative to the values' size."""

    blocks: int
    error: float
    tolerance: float

    @property
    def holds(self) -> bool:
        return self.blocks > 0 and self.error <= self.tolerance

    def __str__(self) -> str:
        return (
            f"the worst relative error in {self.blocks:,} blocks is {self.error:.2g}, and {self.tolerance:g} is allowed"
        )


@dataclass
class CopyReport:
    """The counts of a copy. A block counts once, however many parts it has."""

    blocks: int = 0
    bytes: int = 0  # of KV, before any compression
    present: int = 0  # blocks that the target already held
    dropped: dict[str, int] = field(default_factory=dict)
    namespaces: list[str] = field(default_factory=list)
    origin: str | None = None
    proof: Proof | None = None
    deleted_bytes: int = 0  # of the source
    warm_requests: int = 0  # which must be computed again
    warm_file: str | None = None
    problems: list[str] = field(default_factory=list)  # such as lines of the log that gave no request
    pins: int = 0  # that were carried along

    @property
    def is_partial(self) -> bool:
        return bool(self.problems) or "damaged" in self.dropped
