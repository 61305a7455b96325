"""Traffic of several kinds, as requests that are lists of block ids. An id stands for a block and all before it."""

import heapq
import itertools
import random
from collections.abc import Callable, Iterator

Requests = list[list[int]]


class _Maker(random.Random):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._ids = itertools.count(seed << 32)

    def fresh(self, least: int, most: int) -> list[int]:
        return list(itertools.islice(self._ids, self.randint(least, most)))


def agents(count: int, seed: int = 1) -> Requests:
    """Forty sessions at a time, under three system prompts. Each step adds to the prompt, and some drop its end."""
    rng = _Maker(seed)
    heads = [rng.fresh(4, 12) for _ in range(3)]

    def session() -> Iterator[list[int]]:
        prompt = rng.choice(heads) + rng.fresh(1, 8)
        for _ in range(rng.randint(3, 40)):
            yield prompt
            prompt = prompt[: len(prompt) - (rng.random() < 0.2)] + rng.fresh(1, 5)

    sessions, requests = [session() for _ in range(40)], []
    while len(requests) < count:
        if prompt := next(sessions[place := rng.randrange(len(sessions))], None):
            requests.append(prompt)
        else:
            sessions[place] = session()
    return requests


def documents(count: int, seed: int = 2) -> Requests:
    """Questions on documents whose popularity follows Zipf's law."""
    rng = _Maker(seed)
    texts = [rng.fresh(4, 40) for _ in range(count // 4)]
    chosen = rng.choices(texts, [1 / rank**0.9 for rank in range(1, len(texts) + 1)], k=count)
    return [text + rng.fresh(0, 2) for text in chosen]


def cycle(count: int, seed: int = 3) -> Requests:
    """The same prompts in the same order, ten times."""
    rng = _Maker(seed)
    return [rng.fresh(4, 30) for _ in range(count // 10)] * 10


def bursts(count: int, seed: int = 4) -> Requests:
    """A document gets some questions in a short while, and never another. Counting hits is of no use here."""
    rng, timed = _Maker(seed), []
    while len(timed) < count:
        text, now = rng.fresh(8, 40), float(len(timed))
        for _ in range(rng.randint(1, 24)):
            timed.append((now := now + rng.expovariate(1 / 30), text + rng.fresh(0, 2)))
    return [prompt for _, prompt in sorted(timed)][:count]


def shifting(count: int, seed: int = 5) -> Requests:
    """Documents, then agents, then other documents."""
    return documents(count // 3, seed) + agents(count // 3, seed + 1) + documents(count // 3, seed + 2)


KINDS: dict[str, Callable[[int], Requests]] = {it.__name__: it for it in (agents, documents, cycle, bursts, shifting)}


def sessions(
    count: int,
    at_once: int = 60,
    turns: tuple[int, int] = (10, 30),
    jitter: float = 0.0,
    *,
    together: bool = False,
    seed: int = 6,
) -> tuple[Requests, int]:
    """Growing sessions that take turns, and the blocks that the open ones hold on average.

    Each waits for a round, give or take `jitter` of one, and a new one takes the place of one that ends. Unless they
    begin `together`, the first ones are part of the way through their turns.
    """
    rng, requests, held = _Maker(seed), [], 0
    prompts = [rng.fresh(10, 30) for _ in range(at_once)]
    left = [rng.randint(*turns) if together else rng.randint(1, turns[1]) for _ in prompts]
    due = [(place / at_once, place) for place in range(at_once)]
    for _ in range(count):
        now, place = heapq.heappop(due)
        requests.append(prompts[place])
        held, left[place] = held + sum(map(len, prompts)), left[place] - 1
        if left[place]:
            prompts[place] = prompts[place] + rng.fresh(1, 2)
        else:
            prompts[place], left[place] = rng.fresh(10, 30), rng.randint(*turns)
        heapq.heappush(due, (now + rng.uniform(1 - jitter, 1 + jitter), place))
    return requests, held // count
