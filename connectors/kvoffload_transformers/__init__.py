"""kvoffload behind the `generate()` of Hugging Face transformers."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvoffload_transformers.cached_model import CachedModel, Usage

__all__ = ["CachedModel", "Usage"]


def __getattr__(name: str) -> Any:
    """Import an export on first use, so that commands do not pay for torch until they run a model."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvoffload_transformers import cached_model

    return getattr(cached_model, name)
