"""The reasons for which a call runs without the cache."""

from typing import Literal

Reason = Literal[
    "arguments",
    "audit_failed",
    "cache_kind",
    "decoding",
    "error",
    "hooks",
    "media",
    "model",
    "off",
    "padding",
    "positions",
    "rope",
    "store",
    "training",
    "weights",
]


class Bypass(Exception):
    """This call's KV is not known to be a function of its prefix, so it is neither loaded nor saved."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
