"""The limits that a request's `kv_transfer_params` put on offloading. They mean what they do to vLLM's own."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

_MEDIA, _LOCALITIES = (None, "CPU", "STORAGE"), (None, "LOCAL", "REMOTE")


class Limits(NamedTuple):
    saved_tokens: int = sys.maxsize  # from the prompt's start
    loaded_tokens: int = sys.maxsize  # beyond the engine's own hit
    reads_disk: bool = True
    reads_shared: bool = True


def read_limits(parameters: object, complain: Callable[[str], None]) -> Limits:
    """A value of the wrong form is ignored, and `complain` is told what it should be. RAM is always read."""
    if not isinstance(parameters, dict):
        return Limits()
    saved, loaded = (_token_count(parameters, name, complain) for name in ("max_offload_tokens", "max_load_tokens"))
    return Limits(saved, loaded, *_storage_tiers(parameters.get("kv_load_tiers"), complain))


def _token_count(parameters: dict[str, Any], name: str, complain: Callable[[str], None]) -> int:
    count = parameters.get(name)
    if type(count) is int and count >= 0:
        return min(count, sys.maxsize)
    if count is not None:
        complain(f"{name} must be a whole number of 0 or more")
    return sys.maxsize


def _storage_tiers(entries: object, complain: Callable[[str], None]) -> tuple[bool, bool]:
    """Return whether the disk and the shared tier match any of the entries."""
    if entries is None:
        return True, True
    matchers = [_matcher(entry) for entry in entries] if isinstance(entries, list) else [None]
    valid = [matcher for matcher in matchers if matcher]
    if len(valid) < len(matchers):
        complain('kv_load_tiers must be a list like [{"medium": "STORAGE", "locality": "LOCAL"}]')
        if not valid:
            return True, True
    places = {locality for medium, locality in valid if medium != "CPU"}
    return not places.isdisjoint((None, "LOCAL")), not places.isdisjoint((None, "REMOTE"))


def _matcher(entry: object) -> tuple[object, object] | None:
    if not isinstance(entry, dict):
        return None
    medium, locality = (it.upper() if isinstance(it, str) else it for it in map(entry.get, ("medium", "locality")))
    return (medium, locality) if medium in _MEDIA and locality in _LOCALITIES else None
