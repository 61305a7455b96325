"""Counts blocks as `stats` does, whatever the number of ranks and KV groups."""

from collections import Counter
from collections.abc import Iterable

from kvoffload.format.header import Header


def count_blocks(counts: Iterable[tuple[Header, int]]) -> Counter[str]:
    """Adds up blocks of packs by namespace. A block counts once, so the fullest part gives their number."""
    by_part: Counter[tuple[str, int]] = Counter()
    for header, count in counts:
        by_part[header.namespace, header.part] += count
    blocks: Counter[str] = Counter()
    for (namespace, _), count in by_part.items():
        blocks[namespace] = max(blocks[namespace], count)
    return blocks
