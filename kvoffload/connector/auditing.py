"""The comparisons that a rank has under way for audits, and how the ranks' findings become one."""

import time
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import NamedTuple

from kvoffload.client.engine import WorkerStore
from kvoffload.connector.auditor import Auditor, Suspect
from kvoffload.connector.purges import EVERYTHING
from kvoffload.connector.refusals import Refusal
from kvoffload.format.comparison import Finding, worst
from kvoffload.keys import Chain
from kvoffload.service.audits import Computed
from kvoffload.tiers.records import Purges, Tombstone

# How long a request waits for the store to say whether there is a checkpoint one block before the end of its hit.
CHECKPOINT_SECONDS = 0.25
_COMPARING_SECONDS = 30.0
AUDITS_FAILED = Refusal("audit_failed", "stored KV is not what this engine computes")


class AuditEnd(NamedTuple):
    """One rank's finding in the audit with this number."""

    number: int
    finding: Finding


@dataclass
class OpenAudit:
    """An audit from its hit until all ranks have reported."""

    chain: Chain  # up to the block that is compared
    first_loaded: int  # of its blocks, for this request or an earlier one. It is 0 if the connector cannot tell.
    findings: list[Finding] = field(default_factory=list, kw_only=True)

    @property
    def suspect(self) -> Suspect:
        """A mismatch may come from any loaded block before the compared one, so it bars all from the first."""
        return Suspect(self.first_loaded, self.chain.hashes[self.first_loaded])

    def close(self, auditor: Auditor) -> bool:
        """Record the finding with the largest error for its tolerance, or a skip. Return whether the audit failed."""
        gap = worst([finding.gap for finding in self.findings])
        finding = next((finding for finding in self.findings if finding.gap is gap), Finding())
        auditor.note(self.chain, self.suspect, finding)
        return finding.outcome == "failed"


class _Comparison(NamedTuple):
    chain: Chain
    future: futures.Future[Finding]
    deadline: float


class Comparisons:
    """Compares computed blocks with stored ones in the background. One that misses its deadline counts as skipped."""

    def __init__(self, store: WorkerStore) -> None:
        self._store = store
        self._started: dict[int, _Comparison] = {}

    def start(self, number: int, chain: Chain, parts: Sequence[Computed]) -> None:
        """Start comparing these parts of the chain's last block. With no parts, the audit is skipped."""
        deadline = time.monotonic() + _COMPARING_SECONDS + self._store.settings.load_timeout
        self._started[number] = _Comparison(chain, self._store.start_audit(chain, parts), deadline)

    def take_ended(self) -> list[AuditEnd]:
        """Return each comparison's finding once, when it has finished or timed out."""
        ends, now = [], time.monotonic()
        for number, (_, future, deadline) in list(self._started.items()):
            if future.done() or now > deadline:
                ends.append(AuditEnd(number, future.result() if future.done() else Finding()))
                del self._started[number]
        return ends

    def wait(self, deadline: float) -> dict[int, Chain]:
        """Wait for the comparisons under way, at most until `deadline`. Return their chains by audit number."""
        futures.wait([it.future for it in self._started.values()], max(0.0, deadline - time.monotonic()))
        return {number: it.chain for number, it in self._started.items()}


def distrusted(auditor: Auditor, failed: Chain) -> Purges:
    """Return what the engine's own cache must drop after an audit of this chain has failed."""
    return EVERYTHING if auditor.has_stopped else Purges([Tombstone({"root": failed.hashes[0].hex()}, 0)])
