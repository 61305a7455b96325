"""KV events for routers: which prefixes this engine could load from its store, and which of them from RAM.

Any process may write, evict or purge, and none tells the others. So a thread asks the index: a block is announced once
a lookup finds it on every rank, and withdrawn once a lookup no longer does. Blocks are offered by the requests
that save or hit them, and by the inventory of what was stored before.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_events import AllBlocksCleared

from kvoffload.keys import Chain, Namespace
from kvoffload_vllm import hooks
from kvoffload_vllm.hooks import Around
from kvoffload_vllm.telemetry.announced import Announced, Block
from kvoffload_vllm.telemetry.event_shapes import EventShapes
from kvoffload_vllm.telemetry.inventory import Inventory

logger = logging.getLogger("kvoffload.vllm")

MAX_BLOCKS = 1 << 20  # beyond it, the oldest are withdrawn although they may still be stored
MAX_OFFERS = 4096
MAX_UNTAKEN_EVENTS = 256  # the inventory waits for an engine that takes no steps
INVENTORY_DELAY_SECONDS = 5.0  # for routers that subscribe once the server is up
OFFER_SECONDS = 60.0  # after which its save is taken to have been dropped
KEEP_STEPPING_SECONDS = 2.0
TICK_SECONDS = 0.05
SWEEP_SECONDS = 1.0  # the least time between two checks of a block
SWEEP_SECONDS_PER_TICK = 0.001  # the thread shares the interpreter with the scheduler


class _Offer(NamedTuple):
    request: Any
    chain: Chain
    made_at: float
    check_at: float


@dataclass
class _Medium:
    name: str
    lookup: Callable[[Chain], int]
    announced: Announced = field(default_factory=Announced)


class Announcer:
    """Makes KV events of what the store holds. `lookups` give a chain's blocks in each medium, and may wait.

    `manager` is vLLM's `KVCacheManager`. `wake` has an idle engine look at `has_events`.
    """

    def __init__(
        self,
        manager: Any,
        namespace: Namespace,
        lookups: Mapping[str, Callable[[Chain], int]],
        inventory: Inventory | None = None,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        self._inventory, self._wake = inventory, wake
        self._running_since: float | None = None  # before that, the engine has not seeded its hashes
        self._listed_epoch: int | None = None
        self._listed_blocks = 0
        self._shapes = EventShapes(manager, namespace.block_tokens)
        self.namespace = namespace  # which follows the engine's weights
        self._media = [_Medium(*it) for it in lookups.items()]
        self._epoch = 0
        self._incoming: deque[_Offer] = deque(maxlen=MAX_OFFERS)
        self._offers: dict[str, _Offer] = {}
        self._offered_at = self._settled_at = 0.0
        self._unswept: list[tuple[_Medium, Block]] = []
        self._next_sweep = 0.0
        self._events: deque[Any] = deque()
        self._closing = threading.Event()
        self._notice_resets(manager)
        self._thread = threading.Thread(target=self._run, name="kvoffload-events", daemon=True)
        self._thread.start()

    def offer(self, request: Any, chain: Chain) -> None:
        """Note that these blocks of the request are in the store, or are about to be."""
        now = time.monotonic()
        self._incoming.append(_Offer(request, chain, now, now))
        self._offered_at = now
        if self._inventory:
            self._inventory.note_request(request, chain)

    @property
    def has_events(self) -> bool:
        """Whether an idle engine should keep stepping, since vLLM publishes events only after a step."""
        self._running_since = self._running_since or time.monotonic()
        expects_more = self._settled_at <= self._offered_at > time.monotonic() - KEEP_STEPPING_SECONDS
        return expects_more or bool(self._events)

    def take_events(self) -> list[Any]:
        self._running_since = self._running_since or time.monotonic()
        return [self._events.popleft() for _ in range(len(self._events))]

    def close(self) -> None:
        self._closing.set()
        self._thread.join(1.0)

    def _notice_resets(self, manager: Any) -> None:
        """A router forgets every medium at `AllBlocksCleared`, so blocks are announced again."""

        def take_and_notice(take_events: Around) -> Any:
            events = take_events()
            self._epoch += any(isinstance(event, AllBlocksCleared) for event in events)
            return events

        hooks.wrap("KVCacheManager.take_events", take_and_notice, manager)

    def _run(self) -> None:
        has_failed = False
        while not self._closing.wait(TICK_SECONDS):
            try:
                self._confirm_offers()
                self._take_inventory()
                self._sweep()
                if self._events:
                    self._wake()
            except Exception:
                if not (has_failed or self._closing.is_set()):
                    logger.exception("kvoffload could not make a KV event. Later failures are not logged.")
                has_failed = True

    def _confirm_offers(self) -> None:
        began = time.monotonic()
        while self._incoming:
            offer = self._incoming.popleft()
            earlier = self._offers.get(offer.request.request_id)
            if earlier is None or len(earlier.chain) <= len(offer.chain):
                self._offers[offer.request.request_id] = offer
        for request_id, offer in list(self._offers.items()):
            if (now := time.monotonic()) < offer.check_at:
                continue
            del self._offers[request_id]
            present, _ = self._announce(offer.request, offer.chain)
            waited = now - offer.made_at
            if present < len(offer.chain) and waited < OFFER_SECONDS and len(self._offers) < MAX_OFFERS:
                self._offers[request_id] = offer._replace(check_at=now + waited / 2)
        if not self._offers:
            self._settled_at = began

    def _take_inventory(self) -> None:
        is_time = self._running_since and time.monotonic() >= self._running_since + INVENTORY_DELAY_SECONDS
        if not (self._inventory and is_time and self._inventory.may_list):
            self._listed_epoch = None  # all is withdrawn while the store is off
            return
        if self._listed_epoch != self._epoch:
            self._listed_epoch, self._listed_blocks = self._epoch, 0
            self._inventory.begin()
        # Half of the room is left to requests, whose announcements would otherwise push out the hottest.
        if len(self._events) < MAX_UNTAKEN_EVENTS and self._listed_blocks < MAX_BLOCKS // 2:
            for request, chain in self._inventory.due():
                self._listed_blocks += self._announce(request, chain)[1]

    def _announce(self, request: Any, chain: Chain) -> tuple[int, int]:
        """Return the most blocks of the chain that a medium has, and the most that are news."""
        found = [medium.lookup(chain) for medium in self._media]
        # The save may have landed after a medium was asked, and an offer ends once any has all of it.
        counts = [it.lookup(chain) if n < max(found) else n for it, n in zip(self._media, found, strict=True)]
        news = [self._announce_in(it, request, chain.hashes[:n]) for it, n in zip(self._media, counts, strict=True)]
        return max(found), max(news)

    def _announce_in(self, medium: _Medium, request: Any, hashes: tuple[bytes, ...]) -> int:
        """Return how many of these blocks are news."""
        stop, epoch = min(len(hashes), self._shapes.hashed_blocks(request)), self._epoch
        start, parent = stop, None
        while start:
            parent = medium.announced.find(self._shapes.hashes(request, start - 1))
            if parent and parent.epoch == epoch:
                break
            start, parent = start - 1, None
        if start == stop:
            return 0
        self._events.append(self._shapes.stored(request, start, stop, medium.name))
        for index in range(start, stop):
            engine_hashes = self._shapes.hashes(request, index)
            block = medium.announced.find(engine_hashes)
            parent = block or medium.announced.add(Block(engine_hashes, hashes[index], parent, epoch))
            parent.epoch = epoch
        while len(medium.announced) > MAX_BLOCKS:
            self._withdraw(medium, medium.announced.path(medium.announced.oldest_leaf()), 0)
        return stop - start

    def _sweep(self) -> None:
        began = time.monotonic()
        if not self._unswept and began >= self._next_sweep:
            self._unswept = [(medium, leaf) for medium in self._media for leaf in medium.announced.leaves()]
            self._next_sweep = began + SWEEP_SECONDS
        until = time.thread_time() + SWEEP_SECONDS_PER_TICK  # waits for the service cost the scheduler nothing
        while self._unswept and time.thread_time() < until and time.monotonic() < began + TICK_SECONDS:
            medium, leaf = self._unswept.pop()
            if path := medium.announced.path(leaf):
                self._withdraw(
                    medium, path, medium.lookup(Chain(self.namespace, tuple(block.our_hash for block in path)))
                )

    def _withdraw(self, medium: _Medium, path: list[Block], keep: int) -> None:
        if hashes := medium.announced.cut(path, keep):
            self._events.append(self._shapes.removed(hashes, medium.name))
