"""Audits on the scheduler: a hit is loaded one block short, and the workers compare the block that the engine computes.

Whatever is computed on top of that hit stays unsaved until they have.
"""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvoffload.client.engine import SchedulerStore
from kvoffload.connector.auditing import CHECKPOINT_SECONDS, AuditEnd, OpenAudit
from kvoffload.connector.auditor import Auditor
from kvoffload.connector.cost_model import LoadPlan
from kvoffload.connector.geometry import block_layout
from kvoffload.keys import Chain, Namespace
from kvoffload.settings import tier_options
from kvoffload_vllm import versions
from kvoffload_vllm.groups import Group, with_tables
from kvoffload_vllm.messages import Run, Step, Transfer
from kvoffload_vllm.scheduler.hosts import OtherHosts
from kvoffload_vllm.scheduler.provenance import Provenance
from kvoffload_vllm.scheduler.request_state import RequestState

_SILENT_RANK_SECONDS = 300.0  # which include the step; each worker gives up on a comparison by itself


@dataclass
class _Audit(OpenAudit):
    number: int
    deadline: float | None = None  # once the workers have been told


class Auditing:
    def __init__(
        self,
        store: SchedulerStore,
        namespace: Namespace,
        groups: Sequence[Group],
        manager: Any,
        provenance: Provenance,
        hosts: OtherHosts | None,
        *,
        replays: bool,
    ) -> None:
        """An engine that `replays` a hit's last window computes slightly other KV after a hit than without one."""
        self._hosts = hosts
        self._provenance = provenance
        self._store, self._groups, self._manager = store, groups, manager
        places, is_untested = tier_options(store.settings), versions.installed() > versions.NEWEST
        self.auditor = Auditor(lambda: store.settings.audit, store.counters.add, places, is_untested=is_untested)
        self._block_tokens, self._ranks = namespace.block_tokens, len({part.rank for part in namespace.parts})
        geometry = namespace.traits.get("geometry", {}).values()
        self._is_comparable = not replays and any(block_layout(namespace, pages).is_readable for pages in geometry)
        self._numbers = itertools.count()
        self._unsent: dict[RequestState, _Audit] = {}
        self._sent: dict[int, _Audit] = {}
        self._failed: list[int] = []
        self.on_mismatch: Callable[[Chain], None] = lambda chain: None

    @property
    def needs_steps(self) -> bool:
        return bool(self._sent)

    def consider(self, state: RequestState) -> bool:
        """Shorten the attempt's load if the hit is to be audited. Return False to be asked again."""
        attempt = state.attempt
        if not (attempt.way and attempt.hit):
            return True
        if state.is_audit_due is None:
            state.is_audit_due = self.auditor.take_turn()
        if not state.is_audit_due:
            return True
        stop = attempt.way.stop // self._block_tokens - 1
        is_partial = attempt.way.stop == attempt.partial_tokens  # no step would compute that block alone
        can_resume = (
            self._is_comparable and not is_partial and self._has_checkpoint(attempt.hit.head(stop), attempt.local)
        )
        if can_resume is None and time.monotonic() < state.asked_at + CHECKPOINT_SECONDS:
            attempt.way = None
            return False
        if can_resume:
            attempt.audited = stop
            nbytes = self._store.bytes_by_tier(attempt.hit, attempt.local, stop, attempt.on_node)
            attempt.way = LoadPlan(stop * self._block_tokens, nbytes) if stop > attempt.local else None
        return True

    def open(self, state: RequestState) -> None:
        """The request's load begins, or the request itself."""
        attempt = state.attempt
        if attempt.hit and attempt.audited is not None and state not in self._unsent:
            chain = replace(attempt.hit.head(attempt.audited + 1), tokens=None)
            self._unsent[state] = _Audit(chain, self._first_loaded(state), next(self._numbers))

    def note_start(self, state: RequestState) -> None:
        attempt = state.attempt
        # Another connector may have supplied the block, or the engine may have taken less than it was offered.
        if attempt.audited is None or state.request.num_computed_tokens > attempt.audited * self._block_tokens:
            attempt.audited = None
            if state.is_audit_due and attempt.loaded:
                state.is_audit_due = False
                self._store.counters.add("audits.skipped")
            self.withdraw(state)
        self.open(state)

    def withdraw(self, state: RequestState) -> None:
        """The request will not compute the block on this hit, so another takes its turn."""
        self._unsent.pop(state, None)
        if state.is_audit_due:
            state.is_audit_due = None
            self.auditor.give_back_turn()

    def note_lookup(self, state: RequestState) -> None:
        """The request starts afresh, after a failed load or a preemption."""
        if state in self._unsent:
            self.withdraw(state)

    def plan(self, step: Step, scheduled: dict[str, int]) -> None:
        """Add the audits whose blocks this step completes, and say which its saves stand on."""
        for state, audit in list(self._unsent.items()):
            request, tokens = state.request, scheduled.get(state.request.request_id, 0)
            if tokens and request.num_computed_tokens + tokens >= len(audit.chain) * self._block_tokens:
                step.audits.append(self._order(state, audit))
                audit.deadline, state.is_audit_due = time.monotonic() + _SILENT_RANK_SECONDS, False
                self._sent[audit.number] = self._unsent.pop(state)
        if audits := [*self._unsent.values(), *self._sent.values()]:
            step.open_audits = frozenset(audit.number for audit in audits)
            step.saves = [
                save._replace(audits=frozenset(it.number for it in audits if it.suspect.is_in(save.chain)))
                for save in step.saves
            ]
        step.failed_audits, self._failed = self._failed, []

    def apply(self, ends: Iterable[AuditEnd]) -> None:
        for number, finding in ends:
            if audit := self._sent.get(number):
                audit.findings.append(finding)
        for audit in list(self._sent.values()):
            if len(audit.findings) >= self._ranks or time.monotonic() > (audit.deadline or 0):
                self._close(self._sent.pop(audit.number))

    def _first_loaded(self, state: RequestState) -> int:
        """The engine's own share of a hit may have been loaded for an earlier request."""
        group, table = with_tables(self._groups, self._manager.get_blocks(state.request.request_id).blocks)[0]
        producers = (self._provenance.of(table[block * group.span].block_id) for block in range(state.attempt.local))
        return next((at for at, it in enumerate(producers) if it is None or it.has_loaded), state.attempt.local)

    def _has_checkpoint(self, hit: Chain, local: int) -> bool | None:
        if len(hit) == local or not any(group.window for group in self._groups):
            return True
        if self._hosts:
            on_node = self._hosts.probe(hit)
            found = self._store.probe_shared(hit, on_node[0]) if on_node else None
        else:
            found = self._store.probe(hit)
        return None if found is None else found == len(hit)

    def _order(self, state: RequestState, audit: _Audit) -> Transfer:
        """KV whose producer is not known, as after another connector's load, proves nothing."""
        block, runs = len(audit.chain) - 1, []
        tables = self._manager.get_blocks(state.request.request_id).blocks
        for group, table in with_tables(self._groups, tables) if state.attempt.producer else ():
            blocks = [table[at] for at in group.positions(block, block + 1)]
            if not any(it.is_null for it in blocks):
                runs.append(Run(group.index, block, block + 1, [it.block_id for it in blocks]))
        return Transfer(state.request.request_id, audit.chain, state.identity.claim, runs, number=audit.number)

    def _close(self, audit: _Audit) -> None:
        if audit.close(self.auditor):
            self._failed.append(audit.number)
            self.on_mismatch(audit.chain)
