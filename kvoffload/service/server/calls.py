"""A client's requests that may wait for a disk or a network. Each runs on a thread of its own, off the loop."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator

from kvoffload.errors import InputError
from kvoffload.service import protocol
from kvoffload.service.audits import CopiedBlock
from kvoffload.service.core import Core
from kvoffload.service.server.contents import RamContents
from kvoffload.service.server.saves import WorkerSaves
from kvoffload.service.server.session import Session
from kvoffload.tiers.hosts import delete_all_purged
from kvoffload.tiers.hottest import StoredPrefixes
from kvoffload.tiers.inventory import TierInventory, local_inventory, shared_inventory
from kvoffload.tiers.ram.arena import Pool
from kvoffload.transfer.host import FinishedCopy

_MOST_AT_ONCE = 16  # of one client
_PREFIXES_AT_ONCE = 8


class Calls:
    def __init__(self, core: Core, session: Session, reply: Callable[[Session, protocol.Reply], None]) -> None:
        self._core, self._session, self._reply = core, session, reply
        self._places = threading.BoundedSemaphore(_MOST_AT_ONCE)
        self._stored: StoredPrefixes | None = None
        self._prefixes: Iterator[list[int]] = iter(())
        self._contents = RamContents(core)

    def start(self, message: protocol.Call) -> None:
        core, session = self._core, self._session
        match message:
            case protocol.Flush() | protocol.Leave():
                self._run(message.number, lambda: core.flush(message.timeout))
            case protocol.WaitingLookup():
                chain = session.chain(message.chain)
                self._run(message.number, lambda: core.lookup(chain, local=message.is_local))
            case protocol.ListNamespaces():
                self._run(message.number, lambda: self._namespaces(message.tier))
            case protocol.MeasureNamespace():
                namespace = session.described(message.namespace)
                self._run(message.number, lambda: (it := self._inventory(message.tier)) and it.size(namespace))
            case protocol.ListPrefixes():
                self._run(message.number, lambda: self._next_prefixes(message))
            case protocol.FindInRam():
                self._run(message.number, functools.partial(self._contents.find, session.chain(message.chain)))
            case protocol.ListRam():
                self._run(message.number, lambda: self._contents.next_runs(is_first=message.is_first))
            case protocol.MatchInRam():
                self._run(message.number, lambda: self._contents.match(message.matches))
            case protocol.DeletePurged() if core.catalog and core.catalog.writable:
                self._run(message.number, functools.partial(delete_all_purged, core.catalog, core.counters))
            case _:
                session.send(protocol.Reply(message.number, None))

    def audit(self, message: protocol.Audit, saves: WorkerSaves) -> None:
        chain, copies = self._session.chain(message.chain, (part for part, _, _ in message.parts)), []
        for part, layout, slot in message.parts:
            block = saves.take(Pool.of(chain.namespace, part), [slot], len(chain) - 1).pieces[0]
            copies.append(CopiedBlock(part, layout, block.between(block.start, block.start + 1), FinishedCopy()))
        self._core.audits.compare(chain, copies).add_done_callback(
            lambda future: self._reply(self._session, protocol.Reply(message.number, future.result()))
        )

    def _run(self, number: int, call: Callable[[], object]) -> None:
        def run() -> None:
            result = None
            try:
                result = call()
            except Exception as error:
                self._core.counters.warn("errors.service", f"a client's request failed: {error!r}")
            finally:
                self._places.release()
                self._reply(self._session, protocol.Reply(number, result))

        if self._places.acquire(blocking=False):
            threading.Thread(target=run, name="kvoffload-call", daemon=True).start()
        else:
            self._session.send(protocol.Reply(number, None))

    def _inventory(self, tier: str) -> TierInventory | None:
        core = self._core
        if tier == "disk":
            return local_inventory(core.disk.catalog) if core.disk else None
        return shared_inventory(core.shared.link) if tier == "shared" and core.shared and core.shared.is_up() else None

    def _namespaces(self, tier: str) -> object:
        found = self._inventory(tier)
        return found and (found.option, found.place, [namespace.to_dict() for namespace in found.namespaces])

    def _next_prefixes(self, message: protocol.ListPrefixes) -> list[list[int]]:
        if message.is_first and (disk := self._core.disk):
            self._prefixes = iter(())
            with contextlib.suppress(InputError):  # it holds no tokens
                if message.lora is None or self._stored is None:  # each pass begins with the base model's
                    self._stored = StoredPrefixes(disk.catalog, message.namespace, self._core.settings.ttl)
                self._prefixes = self._stored.tokens_of(message.lora)
        return list(itertools.islice(self._prefixes, _PREFIXES_AT_ONCE))
