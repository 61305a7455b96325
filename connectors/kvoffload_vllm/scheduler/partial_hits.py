"""Finds a hit that ends inside a block, where `--prefix-match-unit` has a hybrid keep its state at a prompt's end.

A partial block's key depends on its length, so each length that the request could use is a question of its own.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from kvoffload.keys import Chain

MOST_QUESTIONS = 64  # before blocks further back are left out. The deepest is always asked about in full.

_Answer = TypeVar("_Answer")


class PartialHit(NamedTuple):
    chain: Chain  # which ends with the partial block
    tokens: int
    is_on_node: bool


class Tiers(NamedTuple):
    """Questions about a chain's hit, which give None until they are answered."""

    on_node: Callable[[Chain], int | None]
    shared: Callable[[Chain, int], int | None] | None  # is told how many leading blocks it need not look for


Search = Generator[None, None, PartialHit | None]


def search(
    chain: Chain,
    chain_to: Callable[[int], Chain | None],
    ends: range,
    attention_blocks: int,
    tiers: Tiers,
) -> Search:
    """Yield until the longest partial hit is known, and return it.

    `ends` are the token counts that would beat the hit of whole blocks, `chain_to` gives their keys, and the node has
    `attention_blocks` of the chain without regard to states.
    """
    size, found = chain.namespace.block_tokens, None
    ends_inside = [end for end in reversed(ends) if end % size and end > size]

    def candidates(depth: int, most: int) -> dict[int, Chain]:
        reachable = [end for end in ends_inside if end // size <= depth and (not found or end > found.tokens)]
        chosen = [end for at, end in enumerate(reachable) if at < most or end // size == depth]
        return {end: keys for end in chosen if (keys := chain_to(end))}

    asked = candidates(attention_blocks, MOST_QUESTIONS)
    if end := _longest(asked, (yield from _answers(tiers.on_node, list(asked.values())))):
        found = PartialHit(asked[end], end, is_on_node=True)
    if shared := tiers.shared:
        (depth,) = yield from _answers(lambda it: shared(it, attention_blocks), [_attention_alone(chain)])
        asked = candidates(depth, 0)
        if end := _longest(asked, (yield from _answers(lambda it: shared(it, len(it) - 1), list(asked.values())))):
            found = PartialHit(asked[end], end, is_on_node=False)
    return found


def _answers(ask: Callable[[Chain], _Answer | None], chains: Sequence[Chain]) -> Generator[None, None, list[_Answer]]:
    answers: dict[int, _Answer] = {}
    while True:
        for index, chain in enumerate(chains):
            if index not in answers and (answer := ask(chain)) is not None:
                answers[index] = answer
        if len(answers) == len(chains):
            return [answers[index] for index in range(len(chains))]
        yield


def _longest(asked: dict[int, Chain], hits: Sequence[int]) -> int:
    return max((end for (end, chain), hit in zip(asked.items(), hits, strict=True) if hit == len(chain)), default=0)


def _attention_alone(chain: Chain) -> Chain:
    """A chain whose hit needs no state. Answers are kept by the last hash, so it ends with one that is its own."""
    hashes = (*chain.hashes, chain.hashes[-1][::-1])
    tails = {part.group: len(hashes) for part in chain.namespace.parts if part.window}
    return replace(chain, hashes=hashes, tokens=None, tails=tails)
