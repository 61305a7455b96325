"""The releases of SGLang whose insides the connector knows."""

from importlib import metadata

SUPPORTED = "1.0"


def installed() -> str | None:
    return next((found.version for found in metadata.distributions(name="sglang")), None)


def is_supported(version: str | None) -> bool:
    return f"{version}.".startswith(f"{SUPPORTED}.")
