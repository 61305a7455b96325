"""A client's lookups. Each is asked of the service once, and collected when its answer is in."""

import bisect
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvoffload.client.connection import Connection
from kvoffload.keys import Chain
from kvoffload.service import protocol
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.tier import Found, RamRuns

_GIVE_UP_SECONDS = 2.0
_SHARED_GIVE_UP_SECONDS = 3.0  # the service ends such a lookup by itself, with what it has found
_OUT_OF_DATE_SECONDS = 5.0  # of an answer that a long step has kept waiting
_FRESH_SECONDS = 0.25
_YOUNG_SECONDS = 0.005
_MOST_OPEN = 4096
_MOST_KNOWN_BLOCKS = 2**17
_NOTHING = Found(0, 0)


class _Key(NamedTuple):
    namespace: str
    last_hash: bytes
    on_node: int | None  # for a question to the shared tier


@dataclass(eq=False)
class _Question:
    chain: Chain
    asked_at: float = field(default_factory=time.monotonic)
    answered: threading.Event = field(default_factory=threading.Event)
    found: Found = _NOTHING  # RAM's share, until it is answered
    earlier: "_Question | None" = None  # whose answer serves until this one's is in


class KnownRam:
    """What RAM held of the chains that were looked up lately. It may be out of date, and only steers choices."""

    def __init__(self) -> None:
        # By namespace and block, in two generations, of which the older is forgotten whole.
        self._newer: dict[str, dict[bytes, RamRuns]] = {}
        self._older: dict[str, dict[bytes, RamRuns]] = {}

    def note(self, namespace_id: str, hashes: tuple[bytes, ...], runs: RamRuns) -> None:
        if sum(map(len, self._newer.values())) > _MOST_KNOWN_BLOCKS:
            self._newer, self._older = {}, self._newer
        self._newer.setdefault(namespace_id, {}).update(dict.fromkeys(hashes, runs))

    def add(self, namespace_id: str, last_hash: bytes, part: int, runs: Iterable[tuple[int, int]]) -> None:
        """Note blocks that have entered RAM since, of the chain that has this block."""
        if known := self._runs_at(namespace_id, last_hash):
            known.add(part, runs)

    def reach(self, chain: Chain, part: int, start: int, stop: int) -> int:
        runs, stop = self._known_part(chain, start, stop)
        return runs.reach(chain, part, start, stop) if runs else start

    def count(self, chain: Chain, part: int, start: int, stop: int) -> int:
        """How many of these blocks RAM held, in a row or not."""
        runs, stop = self._known_part(chain, start, stop)
        return runs.count_within(part, start, stop) if runs else 0

    def _known_part(self, chain: Chain, start: int, stop: int) -> tuple[RamRuns | None, int]:
        """What is known of the leading blocks of a range, and where those end."""

        def is_unknown(block: int) -> bool:
            return self._runs_at(chain.namespace.id, chain.hashes[block]) is None

        if start < stop and is_unknown(stop - 1):  # a chain that is known has all its parents known
            stop = start + bisect.bisect(range(start, stop), False, key=is_unknown)
        return self._runs_at(chain.namespace.id, chain.hashes[stop - 1]) if start < stop else None, stop

    def _runs_at(self, namespace_id: str, block_hash: bytes) -> RamRuns | None:
        newer = self._newer.get(namespace_id, {}).get(block_hash)
        return newer or self._older.get(namespace_id, {}).get(block_hash)


