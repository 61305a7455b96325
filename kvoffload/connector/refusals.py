"""Why KV is neither loaded nor saved, and what an operator can do about it."""

import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

from kvoffload.errors import KVOffloadError

logger = logging.getLogger("kvoffload.identity")

Count = Callable[[str], None]

REMEDIES = {
    "weights_unknown": "Load the weights from local files that stay as they are, or vouch for them with weights_id.",
    "weights_changed": "Restart the engine on the new weights.",
    "code_changed": "Restart the engine without that change, or keep kvoffload off where it is wanted.",
    "hook_missing": "Install a release of the engine that kvoffload was tested with, or upgrade kvoffload.",
    "step_failed": "Restart the engine: its own cache lists blocks that were never filled.",
    "audit_failed": "Find out which of the two is wrong, purge the KV or mend the engine, and restart it.",
    "unconfirmed": "Saves resume by themselves in a few steps.",
    "not_causal": "This model's KV is no function of the prefix, so no cache can serve it.",
    "dynamic_rope": "Limit the engine's context to the length that the model was trained for, or use a static RoPE.",
    "unknown_field": "Leave that field out of the requests that are to be cached.",
    "adapter_unknown": "Load the adapter from a folder that every worker can read and that stays as it is.",
    "adapter_changed": "Load each version under a new name, path and id, or restart the engine.",
    "media_unknown": "Send the media itself, keep --mm-processor-cache-type at lru, and encode it in this engine.",
    "media_id_reused": "Give different content different uuids, or send no uuids.",
    "media_stale": "Reset the engine's encoder cache after each update of the weights.",
    "embeds_ambiguous": "In a mixed prompt, avoid token id 0 and embeddings that are all zeros.",
    "streaming_input": "Send the whole prompt in one request.",
}
_LOGGED_PER_REASON = 8  # clients choose some of the causes, and must not be able to flood the log


class UnsupportedError(KVOffloadError):
    """This engine's KV cannot be kept soundly, so it is served uncached."""


class Refusal(NamedTuple):
    reason: str  # a key of REMEDIES
    cause: str


class Refusals:
    """Counts every refusal, and logs each distinct one once."""

    def __init__(self, count: Count, remedies: Mapping[str, str] = REMEDIES) -> None:
        self._count, self._remedies = count, remedies
        self._logged: dict[str, set[str]] = {}

    def add(self, refusal: Refusal) -> None:
        self._count(f"bypass.{refusal.reason}")
        self.log(refusal)

    def log(self, refusal: Refusal) -> None:
        causes = self._logged.setdefault(refusal.reason, set())
        if refusal.cause not in causes and len(causes) < _LOGGED_PER_REASON:
            causes.add(refusal.cause)
            logger.warning("kvoffload is bypassed (%s): %s. %s", *refusal, self._remedies[refusal.reason])
