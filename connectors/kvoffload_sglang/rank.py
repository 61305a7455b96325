"""The cache in one tensor rank of an engine: it follows each request from SGLang's queue into its radix tree.

Locks, partitions and calls to `Peers` depend only on what all ranks know alike. All else is this rank's own and runs
under a guard, so that a fault costs hits and never leaves another rank waiting.
"""

import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from kvoffload.client.engine import WorkerStore
from kvoffload.connector.auditing import AUDITS_FAILED, AuditEnd, distrusted
from kvoffload.connector.choosing import new_cost_model
from kvoffload.connector.guard import Guard
from kvoffload.connector.loading import take_samples
from kvoffload.connector.parameters import is_warmup, receipt_of, requested_mode, saves_generated, wants_receipt
from kvoffload.connector.purges import EVERYTHING, PurgeWatch
from kvoffload.connector.refusals import REMEDIES, Refusal, Refusals
from kvoffload.connector.request import Phase
from kvoffload.connector.silence import SilenceWatch
from kvoffload.connector.stats import StatsTap
from kvoffload.connector.steps import DECODE_TOKENS, StepTimer
from kvoffload.connector.time_saved import TimeSavedMeter
from kvoffload.keys import Chain, Namespace
from kvoffload.tiers.records import Purges, labels_of
from kvoffload.warmup.engines import RECEIPT_FIELD
from kvoffload_sglang.attempt import Attempt
from kvoffload_sglang.auditing import Auditing
from kvoffload_sglang.identity.model import Model
from kvoffload_sglang.identity.requests import Keys, RequestKeys
from kvoffload_sglang.identity.updates import Updates
from kvoffload_sglang.late_copies import LateCopies
from kvoffload_sglang.loading import Loading
from kvoffload_sglang.lookups import Lookups
from kvoffload_sglang.partitions import Partitions
from kvoffload_sglang.peers import Peers
from kvoffload_sglang.pools import Pools
from kvoffload_sglang.saving import Saving, lock_new_blocks
from kvoffload_sglang.telemetry import Telemetry

SHUTDOWN_SECONDS = 12.0  # SGLang kills a scheduler 15 s after it has told it to stop
MOST_RETRIES = 2
_QUIESCE_SECONDS = 1.0
_PUBLISH_SECONDS = 0.1
_OFF = "off"

_News = Purges | AuditEnd | str


class Role(NamedTuple):
    parts: list[int]  # of the namespace, one for each KV group
    reads: bool  # from the tiers, and saves. Otherwise it copies from a rank that holds the same KV.
    watches: bool  # its host's store, for purges


