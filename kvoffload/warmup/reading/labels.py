"""What a record says about its request besides the prompt: whose it is, when it came, and whether it may be saved."""

import contextlib
import math
from datetime import datetime
from typing import Any

from kvoffload.errors import InputError
from kvoffload.warmup.reading.fields import Fields, decoded, kind_of

NAME_FIELDS = ("model", "adapter", "cache_salt", "extra_key")
# vLLM's and SGLang's place for a request's "kvoffload", and the objects that may hold those.
SWITCH_FIELDS = ("kv_transfer_params", "custom_params", "sampling_params", "extra_args", "vllm_xargs")
SEEN_BY_SERVER = "_seen_by_server"  # marks a body as the server logged it. No field's name begins with an underscore
TIME_FIELDS = ("time", "start_time", "timestamp", "created_at", "created")

# A count since 1970 that lies between 2001 and 2286 does so in only one of these units.
_EPOCH_SECONDS, _EPOCH_UNITS = (1e9, 1e10), (1, 10**3, 10**6, 10**9)


class Seconds(float):
    """A time whose unit the user has named, so that it is never judged by its size."""


def labels_of(fields: Fields, where: str) -> dict[str, Any]:
    """Return the arguments of a `Prompt` other than its content."""
    labels: dict[str, Any] = {"where": where, "may_save": may_save(fields), "salt_is_known": SEEN_BY_SERVER in fields}
    for name in NAME_FIELDS:
        if (value := fields.get(name)) is not None and not isinstance(value, str):
            raise InputError(f"its {name} must be text, not {kind_of(value)}")
        labels[name] = value or None
    for name in TIME_FIELDS:
        if name in fields and (sent_at := epoch_seconds(fields[name])) is not None:
            return labels | {"sent_at": sent_at}
    return labels


def may_save(fields: Fields) -> bool:
    """Whether all of a request may be saved. As in the engines, any value of its switch but "on" forbids that."""
    if fields.keys().isdisjoint(SWITCH_FIELDS):
        return True  # as most of a long log does
    holders = [decoded(fields[name] or None, name) for name in SWITCH_FIELDS if name in fields]
    return all(
        it.get("kvoffload", "on") in ("on", True) and it.get("max_offload_tokens") is None and may_save(it)
        for it in holders
        if isinstance(it, dict)
    )


def epoch_seconds(value: object) -> float | None:
    """Return the moment of an ISO 8601 text or of a count since 1970. A smaller number may be a duration."""
    if isinstance(value, Seconds):
        return float(value)
    if (count := number(value)) is not None:
        return next((count / it for it in _EPOCH_UNITS if _EPOCH_SECONDS[0] <= count / it < _EPOCH_SECONDS[1]), None)
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, str | datetime):  # Parquet has a type for it
            return (datetime.fromisoformat(value.strip()) if isinstance(value, str) else value).timestamp()
    return None


def number(value: object) -> float | None:
    """Return a finite number, which a table or an export may have written as text."""
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, int | float | str) and not isinstance(value, bool) and math.isfinite(float(value)):
            return float(value)
    return None
