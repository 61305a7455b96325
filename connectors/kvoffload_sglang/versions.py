"""The releases of SGLang whose insides the connector knows."""

import re
from importlib import metadata

OLDEST = "1.0"
NEWEST_TESTED = "1.0.1"


def installed() -> str | None:
    return next((found.version for found in metadata.distributions(name="sglang")), None)


def is_supported(version: str | None) -> bool:
    return _release(version) >= _release(OLDEST)


def is_untested(version: str | None) -> bool:
    return _release(version) > _release(NEWEST_TESTED)


def _release(version: str | None) -> tuple[int, ...]:
    """The numbers of a version, such as (1, 0, 1, 2) for 1.0.1.post2, without the label of a local build."""
    return tuple(map(int, re.findall(r"\d+", (version or "").partition("+")[0])))
