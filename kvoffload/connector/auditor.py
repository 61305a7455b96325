"""Which of an engine's hits are checked, and what follows from a mismatch."""

import logging
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from kvoffload.format.comparison import Finding
from kvoffload.keys import Chain

OUTCOMES = ("passed", "failed", "skipped")
CHAINS_TO_STOP = 3
PASSES_TO_SETTLE = 100

_log = logging.getLogger("kvoffload")


class Suspect(NamedTuple):
    """The first block of an audited load. Every chain that has it stands on that load."""

    position: int
    block_hash: bytes

    def is_in(self, chain: Chain) -> bool:
        return self.position < len(chain) and chain.hashes[self.position] == self.block_hash


class Auditor:
    def __init__(
        self, share: Callable[[], float], count: Callable[[str], None], places: str, *, is_untested: bool = False
    ) -> None:
        """`share` gives the setting. `places` are the options by which a command names the engine's tiers.

        On an engine whose release `is_untested`, every hit is audited until enough have passed.
        """
        self._share, self._count, self._places = share, count, places
        self._is_unproven = is_untested
        self._due = Fraction(0)
        self._barred: dict[Suspect, Chain] = {}
        self._doubted: set[Suspect] = set()  # since the doubt was last settled
        self._passes = 0
        self.has_stopped = False

    def take_turn(self) -> bool:
        """Call it once for each hit. Return whether that is to be audited."""
        if not (share := self._share()):
            return False
        self._due += 1 if self._doubted or self._is_unproven else Fraction(share).limit_denominator(10**9)
        is_due = self._due >= 1
        self._due -= is_due
        return is_due

    def give_back_turn(self) -> None:
        """The hit was not served after all, so the next is audited in its place."""
        self._due = max(self._due, Fraction(1))

    def trusted(self, chain: Chain) -> Chain:
        """The leading blocks that may be loaded and saved."""
        stop = min((it.position for it in self._barred if it.is_in(chain)), default=None) if self._barred else None
        return chain if stop is None else chain.head(stop)

    def lift_bars(self, is_purged: Callable[[Chain], bool]) -> None:
        self._barred = {suspect: chain for suspect, chain in self._barred.items() if not is_purged(chain)}

    def note(self, chain: Chain, suspect: Suspect, finding: Finding) -> None:
        """Record an audit's finding. `chain` ends with the block that was compared."""
        report(chain, finding, self._count, self._places)
        if finding.outcome == "passed":
            self._passes += 1
            if self._passes >= PASSES_TO_SETTLE:
                self._doubted.clear()
                self._is_unproven = False
        elif finding.outcome == "failed":
            self._passes = 0
            if len(self.trusted(chain)) == len(chain):  # and not one more hit of a chain that has failed
                self._barred[suspect] = chain.head(suspect.position + 1)
                self._doubted.add(suspect)
            if len(self._doubted) >= CHAINS_TO_STOP and not self.has_stopped:
                self.has_stopped = True
                _log.error(
                    "kvoffload has stopped loading and saving, since %d different chains failed their audits. "
                    "It has deleted nothing. If this engine is at fault, mend it and restart it. %s",
                    CHAINS_TO_STOP,
                    _remedy(chain, self._places),
                )


def report(chain: Chain, finding: Finding, count: Callable[[str], None], places: str) -> None:
    count(f"audits.{finding.outcome}")
    if finding.outcome == "failed":
        _log.warning(
            "kvoffload found a mismatch in an audit: block %d of chain %s is not what this engine computes (%s). "
            "The stored one %s. That chain is no longer served, and every hit is audited for now. %s",
            len(chain) - 1,
            chain.hashes[0].hex()[:12],
            finding.gap,
            finding.origin or "is of unknown origin",
            _remedy(chain, places),
        )


def _remedy(chain: Chain, places: str) -> str:
    if not places:
        return "The stored KV is this engine's own, and goes with it."
    return f"If the stored KV is at fault, run: kvoffload purge --namespace {chain.namespace.id[:12]} {places}"
