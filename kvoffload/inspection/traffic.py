"""Requests as `simulate` replays them, whichever kind of file they came from."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from blake3 import blake3

from kvoffload.errors import InputError
from kvoffload.warmup.prompt import Problem

TRACE_BLOCK_TOKENS = 512


class TracedRequest(NamedTuple):
    tokens: int
    hashes: tuple[bytes, ...]  # of its full blocks
    seconds: float | None = None  # when it came, if the trace says


class Traffic(NamedTuple):
    block_tokens: int
    requests: Iterator[TracedRequest | Problem]


def chained_ids(ids: Sequence[int | str], tokens: int, block_tokens: int, seed: bytes = b"") -> tuple[bytes, ...]:
    """Return a hash for each full block of a traced request, which covers the ids before it too."""
    full, rest = divmod(tokens, block_tokens)
    if len(ids) not in (full, full + bool(rest)):
        raise InputError(f"{len(ids)} ids do not fit {tokens} tokens in blocks of {block_tokens} (see --block-tokens)")
    hashes = [seed]
    for block_id in ids[:full]:
        hashes.append(blake3(hashes[-1] + str(block_id).encode()).digest())
    return tuple(hashes[1:])
