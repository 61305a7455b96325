"""The messages between a client and the node's service. Both sides are of one version, which the greeting proves.

No message carries KV. Blocks lie in segments of shared memory, and messages name their slots.
"""

from typing import Annotated, Any

import msgspec

from kvoffload.format.comparison import BlockLayout
from kvoffload.keys import Chain, Lora, Namespace
from kvoffload.keys.hashing import HASH_BYTES, TOKEN_BYTES
from kvoffload.service.fetch import Priority
from kvoffload.tiers.measured import Speeds
from kvoffload.tiers.ram.arena import Pool
from kvoffload.tiers.ram.slots import SlotRun
from kvoffload.tiers.rates import Sample
from kvoffload.tiers.records import PurgeField, Source
from kvoffload.tiers.tier import Found, RamRuns

HEARTBEAT_SECONDS = 0.25
SILENT_SECONDS = 3.0  # after this long without a word, the other side counts as stopped until it speaks again
NAMESPACES_KEPT = 32  # a client describes a namespace again once it has named this many others

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Name = Annotated[str, msgspec.Meta(max_length=256)]
BlockHash = Annotated[bytes, msgspec.Meta(min_length=HASH_BYTES, max_length=HASH_BYTES)]


class ProtocolError(Exception):
    """A message that no client or service of this version sends."""


class Greeting(msgspec.Struct):
    """The service's first message. Every version must be able to read it, so it only ever gains optional fields."""

    version: str
    pid: int = 0
    is_standalone: bool = False  # started by `kvoffload serve`
    key_ids: list[str | None] = []
    shared: str | None = None
    uploads: bool = False
    ttl: float = 0.0
    nonce: bytes = b""

    def __str__(self) -> str:
        return "the node's `kvoffload serve`" if self.is_standalone else f"a service of its own (pid {self.pid})"


class WireChain(msgspec.Struct, array_like=True):
    """A `Chain` whose namespace the client has described before."""

    namespace: str
    hashes: Annotated[tuple[BlockHash, ...], msgspec.Meta(min_length=1)]
    lora: Lora | None
    tenant: Name | None
    tokens: bytes | None
    has_media: bool
    computed_at: int
    origin: Name
    must_be_written: bool
    tails: dict[int, Count]
    last_used_at: Count = 0

    @classmethod
    def of(cls, chain: Chain, *, with_tokens: bool = False) -> "WireChain":
        return cls(
            chain.namespace.id,
            chain.hashes,
            chain.lora,
            chain.tenant,
            chain.tokens if with_tokens else None,
            chain.has_media,
            chain.computed_at,
            chain.origin,
            chain.must_be_written,
            dict(chain.tails),
            chain.last_used_at,
        )

    def within(self, namespace: Namespace) -> Chain:
        if self.tokens is not None and len(self.tokens) < len(self.hashes) * namespace.block_tokens * TOKEN_BYTES:
            raise ProtocolError("a chain has fewer tokens than blocks")
        return Chain(
            namespace,
            self.hashes,
            self.lora,
            self.tenant,
            self.tokens,
            self.has_media,
            self.computed_at,
            self.origin,
            must_be_written=self.must_be_written,
            tails=self.tails,
            last_used_at=self.last_used_at,
        )


class _Message(msgspec.Struct, array_like=True, tag=True):
    pass


class Proof(_Message):
    """Before `Hello`, and in answer to that: the sender holds the store's key."""

    nonce: Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
    mac: bytes


# From a client.


class Hello(_Message):
    """A client's first message. A scheduler and a command have no `rank`, and a command has no `engine`."""

    engine: Name | None = None  # equal for the processes of one engine
    rank: Count | None = None  # of the parts that it copies
    saves: bool = False
    uses_disk: bool = True
    ram_size: Count = 0  # what it adds to a service that engines started
    staging_size: Count = 0


class Describe(_Message):
    namespace: dict[str, Any]


class Attach(_Message):
    """The engine now uses this namespace, so its workers get that namespace's segments and empty slots."""

    namespace: str