class Rank:
    REMEDIES: ClassVar = REMEDIES | {
        "adapter_unknown": "Load it from a folder that stays as it is, with all of its modules among the targets.",
        "adapter_changed": "Load each version under a new name, or restart the engine.",
        "media_unknown": "Leave --trust-mm-content-hashes and SGLANG_MM_SKIP_COMPUTE_HASH off.",
        "media_stale": "Flush SGLang's cache after each update of the weights.",
        "updating": "The cache goes on by itself afterwards.",
        "not_causal": "Such requests are served uncached.",
    }

    def __init__(
        self,
        tree: Any,
        params: Any,
        store: WorkerStore,
        namespace: Namespace,
        pools: Pools,
        peers: Peers,
        role: Role,
        model: Model,
        partitions: Partitions,
        telemetry: Telemetry,
    ) -> None:
        self.pools, self._tree, self._store, self._peers, self._role = pools, tree, store, peers, role
        self._model, self._partitions, self._telemetry = model, partitions, telemetry
        is_first, own_parts = peers.rank == 0, role.parts if role.reads else []
        self._count: Callable[..., None] = store.counters.add if is_first else lambda *_: None  # once for a request
        self._guard, self._tap = Guard(store.counters.add), StatsTap(store.counters)
        self._updates = Updates(namespace, model, peers, store)
        self._refusals, self._keys = Refusals(self._count, self.REMEDIES), RequestKeys(self._updates, model, peers)
        step_tokens = max(params.chunked_prefill_size or 0, 0) or 2**31
        self._costs = new_cost_model(store, namespace, step_tokens)
        self._steps = StepTimer(self._costs, most_under_way=3)
        self._worth = TimeSavedMeter(store, self._costs, namespace, self._tap) if is_first else None
        self._silence = SilenceWatch(store, namespace.block_tokens) if is_first else None
        readers = sum(peers.gather(role.reads))
        self._auditing = Auditing(store, pools, own_parts[0] if own_parts else None, readers, self._count)
        pool_tokens = pools.groups[0].pages.num_blocks * pools.groups[0].page_slots
        self._late_copies = late_copies = LateCopies(tree, store, pools, own_parts, partitions, step_tokens)
        self._lookups = Lookups(store, self._costs, self._auditing, late_copies, self._tap, own_parts, pool_tokens)
        self._loading = Loading(store, pools, role.parts, self._costs, self._tap, self._worth)
        self._saving = Saving(
            store, pools, own_parts, self._auditing, late_copies, lambda: self._is_on and store.mode == "on"
        )
        self._purges = PurgeWatch(store.path, lambda: store.barred_until) if store.path and role.watches else None
        self._refusal: Refusal | None = None  # of every request, as all ranks know
        self._was_off = store.mode == "off"
        self._requests = weakref.WeakValueDictionary[object, Any]()  # by their handles
        self._retries: dict[object, Any] = {}  # those to look up again
        self._arriving: Any = None
        self._released: list[object] = []
        self._has_stepped = False
        self._publish_at = 0.0

    @property
    def has_work(self) -> bool:
        """Whether an engine with no request should go on polling."""
        has_own = self._saving.has_work or self._lookups.has_work or self._late_copies.has_work
        return bool(has_own or self._auditing.is_open or self._tree.linker.pending_publications)

    @property
    def _is_on(self) -> bool:
        return not (self._refusal or self._updates.refusal or self._guard.is_broken) and self._store.mode != "off"

    def admit(self, request: Any) -> None:
        """Key a request that joins the queue, perhaps again, and start its lookup before SGLang matches its tree."""
        self.exchange_news()
        self._follow_weights()
        self._keys.agree_on_adapters()
        attempt = self._new_attempt(request)
        found: Keys | Refusal | None = None
        chain = None
        with self._guard:
            found = self._keys.of(request, attempt.salt)
            chain = found.chain(request) if isinstance(found, Keys) else None
        labels = labels_of(chain) if chain else None
        partition = self._partitions.of(labels, is_set_apart=self._keys.needs_own_branch(request, found))
        request.cache_salt = (attempt.salt or "") + partition.suffix or None
        if refusal := self._refusal or self._updates.refusal or (found if isinstance(found, Refusal) else None):
            attempt.miss_reason = f"bypass.{refusal.reason}"
            self._refusals.log(refusal)
        elif attempt.mode == "off":
            attempt.miss_reason = "bypass.request"
        elif isinstance(found, Keys) and chain is not None:
            attempt.keys = found
            attempt.chain = replace(chain, computed_at=partition.began_at, must_be_written=attempt.is_warmup)
            trusted = len(self._auditing.auditor.trusted(chain))
            attempt.loadable = min(trusted, request._compute_max_prefix_len(attempt.tokens) // self.pools.block_tokens)
            if self._store.mode == "off" or trusted < len(chain):
                attempt.miss_reason = "bypass.mode_off" if self._store.mode == "off" else "bypass.audit_failed"
        with self._guard:
            self._lookups.add(attempt)
        self._arriving = request

    def note_match(self, request: Any) -> None:
        """Record how much of the admitted request SGLang's own cache has."""
        self._arriving = None
        if attempt := Attempt.of(request):
            attempt.start = request.prefix_len

    def wants_retry(self, handle: object) -> bool:
        """Return whether to look a request up again at its turn, as its hit is lost or the weights changed."""
        request: Any = self._requests.get(handle)
        if (attempt := Attempt.of(request)) and self._is_stale(attempt):
            self._retries[handle] = request
            return True
        if attempt is None or attempt.chain is None or attempt.retries >= MOST_RETRIES:
            return False
        if (expected := attempt.expected or attempt.start) >= self.pools.block_tokens:
            request.init_next_round_input(self._tree, cow_mamba=False)
            if request.prefix_len + self.pools.block_tokens <= expected:
                # Not now: a lookup locks pages, which the batch that is being built may have counted on.
                self._retries[handle] = request
        return handle in self._retries

    def look_up(self) -> Future[Any] | None:
        """Return the future of the admitted request's lookup, or None if the store can add nothing to the tree."""
        request = self._arriving
        if (attempt := Attempt.of(request)) is None:
            return None
        attempt.start = request.prefix_len
        if self._is_on and attempt.loadable * self.pools.block_tokens > attempt.start:
            if attempt.has_given_up:
                attempt.miss_reason = attempt.miss_reason or "miss.gave_up"
            else:
                self._lookups.await_answer(attempt)
        return attempt.answer

    def settle_load(self, attempt: Attempt | None) -> tuple[int, Callable[[list[Any]], Future[bool]] | None]:
        """Return the pages that all ranks load, and the call that starts that."""
        own = attempt.stop if attempt and self._is_on and not self._is_stale(attempt) else 0
        votes = bool(attempt and attempt.is_audit_due), bool(attempt and attempt.can_audit)
        stop, longest, is_due, can_audit = self._peers.least(own, -own, *votes)
        if attempt is None:
            return 0, None
        if self.pools.has_checkpoints and stop != -longest:  # the others may have no checkpoint there
            stop = 0
        if stop and is_due and can_audit:
            self._auditing.open(attempt, stop)
            attempt.is_hit, stop = True, stop - 1
        elif stop and is_due:
            self._count("audits.skipped")
        elif attempt.is_audit_due:
            self._auditing.auditor.give_back_turn()
        pages = max(0, stop * self.pools.block_tokens - attempt.start) // self.pools.page_tokens
        attempt.stop = stop if pages else 0
        with self._guard:
            attempt.move_to(Phase.NO_LOAD)  # unless SGLang finds the pages
        if not pages:
            return 0, None
        attempt.expected = stop * self.pools.block_tokens
        return pages, lambda transfers: self._loading.start(attempt, self._lookups.slack(attempt), transfers)

    def release(self, handle: object) -> None:
        """Forget a request that has ended or was aborted."""
        self._retries.pop(handle, None)
        with self._guard:
            self._lookups.remove(handle)
            if attempt := Attempt.of(request := self._requests.get(handle)):
                attempt.move_to(Phase.FINISHED)
            if self._silence and request and request.output_ids:
                self._note_for_silence(self._silence, attempt)
        if self._auditing.is_open:  # not yet, since a request that has finished inserts its KV after this
            self._released.append(handle)

    def begin_step(self, batch: Any) -> None:
        self._has_stepped = True
        self._follow_weights()
        self._updates.note_step()
        with self._guard:
            is_prefill = batch.forward_mode.is_extend() and batch.extend_lens
            spans = zip(batch.prefix_lens, batch.extend_lens, strict=True) if is_prefill else ()
            self._steps.begin([span for span in spans if span[1] > DECODE_TOKENS] if batch.reqs else None)
        for request in batch.reqs if batch.forward_mode.is_extend() else ():
            if (attempt := Attempt.of(request)) and not attempt.has_started:
                self._start(request, attempt)

    def end_step(self) -> None:
        with self._guard:
            self._steps.end()

    def note_insert(self, request: Any, before: int) -> None:
        """Queue the save of what SGLang has just put into its tree for the request, from token `before` on."""
        attempt, size, end = Attempt.of(request), self.pools.block_tokens, request.kv.cache_protected_len
        if attempt is None or attempt.keys is None or attempt.chain is None or self._refusal:
            return
        self._follow_weights()
        if self._is_stale(attempt):  # some of its KV is the old weights', and some the new ones'
            self._auditing.withdraw(attempt)
            return
        if end // size <= (before // size if attempt.has_inserted else 0):
            return
        audit, attempt.has_inserted = self._auditing.take_computed(attempt, end // size), True
        unlocked = Future[None]()
        with self._guard:
            spans = lock_new_blocks(self._tree, self.pools, request, before, unlocked)
            if not saves_generated(request.sampling_params.custom_params, self._store.settings):
                end = min(end, len(request.origin_input_ids))
            chain = replace(attempt.chain, hashes=(keyed := attempt.keys.chain(request)).hashes, tokens=keyed.tokens)
            self._saving.add(attempt, chain.head(end // size), request.last_node, spans, audit, unlocked)
            return
        unlocked.set_result(None)
        if audit is not None:
            self._auditing.compare(audit, None)

    def poll(self) -> None:
        """Advance lookups, loads, saves and audits. SGLang's loop calls it once in each turn."""
        if self._model.has_waiting_requests:  # an idle engine may get an update in hundreds of pieces
            self._follow_weights()
        while self._retries:
            self._tree.linker.prefetch(self._retries.pop(next(iter(self._retries))))
        while self._released:
            self._auditing.withdraw_of(self._released.pop())
        if self._auditing.is_open:
            self.exchange_news()
        self._lookups.is_stepping, self._has_stepped = self._has_stepped, False
        with self._guard:
            self._poll()
        if not self._is_on:
            self._lookups.answer_all()
            self._loading.cancel_all()
        if self._guard.is_broken:
            self._saving.drop(lambda chain: True, "error")
            self._late_copies.forget_all()
        if time.monotonic() >= self._publish_at:
            with self._guard:
                self._publish()

    def exchange_news(self) -> None:
        """Share findings, purges and the off switch between the ranks, and apply them alike on all."""
        own: list[_News] = []
        with self._guard:
            own += self._auditing.comparisons.take_ended()
            if self._purges and (purged := self._purges.take_new()):
                own.append(purged)
            if self._store.mode == "off" and not self._was_off:
                own.append(_OFF)
            self._was_off = self._store.mode == "off"
        for news in self._peers.exchange(own):
            if isinstance(news, AuditEnd):
                if chain := self._auditing.apply(news):
                    self._distrust(chain)
            elif isinstance(news, Purges):
                self._partitions.leave_behind(news)
                self._auditing.auditor.lift_bars(news.surely_covers)
            else:
                self._partitions.leave_behind(EVERYTHING)

    def note_eviction(self, node_id: int) -> None:
        """SGLang is about to evict a leaf of its tree."""
        with self._guard:
            self._late_copies.note_eviction(node_id)

    def evict(self, component: Any, walk: Callable[[], Any]) -> Any:
        """Run SGLang's own eviction from one of its pools."""
        checkpoints = None
        with self._guard:
            checkpoints = self._late_copies.checkpoints(component)
        result = walk()
        with self._guard:
            self._late_copies.note_evicted(checkpoints or ())
        return result

    def note_flush(self) -> None:
        """A trainer that writes to the weights from outside says so by nothing but a flush."""
        self.give_up_pages()
        self._updates.note_flush()
        self._model.note_message("a flush")

    def fail(self, error: Exception) -> None:
        """Serve uncached from now on, after an error that all ranks meet alike."""
        with self._guard:
            raise error

    def quiesce(self, seconds: float = _QUIESCE_SECONDS) -> None:
        """End all use of the engine's pages. Saves get this long to find room."""
        self._lookups.answer_all()
        self._loading.cancel_all()
        deadline = time.monotonic() + seconds
        with self._guard:
            while self._saving.has_work and time.monotonic() < deadline:
                self._lookups.poll()
                self._saving.poll(waits=True)
                time.sleep(0.001)
        self._saving.drop(lambda chain: True, "reused")
        self.pools.copier.drain()

    def give_up_pages(self, seconds: float = _QUIESCE_SECONDS, *, is_final: bool = False) -> None:
        """As `quiesce`, before the tree loses its pages. RAM first gets back what it has left to the tree."""
        self.quiesce(seconds)
        with self._guard:
            self._late_copies.copy_hottest(is_final=is_final)
        self.pools.copier.drain()

    def end_lookups(self) -> None:
        """Give up all lookups and loads, and have SGLang release their pages. All ranks must call it."""
        while self._tree.linker.prefetches:  # an answer that was already given starts its load in the first round
            self.quiesce()
            self._tree.linker.check_prefetch_events()

    def close(self) -> None:
        deadline = time.monotonic() + SHUTDOWN_SECONDS
        self.give_up_pages(SHUTDOWN_SECONDS / 2, is_final=True)
        if self._worth:
            self._worth.publish(at_once=True)
        if self._purges:
            self._purges.close()
        self._store.close(max(0.0, deadline - time.monotonic()))

    def _follow_weights(self) -> None:
        if self._updates.follow():
            self._partitions.leave_behind(EVERYTHING)  # an update need not flush SGLang's own cache

    def _is_stale(self, attempt: Attempt) -> bool:
        return attempt.generation != self._updates.generation

    def _new_attempt(self, request: Any) -> Attempt:
        handle, parameters = request.cache_request_handle, request.sampling_params.custom_params
        earlier, self._requests[handle] = Attempt.of(request), request
        salt, tokens = earlier.salt if earlier else request.cache_salt, len(request.origin_input_ids)
        mode, tokens = requested_mode(parameters), tokens + len(request.output_ids)
        generation = self._updates.generation
        attempt = Attempt(
            handle, weakref.ref(request), salt, tokens, generation, mode=mode, is_warmup=is_warmup(parameters)
        )
        attempt.may_wait = not (request.priority or earlier)
        if earlier:
            self._auditing.withdraw(earlier)
            with self._guard:
                self._lookups.remove(earlier.handle)
        if earlier and not earlier.has_started and not self._is_stale(earlier):
            attempt.retries = earlier.retries + 1
            attempt.inherit_failures(earlier)
        return attempt

    def _poll(self) -> None:
        for sample in take_samples(self._store, self.pools.copier):
            self._costs.add_sample(sample)
        self._loading.poll()
        self._lookups.poll()
        if self._saving.has_work and (began := time.monotonic()) and self._saving.poll():
            self._tap.observe("save", time.monotonic() - began)
        self._late_copies.poll()
        if self._silence and not self._saving.has_work:
            self._silence.poll()

    def _publish(self) -> None:
        self._publish_at = time.monotonic() + _PUBLISH_SECONDS
        if self._worth:
            self._worth.publish()
        if self._guard.is_broken or self._refusal or self._updates.has_stopped:
            reason = "error" if self._guard.is_broken else "audit" if self._refusal is AUDITS_FAILED else "identity"
            self._tap.set(f"stopped.{reason}", 1)
        self._telemetry.publish(self._tap.take())

    def _start(self, request: Any, attempt: Attempt) -> None:
        """Count the request's outcome as it takes its first step, and attach a warm-up's receipt."""
        attempt.has_started, size = True, self.pools.block_tokens
        if attempt.audit is not None:
            block = self._auditing.block_of(attempt.audit)
            if not block * size <= request.prefix_len < (block + 1) * size:  # another's load, or ours has failed
                self._auditing.withdraw(attempt)
        with self._guard:
            self._lookups.remove(attempt.handle)
            has_loaded = attempt.phase is Phase.LOADED
            attempt.move_to(Phase.RUNNING)
            own = attempt.start if attempt.is_hit else request.prefix_len
            wanted = max(0, attempt.loadable - own // size) * size if attempt.loadable * size > own else 0
            is_hit = attempt.is_hit and request.prefix_len + size > attempt.stop * size
            declined = attempt.choice.declined if attempt.choice else None
            if not request.retraction_count:
                attempt.count_outcome(self._count, wanted, is_hit=is_hit, declined=declined)
            if attempt.chain and attempt.stored and self._role.reads and not has_loaded:
                self._store.use(attempt.chain.head(attempt.stored), hits=int(self._peers.rank == 0))
            if wants_receipt(request.sampling_params.custom_params) and self._is_on and attempt.chain is not None:
                stored = attempt.stored or self._store.hit_in_ram(attempt.chain)
                receipt = receipt_of(attempt.chain, 0, stored, self._store) | {"has_extra_key": True}
                request.customized_info = (request.customized_info or {}) | {RECEIPT_FIELD: [receipt]}

    def _note_for_silence(self, watch: SilenceWatch, attempt: Attempt | None) -> None:
        if attempt is None or not self._is_on:
            return
        if attempt.is_hit:
            watch.note_hit()
        elif attempt.mode == self._store.mode == "on" and watch.wants(attempt.tokens - attempt.start):
            watch.note_computed(attempt.chain)

    def _distrust(self, chain: Chain) -> None:
        """Stop serving a chain whose audit failed. Requests that already stand on it run on, and save nothing."""
        root = chain.hashes[0]
        self._saving.drop(lambda other: other.hashes[:1] == (root,), "audit_failed")
        if self._auditing.auditor.has_stopped:
            self._refusal = AUDITS_FAILED
        self._partitions.leave_behind(distrusted(self._auditing.auditor, chain))