class Lookups:
    def __init__(self, connection: Connection, counters: Counters, ranks: Callable[[], frozenset[int] | None]) -> None:
        self._connection, self._counters, self._ranks = connection, counters, ranks
        self.ram = KnownRam()
        self.fetched_blocks: Counter[tuple[str, int]] = Counter()  # by backward prefetches, for each namespace and part
        self._open: OrderedDict[_Key, _Question] = OrderedDict()  # until they are collected
        self._unanswered: dict[int, _Question] = {}
        self._newest: _Question | None = None
        connection.on(protocol.Answer, self._note_answer)
        connection.on(protocol.InRam, lambda it: self.ram.note(it.chain.namespace, it.chain.hashes, it.runs))
        connection.on(protocol.Fetched, self._note_fetched)
        connection.on_end(self._answer_all)

    def expect(self, chain: Chain) -> threading.Event:
        """Have a fresh answer ready for a question that will come. Return the event of its arrival."""
        with self._connection.lock:
            question = self._open.get(key := _Key(chain.namespace.id, chain.hashes[-1], None))
            if question is None or (question.answered.is_set() and _age(question) > _FRESH_SECONDS):
                question = self._ask(key, chain, question)
            return question.answered

    def collect(self, chain: Chain, on_node: int | None = None, *, keeps: bool = False) -> Found | None:
        """Return this node's answer, or with `on_node` the shared tier's. None while it is not in: ask again.

        Unless it `keeps` the answer, the next call asks the service anew.
        """
        give_up = _GIVE_UP_SECONDS if on_node is None else _SHARED_GIVE_UP_SECONDS
        key = _Key(chain.namespace.id, chain.hashes[-1], on_node)
        if on_node is None and (expected := self._open.get(key)):  # a moment's wait spares its request a step
            expected.answered.wait(_YOUNG_SECONDS - _age(expected))
        with self._connection.lock:
            question = self._open.get(key)
            if question and not question.answered.is_set():
                self._connection.receive()
            for known in (question, question and question.earlier):
                if known and known.answered.is_set() and _age(known) <= _OUT_OF_DATE_SECONDS:
                    if not keeps:
                        del self._open[key]
                    return known.found
            if question is None or question.answered.is_set():
                self._ask(key, chain, None)
            elif _age(question) > give_up:
                del self._open[key]
                self._count_timeout()
                return question.found
            return None

    def ask_now(self, chain: Chain, seconds: float) -> None:
        """Bring `ram` up to date for a chain, waiting at most this long."""
        with self._connection.lock:
            question = self._send(chain, None, None)
        question.answered.wait(seconds)

    def has_young_question(self) -> bool:
        newest = self._newest
        return bool(newest and not newest.answered.is_set() and _age(newest) < _YOUNG_SECONDS)

    def _ask(self, key: _Key, chain: Chain, earlier: _Question | None) -> _Question:
        question = self._open[key] = self._send(chain, key.on_node, earlier)
        if key.on_node is None:
            self._newest = question
        if len(self._open) > _MOST_OPEN:
            self._open.popitem(last=False)
        return question

    def _send(self, chain: Chain, on_node: int | None, earlier: _Question | None) -> _Question:
        connection, question = self._connection, _Question(chain, earlier=earlier)
        if connection.is_open:
            self._unanswered[number := next(connection.numbers)] = question
            connection.send(protocol.Lookup(number, connection.wire(chain), self._ranks(), on_node))
        else:
            question.answered.set()
        return question

    def _note_answer(self, answer: protocol.Answer) -> None:
        question = self._unanswered[answer.number]
        question.found = answer.found
        if answer.in_ram:
            self.ram.note(question.chain.namespace.id, question.chain.hashes, answer.in_ram)
        if answer.has_timed_out:
            self._count_timeout()
        if answer.is_final:
            del self._unanswered[answer.number]
            question.earlier = None
            question.answered.set()

    def _note_fetched(self, fetched: protocol.Fetched) -> None:
        self.ram.add(fetched.namespace, fetched.last_hash, fetched.part, fetched.runs)
        self.fetched_blocks[fetched.namespace, fetched.part] += sum(stop - start for start, stop in fetched.runs)

    def _answer_all(self) -> None:
        for question in self._unanswered.values():
            question.found = _NOTHING
            question.answered.set()

    def _count_timeout(self) -> None:
        self._counters.warn("miss.lookup_timeout", "the index does not answer, so requests go on without the disk")


def _age(question: _Question) -> float:
    return time.monotonic() - question.asked_at