class Alive(_Message):
    """The answer to a heartbeat, with what the client has counted since the last."""

    counts: Annotated[dict[Name, Count], msgspec.Meta(max_length=1024)]


class Lookup(_Message):
    number: int
    chain: WireChain
    ranks: frozenset[int] | None  # those that count, if the others answer for themselves
    on_node: Count | None = None  # given to ask the shared tier for more


class SavedRun(msgspec.Struct, array_like=True):
    chain: Count  # its place in the message's list
    part: Count
    start: Count
    slots: Annotated[list[SlotRun], msgspec.Meta(min_length=1)]
    owner: int  # by which its write can be spared from shedding


class Save(_Message):
    """Empty slots that a copy is filling. Unless it `has_landed` already, a `Landed` with its number follows."""

    number: int
    chains: list[WireChain]
    runs: list[SavedRun]
    has_landed: bool
    wanted_bytes: Count  # with those that found no slot
    may_shed: bool  # RAM would keep those, so queued writes may give way to them
    spared: list[int]


class Landed(_Message):
    number: int
    is_valid: bool


class GiveBack(_Message):
    """Empty slots that will not be used."""

    slots: list[SlotRun]


class Holding(_Message):
    """The engine's own cache has these blocks, from depth `start` on. If RAM drops them, it copies them out again."""

    namespace: str
    part: Count
    start: Annotated[int, msgspec.Meta(ge=0, le=2**24)]
    hashes: Annotated[tuple[BlockHash, ...], msgspec.Meta(min_length=1)]
    step_bytes: Count  # the most that one step of the engine fills on this rank


class NotHolding(_Message):
    namespace: str
    part: Count
    hashes: tuple[BlockHash, ...]


class StartLoad(_Message):
    number: int
    chain: WireChain
    part: Count
    start: Count
    stop: Count
    hit_blocks: Count
    timeout: Seconds


class StartPrefetch(_Message):
    number: int
    chain: WireChain
    parts: Annotated[list[Count], msgspec.Meta(min_length=1)]
    start: Count
    priority: Priority


class SkipTo(_Message):
    """The engine computes the blocks before this one, so a prefetch need not read them."""

    number: int
    block: Count


class Cancel(_Message):
    """Of a load or a prefetch."""

    number: int
    has_timed_out: bool = False


class Release(_Message):
    """No copy reads the slots of this delivery any more."""

    lease: int


class Use(_Message):
    chain: WireChain
    hits: Count


class Retain(_Message):
    """A hint to keep a chain in RAM for a while."""

    hint_id: str
    chain: WireChain
    seconds: Seconds


class EndRetain(_Message):
    hint_id: str
    tenant: str | None
    evicts: bool


class Preload(_Message):
    namespace: str
    parts: list[Count]


class Supersede(_Message):
    namespace: str


class NoteSpeeds(_Message):
    namespace: str
    speeds: Speeds


class _Call(_Message):
    """A request that may wait for a disk. A `Reply` with its number follows."""

    number: int


class Flush(_Call):
    timeout: Seconds | None


class Leave(_Call):
    timeout: Seconds


class WaitingLookup(_Call):
    chain: WireChain
    is_local: bool


class Audit(_Call):
    """Compare the chain's last block with what lies in these slots, which go back to the service."""

    chain: WireChain
    parts: list[tuple[Count, BlockLayout, SlotRun]]


class ListNamespaces(_Call):
    tier: str


class MeasureNamespace(_Call):
    tier: str
    namespace: str


class ListPrefixes(_Call):
    """The next few of the stored prefixes, as tokens, the hottest first."""

    namespace: str
    lora: Lora | None
    is_first: bool


class DeletePurged(_Call):
    pass


class FindInRam(_Call):
    """The result is the chain's `RamRuns`."""

    chain: WireChain


class ListRam(_Call):
    """The result is the next few `ListedRun`s, or none after the last."""

    is_first: bool


