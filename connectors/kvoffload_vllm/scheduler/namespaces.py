"""Settles an engine's namespace against those that are stored, and says why if it starts cold."""

import logging
from collections.abc import Sequence

from kvoffload.client.engine import SchedulerStore
from kvoffload.inspection.cold_start import explain_cold_start
from kvoffload.keys import Namespace
from kvoffload_vllm.identity.inheritance import Inheritance
from kvoffload_vllm.identity.worker import IdentityReport

logger = logging.getLogger("kvoffload")


def resolve_namespace(namespace: Namespace, reports: Sequence[IdentityReport], store: SchedulerStore) -> Namespace:
    """Return the namespace that the engine is to use. It waits for the disk, and a few seconds for the shared tier."""
    inheritance, inventories = Inheritance(reports, may_remember=store.mode == "on"), []
    stored: list[Namespace] = []
    try:
        for inventory in store.inventories():
            inventories.append(inventory)
            stored += inventory.namespaces
            # Its own may only be what an earlier start fell back on, while the shared tier was out.
            if (found := inheritance.find(namespace, stored)) and found != namespace:
                return found
        if namespace in stored or (namespace := inheritance.with_stored_weights(namespace, stored)) in stored:
            return namespace
        if message := explain_cold_start(namespace, inventories):
            logger.warning("%s", message)
    except Exception as error:  # its own namespace is always a valid one
        store.counters.warn("errors.namespaces", f"the stored namespaces could not be compared: {error!r}")
    return namespace
