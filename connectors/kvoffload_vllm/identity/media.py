"""Media by processed content, and whether the engine's own id for it can be believed.

The engine caches encoder outputs and KV under an id that may be a client's uuid or a counter. If one id ever stands
for two contents, a request may be computed on the wrong one, so that id is refused from then on.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from kvoffload.connector.refusals import Refusal
from kvoffload.errors import InputError
from kvoffload.keys.media import hash_media

# An id is forgotten once this many others have been used since. Its KV has long left the engine by then.
REMEMBERED_IDS = 1 << 18

Hasher = Callable[[Callable[[], str], int], Future[str]]

_NO_DATA = Refusal("media_unknown", "a media item reached the scheduler without its data")
_ENCODED_ELSEWHERE = Refusal("media_unknown", "media is encoded by another engine, which only its id vouches for")
_REUSED = Refusal("media_id_reused", "one media id has stood for different content in this engine")


class MediaDigests:
    def __init__(self, hasher: Hasher, encodes_here: bool) -> None:
        self._hasher = hasher
        self._encodes_here = encodes_here
        # Ids are kept as their 64-bit hashes. Two that collide look like one reused id, which only costs hits.
        self._contents: OrderedDict[int, str | Refusal] = OrderedDict()
        self._unsettled: dict[int, list[Future[str]]] = {}
        self._by_object: dict[int, tuple[weakref.ref[Any], Any, Future[str]]] = {}

    def note(self, feature: Any) -> None:
        """Every item of every request must pass here before the engine computes on it."""
        for key in [key for key, futures in self._unsettled.items() if futures[0].done()]:
            self._settle(key)
        key, data = hash(feature.identifier), feature.data
        if not self._encodes_here:
            self._record(key, _ENCODED_ELSEWHERE)
        elif not data or "address" in data or getattr(feature, "is_metadata_only", False):
            self._record(key, _NO_DATA)
        else:
            self._unsettled.setdefault(key, []).append(self._digest(feature))
            self._settle(key)

    def content(self, feature: Any) -> str | Refusal | None:
        """The item's digest, or None while some content that was sent under its id is still being hashed."""
        key = hash(feature.identifier)
        self._settle(key)
        return None if key in self._unsettled else self._contents.get(key, _NO_DATA)

    def _settle(self, key: int) -> None:
        futures = self._unsettled.get(key, [])
        while futures and futures[0].done():
            future = futures.pop(0)
            error = future.exception()
            self._record(key, Refusal("media_unknown", str(error)) if error else future.result())
        if not futures:
            self._unsettled.pop(key, None)

    def _record(self, key: int, found: str | Refusal) -> None:
        known = self._contents.pop(key, found)
        if isinstance(known, str) and known != found:
            known = found if isinstance(found, Refusal) else _REUSED
        self._contents[key] = known
        if len(self._contents) > REMEMBERED_IDS:
            self._contents.popitem(last=False)

    def _digest(self, feature: Any) -> Future[str]:
        """vLLM's processor cache hands out one object for an image that repeats, which is then hashed once."""
        data, position = feature.data, feature.mm_position
        mask = None if position.is_embed is None else hash_media(position.is_embed)
        placement = (feature.modality, position.length, mask)
        address = id(data)
        if (known := self._by_object.get(address)) and known[0]() is data and known[1] == placement:
            return known[2]
        fields = {name: element.data for name, element in data.items()}

        def digest() -> str:
            if any(value is None for value in fields.values()):
                raise InputError(_NO_DATA.cause)
            return hash_media([ascii(placement).encode(), fields])

        future = self._hasher(digest, sum(getattr(leaf, "nbytes", 0) for leaf in _leaves(list(fields.values()))))
        self._by_object[address] = (weakref.ref(data, lambda _: self._by_object.pop(address, None)), placement, future)
        return future


def _leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, list | tuple):
        for inner in nested:
            yield from _leaves(inner)
    else:
        yield nested
