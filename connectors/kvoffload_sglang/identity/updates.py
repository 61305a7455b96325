"""Follows the weights of a running engine from one version's namespace to the next, alike on all ranks."""

import logging

from kvoffload.client.engine import WorkerStore
from kvoffload.connector.refusals import Refusal
from kvoffload.connector.weight_versions import version_namespace
from kvoffload.keys import Namespace
from kvoffload_sglang.identity.model import Model
from kvoffload_sglang.peers import Peers

logger = logging.getLogger("kvoffload.sglang")

_UNDER_WAY = Refusal("updating", "the weights are being updated, or their memory is released")


class Updates:
    def __init__(self, loaded: Namespace, model: Model, peers: Peers, store: WorkerStore) -> None:
        self.namespace = loaded
        self.refusal: Refusal | None = None  # of every request, for as long as this generation lasts
        self.generation = 0  # KV is saved only by a request that began and still is in one generation
        self.has_stale_media = False  # SGLang keeps the encoder's outputs until a flush
        self._loaded, self._model, self._peers, self._store = loaded, model, peers, store
        self._has_stepped = model.was_attached  # since the last flush
        model.needs_look = model.was_attached

    @property
    def has_stopped(self) -> bool:
        return self.refusal not in (None, _UNDER_WAY)

    def note_step(self) -> None:
        self._has_stepped = True

    def note_flush(self) -> None:
        self._has_stepped = self.has_stale_media = False

    def follow(self) -> bool:
        """Digest the model if anything may have changed it, and return whether a new generation began.

        All ranks must call it.
        """
        if not self._model.needs_look or self.has_stopped:
            return False
        refusal, namespace = (_UNDER_WAY, self.namespace) if self._model.is_unsettled else self._look()
        if (refusal, namespace) == (self.refusal, self.namespace):
            return False
        if namespace != self.namespace:
            self._store.supersede(self.namespace.id)
            if self._peers.rank == 0:
                logger.info("The weights have changed, and kvoffload goes on in namespace %s.", namespace.id)
        self.refusal, self.namespace, self.has_stale_media = refusal, namespace, self._has_stepped
        self.generation += 1
        return True

    def _look(self) -> tuple[Refusal | None, Namespace]:
        model = self._model
        model.needs_look = False
        own = (model.check(), model.is_as_loaded, model.version, self._store.settings.persist_weight_versions)
        refusals, as_loaded, digests, persist = zip(*self._peers.gather(own), strict=True)
        if refusal := next(filter(None, refusals), None):
            return refusal, self.namespace
        return None, self._loaded if all(as_loaded) else version_namespace(self._loaded, digests, persist=all(persist))
