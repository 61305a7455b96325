"""The engine's cache of encoded media, which outlives an update of the weights unless the trainer resets it."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from kvoffload_vllm.identity.media import REMEMBERED_IDS


class EncoderOutputs:
    def __init__(self) -> None:
        self._updates = 0
        self._encoded_after: OrderedDict[int, int] = OrderedDict()  # so many updates, by the hash of a media id

    def note_encoded(self, features: Iterable[Any]) -> None:
        for key in (hash(feature.identifier) for feature in features):
            self._encoded_after.pop(key, None)
            self._encoded_after[key] = self._updates
            if len(self._encoded_after) > REMEMBERED_IDS:
                self._encoded_after.popitem(last=False)

    def note_update(self) -> None:
        self._updates += 1

    def note_reset(self) -> None:
        self._encoded_after.clear()

    def any_stale(self, features: Iterable[Any]) -> bool:
        """Whether the engine may use what earlier weights made of one of these items."""
        return any(self._encoded_after.get(hash(it.identifier), self._updates) < self._updates for it in features)
