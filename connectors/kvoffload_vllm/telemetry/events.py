"""KV events for routers: which prefixes this engine could load from its store.

Any process may write, evict or purge, and none tells the others. So a thread asks the index: a block is announced once
a lookup finds it on every rank, and withdrawn once a lookup no longer does. Blocks are offered by the requests
that save or hit them, and by the inventory of what was stored before.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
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


class Announcer:
    """Makes KV events of what the store holds. `lookup` gives a chain's loadable blocks, and may wait.

    `manager` is vLLM's `KVCacheManager`. `wake` has an idle engine look at `has_events`.
    """

    def __init__(
        self,
        manager: Any,
        namespace: Namespace,
        lookup: Callable[[Chain], int],
        inventory: Inventory | None = None,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        self._inventory, self._wake = inventory, wake
        self._running_since: float | None = None  # before that, the engine has not seeded its hashes
        self._listed_epoch: int | None = None
        self._listed_blocks = 0
        self._shapes = EventShapes(manager, namespace.block_tokens)
        self.namespace = namespace  # which follows the engine's weights
        self._lookup = lookup
        self._announced = Announced()
        self._epoch = 0
        self._incoming: deque[_Offer] = deque(maxlen=MAX_OFFERS)
        self._offers: dict[str, _Offer] = {}
        self._offered_at = self._settled_at = 0.0
        self._unswept: list[Block] = []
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
            present = self._lookup(offer.chain)
            self._announce(offer.request, offer.chain.hashes[:present])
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
                self._listed_blocks += self._announce(request, chain.hashes[: self._lookup(chain)])

    def _announce(self, request: Any, hashes: tuple[bytes, ...]) -> int:
        """Return how many of these blocks are news."""
        stop, epoch = min(len(hashes), self._shapes.hashed_blocks(request)), self._epoch
        start, parent = stop, None
        while start:
            parent = self._announced.find(self._shapes.hashes(request, start - 1))
            if parent and parent.epoch == epoch:
                break
            start, parent = start - 1, None
        if start == stop:
            return 0
        self._events.append(self._shapes.stored(request, start, stop))
        for index in range(start, stop):
            engine_hashes = self._shapes.hashes(request, index)
            block = self._announced.find(engine_hashes)
            parent = block or self._announced.add(Block(engine_hashes, hashes[index], parent, epoch))
            parent.epoch = epoch
        while len(self._announced) > MAX_BLOCKS:
            self._withdraw(self._announced.path(self._announced.oldest_leaf()), 0)
        return stop - start

    def _sweep(self) -> None:
        began = time.monotonic()
        if not self._unswept and began >= self._next_sweep:
            self._unswept, self._next_sweep = self._announced.leaves(), began + SWEEP_SECONDS
        while self._unswept and time.monotonic() < began + SWEEP_SECONDS_PER_TICK:
            if path := self._announced.path(self._unswept.pop()):
                self._withdraw(path, self._lookup(Chain(self.namespace, tuple(block.our_hash for block in path))))

    def _withdraw(self, path: list[Block], keep: int) -> None:
        if hashes := self._announced.cut(path, keep):
            self._events.append(self._shapes.removed(hashes))
