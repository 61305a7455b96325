"""Chooses where the KV of weights goes that were changed between two calls, as in training."""

import threading

from kvoffload import Namespace, Store
from kvoffload.connector.weight_versions import version_namespace
from kvoffload.tiers.disk.layout import Layout


class WeightVersions:
    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._first: dict[str, str] = {}  # the weights of the first call with some traits
        self._latest: tuple[Namespace, Namespace] | None = None  # as it was asked for, and as it was chosen

    def namespace(self, lasting: Namespace, traits: str) -> Namespace:
        """Return `lasting`, which is the namespace of the model as it is, or a short-lived one in its place."""
        with self._lock:
            if self._latest and self._latest[0] == lasting:
                return self._latest[1]
            is_update = self._first.setdefault(traits, lasting.weights) != lasting.weights
            chosen = lasting
            if is_update and not self._belongs_on_disk(lasting):
                chosen = version_namespace(lasting, [lasting.weights], persist=False)
            if self._latest and self._latest[1].is_short_lived and self._latest[1] != chosen:
                self._store.supersede(self._latest[1].id)
            self._latest = (lasting, chosen)
            return chosen

    def _belongs_on_disk(self, lasting: Namespace) -> bool:
        """Whether that is asked for, or there is no other place, or a program that began with these weights did it."""
        path, settings = self._store.path, self._store.settings
        is_known = path is not None and (Layout(path).namespaces / f"{lasting.id}.json").exists()
        return settings.persist_weight_versions or not settings.ram_size or is_known
