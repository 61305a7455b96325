"""One tier's policy, as the `eviction` setting has it. Engines and `simulate` ask it about every use."""

from collections.abc import Callable

from kvoffload.keys import Chain
from kvoffload.policy.reuse import Reuse
from kvoffload.policy.verdict import LRU, Verdict
from kvoffload.settings import Settings


class Policy:
    def __init__(
        self,
        tier: str,
        settings: Callable[[], Settings],
        capacity: Callable[[], int],
        in_engines: Callable[[], int] = int,
    ) -> None:
        """`tier` is "ram" or "disk". `in_engines` gives the bytes that it may leave to the engines' own caches."""
        self.tier, self._settings = tier, settings
        self.reuse = Reuse(capacity, self.block_bytes, in_engines)

    def hit(self, chain: Chain, part: int | None, blocks: int) -> Verdict:
        """Return the verdict on a load of one part's first blocks or, with None, on a use of all parts."""
        return self._applied(self.reuse.hit(chain, part, blocks)) if self._learns() else LRU

    def save(self, chain: Chain, part: int, start: int, stop: int, *, is_held: bool = False) -> Verdict:
        """Return the verdict on computed blocks. `is_held` says that the tier has them already."""
        if not self._learns():
            return LRU
        verdict = self._applied(self.reuse.save(chain, part, start, stop, stop if is_held else start))
        return _as_lru(verdict) if chain.must_be_written and verdict.refuses else verdict

    def recall(self, chain: Chain, part: int, stop: int) -> Verdict:
        """Return the verdict on a chain's last use, for blocks that are copied again without being used."""
        return self._applied(self.reuse.recall(chain, stop)) if self._learns() else LRU

    def is_tight(self) -> bool:
        """Whether more room may bring more hits. LRU cannot tell, and assumes so."""
        return not self._learns() or self.reuse.is_tight()

    def block_bytes(self, chain: Chain, part: int) -> int:
        """What a block takes in the tier. Checkpoints are too few to count, unless it has nothing else."""
        parts = chain.namespace.parts
        return sum(it.block_bytes for it in parts if it.window is None) or parts[part].block_bytes

    def _learns(self) -> bool:
        settings = self._settings()
        return settings.eviction == "auto" or (self.tier == "disk" and settings.disk_writes_per_day is not None)

    def _applied(self, verdict: Verdict) -> Verdict:
        return verdict if self._settings().eviction == "auto" else _as_lru(verdict)


def _as_lru(verdict: Verdict) -> Verdict:
    return verdict._replace(levels=LRU.levels, spared_share=LRU.spared_share)
