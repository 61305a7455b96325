"""Starts a worker's preload at once, though the scheduler names the namespace only with the first request."""

import functools
import json
from pathlib import Path
from typing import Any

from kvoffload.client.store import Store
from kvoffload.connector.files import in_background
from kvoffload.keys import Namespace
from kvoffload.tiers.admin import Layout, Records
from kvoffload_vllm.identity.inheritance import Inheritance, traits_by_rank
from kvoffload_vllm.messages import Handshake


def start_preload(store: Store, handshake: Handshake) -> None:
    """Choosing the wrong namespace would only waste RAM, since blocks there are found by their keys alone."""

    def preload(folder: Path) -> None:
        for namespace in Records(Layout(folder)).namespaces().values():
            if _agrees(namespace, handshake):
                ours = [index for index, part in enumerate(namespace.parts) if part.rank == handshake.rank.stored]
                store.preload(namespace, parts=ours)

    if store.path and store.settings.disk_size and not (handshake.problem or handshake.identity.refusal):
        in_background(functools.partial(preload, store.path))


def _agrees(namespace: Namespace, handshake: Handshake) -> bool:
    """Whether all that this rank reports is so in the namespace, for its first rank or for another."""
    report, pages = handshake.identity, namespace.traits.get("geometry", {})
    ours, inheritance = report.traits | {"geometry": pages}, Inheritance([report], may_remember=False)
    return all(
        _within(described, pages.get(f"stage{handshake.rank.stage}_group{group}", {}))
        for group, described in handshake.geometry.items()
    ) and any(inheritance.is_same_rank(ours, theirs, report) for theirs in traits_by_rank(namespace, 1))


def _within(reported: dict[str, Any], stored: dict[str, Any]) -> bool:
    return all(stored.get(name) == value for name, value in json.loads(json.dumps(reported)).items())
