"""The way to the shared storage: it counts requests, measures speed, runs them side by side, and has the breaker."""

import functools
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from kvoffload.threads import ThreadPool
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.rates import Rate
from kvoffload.tiers.shared.opening import open_storage
from kvoffload.tiers.shared.storage import Listed, SharedError, Slice

REQUESTS_AT_ONCE = 32
FAILURES_TO_TRIP = 3

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_log = logging.getLogger("kvoffload")


class Breaker:
    """While it is tripped, no request of an engine waits for the tier. Only a background check resets it."""

    def __init__(self, url: str, counters: Counters) -> None:
        self._url, self._counters = url, counters
        self.tripped = threading.Event()
        self._failures = 0

    def succeeded(self) -> None:
        self._failures = 0

    def failed(self, why: str) -> None:
        self._failures += 1
        if self._failures >= FAILURES_TO_TRIP:
            self.trip(why)

    def trip(self, why: str) -> None:
        if not self.tripped.is_set():
            self.tripped.set()
            self._counters.warn("errors.shared_outage", f"going on without the shared tier {self._url}: {why}")

    def reset(self) -> None:
        if self.tripped.is_set():
            self._failures = 0
            self.tripped.clear()
            _log.info("the shared tier %s is back", self._url)


class Link:
    def __init__(
        self, url: str, counters: Counters | None = None, *, create: bool = False, mount: str | None = None
    ) -> None:
        self.url, self.counters = url, counters or Counters()
        self.breaker = Breaker(url, self.counters)
        self.write_rate = Rate()
        self.storage = open_storage(url, create=create, mount=mount)
        self._pool = ThreadPool("shared-request", REQUESTS_AT_ONCE)

    @property
    def mount(self) -> str | None:
        return self.storage.mount

    def read(self, name: str, start: int, stop: int) -> Slice | None:
        self.counters.add("shared_requests.get")
        try:
            found = self.storage.read(name, start, stop)
        except SharedError as error:
            self.breaker.failed(str(error))
            raise
        self.breaker.succeeded()
        self.counters.add("bytes.downloaded", len(found.data) if found else 0)
        return found

    def create(self, name: str, data: bytes) -> bool:
        self.counters.add("shared_requests.put")
        with self.write_rate.timing(len(data)):
            is_created = self.storage.create(name, data)
        self.counters.add("bytes.uploaded", len(data))
        return is_created

    def replace(self, name: str, data: bytes) -> None:
        self.counters.add("shared_requests.put")
        self.storage.replace(name, data)

    def delete(self, names: Sequence[str]) -> None:
        self.counters.add("shared_requests.delete", bool(names))
        self.storage.delete(names)

    def list(self, folder: str) -> Iterator[Listed]:
        self.counters.add("shared_requests.list")
        return self.storage.list(folder)

    def sync(self) -> None:
        self.storage.sync()

    def each(
        self, function: Callable[[_Item], _Result], items: Sequence[_Item], deadline: float | None = None
    ) -> Sequence[_Result]:
        """Calls on other threads, so that even a hung mount costs no more than a TimeoutError at the deadline."""
        outcomes: queue.SimpleQueue[tuple[int, Any, Exception | None]] = queue.SimpleQueue()
        is_wanted = True

        def call(place: int) -> None:
            try:
                if is_wanted:
                    outcomes.put((place, function(items[place]), None))
            except Exception as error:
                outcomes.put((place, None, error))

        results: dict[int, _Result] = {}
        try:
            for place in range(len(items)):
                if not self._pool.submit(functools.partial(call, place)):
                    raise SharedError("no thread could be started for a request")
            while len(results) < len(items):
                timeout = None if deadline is None else max(0, deadline - time.monotonic())
                place, results[place], failure = outcomes.get(timeout=timeout)
                if failure is not None:
                    raise failure
        except queue.Empty:
            raise TimeoutError from None
        finally:
            is_wanted = False
        return [results[place] for place in range(len(items))]

    def stream(
        self, function: Callable[[_Item], _Result], items: Iterable[_Item], batch: int = 8 * REQUESTS_AT_ONCE
    ) -> Iterator[tuple[_Item, _Result]]:
        """As `each`, for any number of items, holding the results of one batch at a time."""
        remaining = iter(items)
        while some := tuple(itertools.islice(remaining, batch)):
            yield from zip(some, self.each(function, some), strict=True)

    def close(self) -> None:
        self._pool.close()
