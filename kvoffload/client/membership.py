"""Keeps an engine's process joined to a service: the store's own if one runs, and otherwise one that engines start."""

import contextlib
import dataclasses
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from kvoffload.client import launcher
from kvoffload.client.connection import Connection
from kvoffload.errors import KVOffloadError, StoreError
from kvoffload.service import addresses, protocol
from kvoffload.settings import MODES, check_tiers, combine, layers
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.key_file import read_keyring

RETURN_SECONDS = 30.0  # for which a `kvoffload serve` that has gone is waited for, as in an upgrade
_GREETING_SECONDS = 5.0
_RETRY_SECONDS = 0.25
_LOOK_SECONDS = 2.0  # between looks for a `kvoffload serve`, while the engine has a service of its own
_LONGEST_PAUSE_SECONDS = 30.0

_Parts = TypeVar("_Parts")
_log = logging.getLogger("kvoffload")


class Membership(Generic[_Parts]):
    def __init__(
        self,
        arguments: Mapping[str, object],
        hello: protocol.Hello,
        group: str,
        equip: Callable[[Connection, Counters], _Parts],
    ) -> None:
        """Join, or raise what opening the store would. `equip` builds what uses a connection, anew for each.

        Engines with no store folder share a service if they have the same `group`.
        """
        self._arguments, self._equip, self._folder = dict(arguments), equip, os.getcwd()
        self._layers = layers(arguments)
        self.settings = self._given = combine(self._layers)[0]
        check_tiers(self.settings)
        self._keyring = read_keyring(self.settings.encryption_key_file)
        self._key_ids = list(self._keyring.ids)
        given, store = self._layers["environment"] | self._layers["argument"], self.settings.store
        self._address = addresses.private_address(given, self._key_ids, None if store else group)
        self._hello = hello
        hello.uses_disk = bool(self.settings.disk_size)
        self.counters = Counters()
        self._told = Counter[str]()  # what the service knows of the counts
        self.state = protocol.State("on", {}, 0, 0, 0)
        self._refused: str | None = None
        self._has_standalone = False
        self._changed, self._is_closed = threading.Event(), False
        try:
            self.connection, self.parts = self._join(self._standalone() or self._own())
        except OSError as error:
            raise StoreError(f"cannot reach the cache service: {error}") from None
        threading.Thread(target=self._keep_joined, name="kvoffload-membership", daemon=True).start()

    @property
    def address(self) -> str:
        return addresses.SOCKET_NAME if self.connection.greeting.is_standalone else self._address

    @property
    def may_write(self) -> bool:
        """Whether this process may write the store's records. Only a given mode counts, as the file's can change."""
        store, given_mode = self._given.store, combine({**self._layers, "file": {}})[0].mode
        return bool(store and given_mode == "on" and os.access(store, os.W_OK))

    def send_counts(self, connection: Connection) -> None:
        with connection.lock:
            counts = self.counters.snapshot()
            connection.send(protocol.Alive(dict(counts - self._told)))
            self._told = counts

    def leave(self, timeout: float) -> None:
        """If this is the last process of the last engine of its own service, wait for that to write what is left."""
        self._is_closed = True
        self._changed.set()
        if (connection := self.connection).is_up:
            self.send_counts(connection)
            with contextlib.suppress(TimeoutError):
                connection.call(lambda number: protocol.Leave(number, timeout)).result(timeout + 2.0)
        connection.close()

    def _standalone(self) -> Connection | None:
        if not (store := self._given.store):
            return None
        try:
            if not (link := addresses.connect_in_store(store)):
                return None
            connection = Connection(link, _GREETING_SECONDS)
        except (OSError, StoreError) as error:
            reason: str | None = str(error)
        else:
            reason = launcher.why_not_join(connection.greeting, self._given, self._key_ids)
            if not reason and self._keyring and not connection.exchange_proofs(self._keyring, _GREETING_SECONDS):
                reason = "one of the two could not prove that it holds the key, or they see other uids"
            if not reason:
                self._refused = None
                self._warn_of_other_drives()
                return connection
            connection.channel.close()
        if reason != self._refused and self._hello.rank in (None, 0):
            _log.warning("kvoffload does not join the service of %s, and uses one of its own: %s.", store, reason)
        self._refused = reason
        return None

    def _warn_of_other_drives(self) -> None:
        if self._given.drives != self._layers["file"].get("drives", ()) and self._hello.rank in (None, 0):
            _log.warning("kvoffload leaves this engine's drives aside, since the store's service decides on them.")

    def _own(self) -> Connection:
        for _ in range(2):  # one that is just ending takes nobody in
            with contextlib.suppress(ConnectionResetError):
                return self._start_own()
        return self._start_own()

    def _start_own(self) -> Connection:
        link = launcher.connect_or_start(self._address, self._arguments, self._folder)
        return Connection(link, launcher.OPENING_SECONDS)

    def _join(self, connection: Connection) -> tuple[Connection, _Parts]:
        welcomed, self._has_standalone = threading.Event(), connection.greeting.is_standalone

        def note_state(state: protocol.State) -> None:
            if connection.is_open and (state != self.state or not welcomed.is_set()):
                self._follow(state)
            self.send_counts(connection)
            welcomed.set()

        connection.on(protocol.State, note_state)
        connection.on(protocol.Counted, self._add_counts)
        connection.on(protocol.Logged, lambda line: _log.log(line.level, "%s", line.text))
        connection.on_end(welcomed.set)
        connection.on_end(self._changed.set)
        connection.send(self._hello)
        parts = self._equip(connection, self.counters)
        connection.start()
        if not (welcomed.wait(launcher.OPENING_SECONDS) and connection.is_open):
            connection.close()
            raise StoreError("the cache service did not take this engine in")
        return connection, parts

    def _follow(self, state: protocol.State) -> None:
        """The store's file reaches an engine through the service, so that no engine reads a disk that may hang."""
        paths = {name: it for name, it in self._layers["file"].items() if isinstance(it, os.PathLike | tuple)}
        own = combine({**self._layers, "file": paths | state.file_settings})[0]
        mode, disk_size = max(own.mode, state.mode, key=MODES.index), state.disk_size if own.disk_size else 0
        drives = self._layers["file"].get("drives", ()) if self._has_standalone else own.drives
        self.settings, self.state = dataclasses.replace(own, mode=mode, disk_size=disk_size, drives=drives), state

    def _add_counts(self, message: protocol.Counted) -> None:
        self._told.update(message.counts)
        for name, amount in message.counts.items():
            self.counters.add(name, amount)

    def _keep_joined(self) -> None:
        while not self._is_closed:
            old = self.connection
            is_settled = old.greeting.is_standalone or not self._given.store
            self._changed.wait(None if is_settled and old.is_open else _LOOK_SECONDS * old.is_open)
            self._changed.clear()
            if self._is_closed:
                return
            if not old.is_open:
                self.counters.warn("errors.service_lost", "the cache service has gone, so requests are computed")
                self._join_again(awaits_standalone=old.greeting.is_standalone)
            elif not is_settled and (standalone := self._standalone()):
                with contextlib.suppress(StoreError):
                    self._switch(standalone)
                    old.close()

    def _join_again(self, *, awaits_standalone: bool) -> None:
        own_from, pause = time.monotonic() + RETURN_SECONDS * awaits_standalone, _RETRY_SECONDS
        while not self._is_closed:
            time.sleep(pause)
            try:
                # A folder that has gone may be a lost mount, on whose mount point no store must appear.
                has_folder = not self._given.store or self._given.store.is_dir()
                connection = self._standalone()
                if not connection and has_folder and (self._refused or time.monotonic() >= own_from):
                    pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                    connection = None if self._is_closed else self._own()
                if connection:
                    self._switch(connection)
                    return
            except (OSError, KVOffloadError) as error:
                self.counters.warn("errors.service", f"no cache service can be joined: {error}")

    def _switch(self, connection: Connection) -> None:
        self.connection, self.parts = self._join(connection)
        if self._is_closed:
            connection.close()
        elif self._hello.rank in (None, 0):
            _log.info("kvoffload has joined %s.", connection.greeting)
