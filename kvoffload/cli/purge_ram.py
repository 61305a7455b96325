"""What a purge takes from the RAM of running services and programs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvoffload.cli.common import counted
from kvoffload.inspection.services import running_services, unseen_ram
from kvoffload.service.protocol import MatchedBlocks
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.live import ram_records
from kvoffload.tiers.purging import Match
from kvoffload.units import format_size


@dataclass
class RamPurge:
    blocks: int = 0  # each once in a service, however many parts it has
    nbytes: int = 0
    roots: set[str] = field(default_factory=set)
    uncounted: list[str] = field(default_factory=list)  # whose RAM could not be looked at, and why

    def totals(self) -> dict[str, object]:
        return {"blocks": self.blocks, "bytes": self.nbytes, "uncounted": self.uncounted}

    def lines(self, verb: str) -> list[str]:
        taken = [f"{verb} {counted(self.blocks, 'block')} in RAM, {format_size(self.nbytes)}."] * bool(self.blocks)
        return taken + [f"Not counted: the RAM of {it}. The purge holds there all the same." for it in self.uncounted]

    def add(self, found: Sequence[MatchedBlocks]) -> None:
        by_part, fullest = Counter[tuple[str, int]](), Counter[str]()
        for it in found:
            by_part[it.namespace, it.part] += it.blocks
            fullest[it.namespace] = max(fullest[it.namespace], by_part[it.namespace, it.part])
        self.blocks += fullest.total()
        self.nbytes += sum(it.nbytes for it in found)
        self.roots |= {it.root.hex() for it in found}


def look_in_ram(layout: Layout, matches: Sequence[Match]) -> RamPurge:
    """Count what the matches select. Each service that answers has by then freed all that tombstones cover."""
    purge = RamPurge()
    with running_services(layout) as services:
        for service in services:
            purge.add(service.match(matches))
        purge.uncounted = unseen_ram(services)
    if programs := sum(bool(it.usage) for it in ram_records(layout) if not it.service):
        purge.uncounted.append(f"{counted(programs, 'running program')} with no service")
    return purge
