"""Settles an engine's namespace against those that are stored, and says why if it starts cold."""

import logging
from collections.abc import Sequence

from kvoffload.inspection.cold_start import explain_cold_start
from kvoffload.keys import Namespace
from kvoffload.store.store import SchedulerStore
from kvoffload_vllm.identity.inheritance import Inheritance
from kvoffload_vllm.identity.worker import Report

logger = logging.getLogger("kvoffload")


def settled(namespace: Namespace, reports: Sequence[Report], store: SchedulerStore) -> Namespace:
    """Return the namespace that the engine is to use. It waits for the disk, and a few seconds for the shared tier."""
    inheritance, stocks = Inheritance(reports, may_remember=store.mode == "on"), []
    stored: list[Namespace] = []
    try:
        for stock in store.stocks():
            stocks.append(stock)
            stored += stock.namespaces
            # Its own may only be what an earlier start fell back on, while the shared tier was out.
            if (found := inheritance.find(namespace, stored)) and found != namespace:
                return found
        if namespace in stored or (namespace := inheritance.with_stored_weights(namespace, stored)) in stored:
            return namespace
        if message := explain_cold_start(namespace, stocks):
            logger.warning("%s", message)
    except Exception as error:  # its own namespace is always a valid one
        store.counters.warn("errors.namespaces", f"the stored namespaces could not be compared: {error!r}")
    return namespace