class MatchInRam(_Call):
    """Free what has been purged. The result is the `MatchedBlocks` that these matches select of the rest."""

    matches: list[dict[PurgeField, str]]


# From the service.


class State(_Message):
    """The heartbeat. The first is the answer to `Hello`."""

    mode: str
    file_settings: dict[str, Any]
    disk_size: int
    ram_size: int  # the whole tier's
    pack_depth: int  # how many packs the disk reads at once
    barred_until: int = 0  # all KV from before then is in doubt, since the node may have missed a purge


class Counted(_Message):
    """What the service has counted. One client hears it, so that a sum over all engines is right."""

    counts: dict[str, int]


class Logged(_Message):
    level: int
    text: str


class NewSegment(_Message):
    """It comes with the segment's descriptor."""

    number: int
    pool: Pool
    slots: int


class ExpectCopies(_Message):
    """A segment has blocks, or the next reads go there."""

    segment: int


class DropSegment(_Message):
    number: int


class EmptySlots(_Message):
    """Slots that the worker may fill. It gives back those of any other namespace."""

    namespace: str
    slots: list[SlotRun]


class TooManySlots(_Message):
    """The worker's share has shrunk, so it gives back its empty slots of this pool beyond `keep`."""

    pool: Pool
    keep: int


class Answer(_Message):
    """To a `Lookup`. One that is not final has RAM's share, while the disk is being asked."""

    number: int
    found: Found
    in_ram: RamRuns | None
    is_final: bool = True
    has_timed_out: bool = False


class InRam(_Message):
    """What RAM has of a chain after a prefetch."""

    chain: WireChain
    runs: RamRuns


class Fetched(_Message):
    """Runs of blocks that a backward prefetch has just brought into RAM. The chain is named by its last block."""

    namespace: str
    last_hash: bytes
    part: int
    runs: list[tuple[int, int]]


class Delivery(_Message):
    """Blocks of a load, each run with its first block. Their slots keep their bytes until the lease is released."""

    number: int
    lease: int
    tier: str
    pieces: list[tuple[int, SlotRun]]


class LoadEnded(_Message):
    """Nothing is delivered from `reached` on."""

    number: int
    reached: int
    shortfall: str | None


class Dropped(_Message):
    """RAM has dropped these blocks, which the worker is `Holding`. They had this date and origin."""

    namespace: str
    part: int
    hashes: list[bytes]
    computed_at: int
    origin: str


class Wanted(_Message):
    """The disk lacks the chain from `start` on, and would take the blocks that RAM has dropped."""

    chain: WireChain
    part: int
    start: int


class PrefetchEnded(_Message):
    number: int


class Measured(_Message):
    samples: list[Sample]


class Reply(_Message):
    """The result is None if the call failed."""

    number: int
    result: Any


class ListedRun(msgspec.Struct, array_like=True):
    """Consecutive blocks in RAM, of the one part that stands for its namespace."""

    source: Source
    block_tokens: int
    start: int
    parent: bytes | None
    hashes: bytes
    used_at: int


class MatchedBlocks(msgspec.Struct, array_like=True):
    namespace: str
    root: bytes
    part: int
    blocks: int
    nbytes: int


Call = (Flush | Leave | WaitingLookup | Audit | ListNamespaces | MeasureNamespace | ListPrefixes | DeletePurged) | (
    FindInRam | ListRam | MatchInRam
)
FromClient = (
    (Hello | Describe | Attach | Alive | Lookup | Save | Landed | GiveBack | StartLoad | StartPrefetch | Cancel)
    | (SkipTo | Proof | Release | Use | Retain | EndRetain | Preload | Supersede | NoteSpeeds | Holding | NotHolding)
    | Call
)
FromService = (
    State | Counted | Logged | NewSegment | DropSegment | EmptySlots | TooManySlots | Answer | InRam | Delivery
) | (ExpectCopies | Fetched | LoadEnded | PrefetchEnded | Measured | Reply | Dropped | Wanted)
