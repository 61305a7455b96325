"""Refuses a record that holds text which its prompt lacks, unless that text is known to be no part of a prompt."""

import functools
import re
from collections.abc import Iterable

from kvoffload.errors import InputError
from kvoffload.warmup.apis import PREAMBLE
from kvoffload.warmup.prompt import Prompt
from kvoffload.warmup.reading.fields import CONTENT_FIELDS, DATASET_FIELDS, Fields, is_blank
from kvoffload.warmup.reading.labels import NAME_FIELDS, SWITCH_FIELDS, TIME_FIELDS
from kvoffload.warmup.reading.roles import FieldRoles

# Even one word under these names is part of a prompt.
_PROMPT_NAMES = {
    *(*CONTENT_FIELDS, *DATASET_FIELDS, "instructions", "input", "inputs", "context", "history", "suffix"),
    *("question", "query", "user_message", "user_prompt", "user_input"),
}
_NEVER_PROMPT = {
    *(*NAME_FIELDS, *SWITCH_FIELDS, *TIME_FIELDS),
    *("temperature", "top_p", "top_k", "min_p", "max_tokens", "max_completion_tokens", "max_output_tokens", "seed"),
    *("stop", "stop_sequences", "stop_regex", "bad_words", "logit_bias", "prediction", "stream", "stream_options"),
    *("response_format", "structured_outputs", "json_schema", "regex", "ebnf"),
    *("tool_choice", "thinking", "include", "service_tier", "prompt_cache_key", "safety_identifier"),
    *("metadata", "meta", "headers", "method", "user_agent", "usage", "error", "category", "tags", "index"),
}
_NEVER_PROMPT_PATTERN = re.compile(r"(.*_)?(id|uuid|name|type|status|version|url|date|time|timestamp|at)|guided_.*")
# What follows a user's turn or comments on it. Beside a lone system prompt, it shows that the turn was missed.
_AFTER_A_TURN = re.compile(
    r"((expected|reference|gold|model|assistant|generated)_)?(response|output|answer|completion|reply|result)s?"
    r"|assistant|reference|target|label|solution|chosen|rejected|ground_truth|generated_text|reasoning|notes?|remarks?"
)
_LETTER = re.compile(r"[^\W\d_]")
_TAG = re.compile(r"[\w.:/@+=~-]{1,100}", re.ASCII)  # one word, such as an id, a region or a file's name
_MOST_NAMED = 5


def has_user_turn(prompt: Prompt) -> bool:
    return prompt.messages is None or any(
        it.get("role") not in (PREAMBLE, "system", "developer") for it in prompt.messages
    )


def require_all_text_read(prompt: Prompt, left: Fields, roles: FieldRoles) -> None:
    """Raise an `InputError` that names those of the fields `left` over from a prompt which may belong in it."""
    names = [name for name in left if not (name in prompt.options or roles.ignores(name))]
    if not names or prompt.token_ids is not None:
        return
    if has_user_turn(prompt):
        names = [name for name in names if _is_lost(name, left[name], prompt)]
    else:
        names = [name for name in names if _may_be_turn(name, left[name], prompt)]
    if filled := [name for name in names if not is_blank(left[name])]:
        filled = [name for name in filled if not _AFTER_A_TURN.fullmatch(name)] or filled
        name = filled[0][:40]
        raise InputError(
            f"the text of its {listed(filled)} would be left out: say what each field is, "
            f"as with --field {name}=user or --field {name}=ignore"
        )
    if names:
        name = names[0][:40]
        raise InputError(f"its {name} is empty: to read the system prompt alone, pass --field {name}=ignore")


def listed(names: Iterable[str]) -> str:
    shown = [name[:40] for name in names]
    return ", ".join(shown[:_MOST_NAMED]) + (f" and {len(shown) - _MOST_NAMED} more" * (len(shown) > _MOST_NAMED))


def holds_text(value: object) -> bool:
    """Whether a value has more than numbers and one-word tags, at any depth."""
    if isinstance(value, str):
        return bool(_LETTER.search(value)) and not _TAG.fullmatch(value.strip())
    if isinstance(value, dict | list):
        return any(map(holds_text, value.values() if isinstance(value, dict) else value))
    return False


@functools.lru_cache(maxsize=1024)
def is_never_prompt(name: str) -> bool:
    return name in _NEVER_PROMPT or bool(_NEVER_PROMPT_PATTERN.fullmatch(name))


def _is_lost(name: str, value: object, prompt: Prompt) -> bool:
    if name in _PROMPT_NAMES and isinstance(value, str):
        # Datasets often repeat a conversation's first question in a column of its own.
        return not is_blank(value) and not any(value.strip() in text for text in _texts(prompt))
    if name in ("tools", "documents", "history"):
        return bool(value)
    return not _AFTER_A_TURN.fullmatch(name) and holds_text(value)


def _may_be_turn(name: str, value: object, prompt: Prompt) -> bool:
    """Whether a field beside a lone system prompt may be the user's turn, however short, or its empty place."""
    if name in ("system", "instructions"):
        return _is_lost(name, value, prompt)
    return not isinstance(value, int | float) and value not in ([], {})


def _texts(prompt: Prompt) -> Iterable[str]:
    yield prompt.text or ""
    for message in prompt.messages or ():
        content = message.get("content") or ""
        yield from [content] if isinstance(content, str) else (str(part.get("text", "")) for part in content)
