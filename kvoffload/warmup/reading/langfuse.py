"""Langfuse's observations, as its API, its tables and its exports to blob storage give them."""

import contextlib
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from kvoffload.errors import InputError
from kvoffload.warmup.apis import Api
from kvoffload.warmup.reading.dialects import Skip
from kvoffload.warmup.reading.fields import (
    Fields,
    NoRequest,
    decoded,
    fields_of,
    has_content,
    is_blank,
    is_message,
    require_no_mark,
)
from kvoffload.warmup.reading.otel import chat_of_parts

_TYPES = (
    *("GENERATION", "EMBEDDING", "SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR", "GUARDRAIL"),
)
_RESPONSES_PARAMETERS = ("instructions", "text", "max_output_tokens", "previous_response_id")
_LOSSES = {b"<truncated due to size exceeding limit>": "cut", b"@@@langfuseMedia:": "took the media out of"}


def is_observation(fields: Fields) -> bool:
    if "trace_id" in fields and fields.get("type") in _TYPES:
        return True
    return "model_parameters" in fields and "input" in fields and "call_type" not in fields and not has_content(fields)


def observed_request(observation: Fields) -> tuple[Fields, Api | None]:
    """Return the request of a generation. Its prompt is its `input`, and its parameters are only ever options."""
    if (kind := observation.get("type", "GENERATION")) == "EMBEDDING":
        raise Skip("other_route", "it is Langfuse's record of an embedding")
    if kind != "GENERATION" and kind in _TYPES:
        raise NoRequest
    require_no_mark([observation.get(name) for name in ("input", "messages", "prompt")], "Langfuse", _LOSSES)
    request, routed = _parameters(observation), None
    if has_content(observation):  # the user has said which field is which
        request.pop("text", None)
        unread = _parsed(observation.get("input"))
        request |= fields_of(unread) if isinstance(unread, dict) else fields_of({"input": unread})
    else:
        routed = _add_input(request, observation.get("input"))
    if model := observation.get("provided_model_name"):
        request["model"] = model
    with contextlib.suppress(KeyError, TypeError, ValueError):
        started = datetime.fromisoformat(observation["start_time"])
        request["start_time"] = started if started.tzinfo else started.replace(tzinfo=UTC)  # an export has no zone
    return request, routed


def _parameters(observation: Fields) -> Fields:
    """Return a generation's parameters, of which Langfuse keeps lists and objects as JSON text."""
    if not isinstance(given := decoded(observation.get("model_parameters") or {}, "modelParameters") or {}, Mapping):
        raise InputError("the modelParameters of this Langfuse record are not an object")
    parameters = fields_of({name: it if name == "instructions" else _parsed(it) for name, it in given.items()})
    if isinstance(metadata := _parsed(observation.get("metadata")), dict) and metadata.get("previous_response_id"):
        parameters["previous_response_id"] = metadata["previous_response_id"]
    return parameters


def _add_input(request: Fields, logged: object) -> Api | None:
    if is_blank(given := _parsed(logged)):
        raise InputError("this Langfuse generation has no input: export it with its input and output")
    if isinstance(given, dict) and not is_message(given):
        request |= fields_of(given)
        is_responses = "messages" not in request and "input" in request
        given = request.pop("input" if is_responses else "messages", None)
    else:
        given, is_responses = [given] if isinstance(given, dict) else given, False
    items = [item for item in given if isinstance(item, dict)] if isinstance(given, list) else []
    if is_responses or any(name in request for name in _RESPONSES_PARAMETERS) or any(map(_is_responses_item, items)):
        request |= {} if given is None else {"input": given}
        return "responses"
    if isinstance(given, str):
        raise InputError(
            "the input of this Langfuse generation is bare text: pass --field input=user if it was a user's message, "
            "or --field input=prompt if it was a text completion"
        )
    if any("parts" in item for item in items):
        request["messages"] = chat_of_parts(given)
    elif tools := [item["content"] for item in items if _is_tool_definition(item)]:
        request |= {"tools": tools, "messages": [item for item in given if not _is_tool_definition(item)]}
    elif given is not None:
        request["messages"] = given
    return None


def _is_responses_item(item: Fields) -> bool:
    parts = item["content"] if isinstance(item.get("content"), list) else ()
    has_typed_text = any(isinstance(it, dict) and it.get("type") in ("input_text", "output_text") for it in parts)
    return has_typed_text or item.get("type") in ("function_call", "function_call_output", "reasoning")


def _is_tool_definition(item: Any) -> bool:
    """Whether a message is a tool that was offered, which LangChain's integration appends to the input."""
    content = item.get("content") if isinstance(item, dict) and item.get("role") == "tool" else None
    return isinstance(content, dict) and "function" in content


def _parsed(value: object) -> Any:
    """Return the value that a text spells in JSON, or else the value itself: Langfuse stores both alike."""
    with contextlib.suppress(InputError):
        if isinstance(value, str) and (value.lstrip()[:1] in ("[", "{", '"') or value in ("true", "false", "null")):
            return decoded(value, "input")
    return value
