"""Answers clients' lookups: from RAM at once, and from the disk and the shared tier when those have answered."""

from collections.abc import Callable
from typing import NamedTuple

from kvoffload.keys import Chain
from kvoffload.service import protocol
from kvoffload.service.core import Core
from kvoffload.service.server.session import Session
from kvoffload.tiers.tier import Found, LocalHoldings

_STUCK_SECONDS = 2.0
_MOST_QUEUED = 4096
_MOST_QUEUED_BLOCKS = 2**20  # in the chains that wait for the disk. They take some 90 MiB.
_NOTHING = Found(0, 0)


class _SharedQuestion(NamedTuple):
    session: Session
    number: int
    chain: Chain
    on_node: int


class Lookups:
    def __init__(self, core: Core, on_answer: Callable[[], None]) -> None:
        """`on_answer` is called after each answer from the disk, on the thread that asked it."""
        self._core, self._on_answer = core, on_answer
        self._shared: list[_SharedQuestion] = []
        self._blocks_queued = self._blocks_done = 0  # so far, by the loop and by the thread that asks the disk

    @property
    def is_waiting(self) -> bool:
        return bool(self._shared)

    @property
    def is_asking_disk(self) -> bool:
        return self._blocks_queued > self._blocks_done

    def start(self, session: Session, message: protocol.Lookup, chain: Chain) -> None:
        core, number = self._core, message.number
        if core.refusal(chain):
            session.send(protocol.Answer(number, _NOTHING, None))
        elif message.on_node is None:
            self._ask_node(session, message, chain)
        elif core.shared and len(self._shared) < _MOST_QUEUED:
            self._shared.append(_SharedQuestion(session, number, chain, min(message.on_node, len(chain))))
        else:
            session.send(protocol.Answer(number, Found(message.on_node, 0), None))

    def poll_shared(self) -> None:
        waiting = []
        for question in self._shared:
            assert self._core.shared
            if (blocks := self._core.shared.lookups.probe(question.chain, question.on_node)) is None:
                waiting.append(question)
            else:
                question.session.send(protocol.Answer(question.number, Found(blocks, 0), None))
        self._shared = waiting

    def _ask_node(self, session: Session, message: protocol.Lookup, chain: Chain) -> None:
        core, number, engine = self._core, message.number, session.hello.engine
        uses_disk = bool(core.disk and session.hello.uses_disk and not chain.namespace.is_short_lived)
        with core.ram.in_engines() as in_engines:
            in_engines.note_lookup(chain, engine)
        answer, version = protocol.Answer(number, _NOTHING, None, is_final=False), None
        if core.watch.is_current():  # or a purge has to be read first
            version, answer.in_ram = core.ram.version, core.ram.runs_of(chain, engine)
            answer.found = LocalHoldings(chain, answer.in_ram).find(message.ranks)
            answer.is_final = answer.found.blocks == len(chain) or not uses_disk

        def ask_disk() -> None:
            found, in_ram = answer.found, answer.in_ram
            with core.counting_lookup_errors():
                core.watch.refresh()
                if in_ram is None or version != core.ram.version:
                    in_ram = core.ram.runs_of(chain, engine)
                found = LocalHoldings(chain, in_ram).find(message.ranks)
                found = core.local.find(chain, message.ranks, in_ram) if uses_disk else found
            session.send(protocol.Answer(number, found, in_ram))

        def ask_and_count() -> None:
            try:
                ask_disk()
            finally:
                self._blocks_done += len(chain)
                self._on_answer()

        pool = core.probes.pool
        is_full = pool.backlog() > _MOST_QUEUED or self._blocks_queued - self._blocks_done > _MOST_QUEUED_BLOCKS
        if not answer.is_final and (is_full or pool.is_stuck(_STUCK_SECONDS)):
            answer.is_final = answer.has_timed_out = True
        if answer.is_final or (answer.in_ram and any(answer.in_ram.by_part)):
            session.send(answer)
        if not answer.is_final and pool.submit(ask_and_count):
            self._blocks_queued += len(chain)
