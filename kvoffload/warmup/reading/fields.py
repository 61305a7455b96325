"""The fields of a record under their usual names, however its writer spelled them."""

import functools
import re
from collections.abc import Mapping
from typing import Any, TypeGuard

import msgspec

from kvoffload.errors import InputError
from kvoffload.warmup.apis import Message

Fields = dict[str, Any]

CONTENT_FIELDS = ("prompt_token_ids", "messages", "conversations", "prompt", "text", "system")
DATASET_FIELDS = ("instruction", "turns")
ENVELOPES = ("body", "request", "request_body")
COLLECTIONS = ("prompts", "requests", "data")

_REQUEST_FIELDS = (*CONTENT_FIELDS, *ENVELOPES, *COLLECTIONS, *DATASET_FIELDS, "input", "custom_id", "call_type")
_ONCE_FIELDS = (*CONTENT_FIELDS, *DATASET_FIELDS, "input", "instructions", "tools", "adapter", "cache_salt")
_SYNONYMS = {
    **dict.fromkeys(("token_ids", "input_ids"), "prompt_token_ids"),
    **dict.fromkeys(("lora", "lora_name", "lora_path", "adapter_name"), "adapter"),
    "conversation": "conversations",
    "prompt_text": "prompt",
    "system_prompt": "system",
    "model_name": "model",
    "salt": "cache_salt",
}


class NoRequest(Exception):
    """A record of something other than a request to a model, such as the span of a database's query."""


@functools.lru_cache(maxsize=1024)
def plain_name(written: str) -> str:
    """Return a key or a column heading in lower case, with underscores between its words."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", written).lower()))


@functools.lru_cache(maxsize=1024)
def field_name(written: str) -> str:
    """Return the usual name for a key or a column heading."""
    name = plain_name(written)
    return _SYNONYMS.get(name, name)


def fields_of(record: object) -> Fields:
    """Return a record's fields that are not null, with those of its `extra_body`. A bare value is its prompt."""
    if isinstance(record, str | list):
        return {"prompt": record}
    if not isinstance(record, Mapping):
        raise InputError(f"a prompt is an object, a string or a list, not {kind_of(record)}")
    if is_message(record):
        return {"messages": [record]}
    fields: Fields = {}
    for key, value in record.items():
        if value is not None and (first := fields.setdefault(name := field_name(str(key)), value)) is not value:
            if name in _ONCE_FIELDS and first != value and not (is_blank(first) or is_blank(value)):
                other = plain_name(str(key))
                raise InputError(f"it has two fields for {name}: give one a role, as with --field {other}=ignore")
            fields[name] = first if is_blank(value) else value
    if isinstance(extra := decoded(fields.pop("extra_body", None) or None, "extra_body"), dict):
        fields |= fields_of(extra)
    return fields


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def require_no_mark(content: object, logger: str, losses: Mapping[bytes, str]) -> None:
    """Refuse content in which its logger has left one of its marks for a loss."""
    written = msgspec.json.encode(content, enc_hook=str)
    if loss := next((loss for mark, loss in losses.items() if mark in written), None):
        raise InputError(f"{logger} {loss} this record, so its prompt is lost")


def has_content(fields: Fields) -> bool:
    return not fields.keys().isdisjoint(CONTENT_FIELDS)


def is_request(value: object) -> bool:
    return isinstance(value, dict) and any(field_name(str(key)) in _REQUEST_FIELDS for key in value)


def is_message(value: object) -> TypeGuard[Message]:
    return isinstance(value, dict) and ("role" in value or "from" in value) and not is_request(value)


def decoded(value: object, name: str) -> Any:
    """Return the value of a field that a table or a database holds as JSON text. Any other is returned as it is."""
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"its {name} is not JSON: {error}") from None


def kind_of(value: object) -> str:
    kinds = {type(None): "null", bool: "true or false", int: "a number", float: "a number", dict: "an object"}
    return kinds.get(type(value), f"a {type(value).__name__}")
