"""The one reader of prompts, for every command that takes them."""

from kvoffload.warmup.reading.roles import FieldRoles
from kvoffload.warmup.reading.sources import Source, read_prompts, require_prompts
from kvoffload.warmup.reading.streams import MAX_RECORD_LENGTH

__all__ = ["MAX_RECORD_LENGTH", "FieldRoles", "Source", "read_prompts", "require_prompts"]
