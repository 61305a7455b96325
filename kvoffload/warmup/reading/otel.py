"""OpenTelemetry's GenAI spans, as the SDKs print them, as OTLP's JSON holds them, or as flat rows."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from kvoffload.errors import InputError
from kvoffload.warmup.apis import Api, Message
from kvoffload.warmup.reading.dialects import Skip
from kvoffload.warmup.reading.fields import Fields, NoRequest, decoded, field_name, has_content

MESSAGES = "gen_ai_input_messages"
_OPERATION = "gen_ai_operation_name"
# An agent's span repeats the messages of the calls within it, which would then count twice.
_CALLS = ("chat", "generate_content", "text_completion")
_NO_MESSAGES = "this GenAI span has no gen_ai.input.messages: turn on the instrumentation's capture of message content"


def batched_spans(record: object) -> list[Fields] | None:
    """Return the spans of an OTLP batch with plain attributes, or None for any other record."""
    if not (isinstance(record, dict) and (resources := record.get("resourceSpans") or record.get("resource_spans"))):
        return None
    try:
        return [
            span | {"attributes": _otlp_object(span.get("attributes", ()))}
            for resource in resources
            for scope in resource.get("scopeSpans") or resource.get("scope_spans") or ()
            for span in scope.get("spans", ())
        ]
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise InputError("its resourceSpans are not in OTLP's form") from None


def is_span(fields: Fields, columns: Collection[str]) -> bool:
    if _OPERATION in columns or MESSAGES in columns:
        return True
    if "attributes" not in fields or has_content(fields):
        return False
    return "span_id" in fields or "kind" in fields or "gen_ai." in str(fields["attributes"])


def span_request(span: Fields) -> tuple[Fields, Api]:
    if not isinstance(given := decoded(span.get("attributes", {}), "attributes"), Mapping):
        raise InputError("the attributes of this span are not an object")
    attributes = span | {field_name(key): value for key, value in given.items()}
    operation = attributes.get(_OPERATION) or ("chat" if MESSAGES in attributes else None)
    if operation == "embeddings":
        raise Skip("other_route", "it is the span of an embedding")
    if operation not in _CALLS:
        raise NoRequest
    if not attributes.get(MESSAGES):
        raise InputError(_NO_MESSAGES)
    messages = chat_of_parts(decoded(attributes[MESSAGES], "gen_ai.input.messages"))
    if system := _system_message(attributes.get("gen_ai_system_instructions")):
        messages = messages if messages[:1] == system else system + messages
    request = {"model": attributes.get("gen_ai_request_model"), "start_time": span.get("start_time_unix_nano")}
    request = {name: value for name, value in request.items() if value}
    if operation == "text_completion":
        if len(messages) != 1 or not isinstance(messages[0]["content"], str):
            raise InputError("this span of a text completion has more than one text")
        return request | {"prompt": messages[0]["content"]}, "completions"
    if tools := decoded(attributes.get("gen_ai_tool_definitions") or [], "gen_ai.tool.definitions"):
        request["tools"] = list(map(_chat_tool, tools)) if isinstance(tools, list) else tools
    return request | {"messages": messages}, "chat"


def chat_of_parts(messages: Any) -> list[Message]:
    """Turn messages of typed parts into a chat's, in which each result of a tool is a message of its own."""
    try:
        return [turn for message in messages for turn in _turns(message)]
    except (AttributeError, KeyError, TypeError):
        raise InputError("its messages must each have a role and parts, as in OpenTelemetry's conventions") from None


def _system_message(instructions: object) -> list[Message]:
    if isinstance(instructions, str):
        is_json = instructions.startswith(("[{", "[]"))
        instructions = decoded(instructions, "gen_ai.system_instructions") if is_json else instructions
    if isinstance(instructions, str) and instructions:
        return [{"role": "system", "content": instructions}]
    return chat_of_parts([{"role": "system", "parts": instructions}]) if instructions else []


def _turns(message: Fields) -> Iterator[Message]:
    if "parts" not in message and "content" in message:  # some instrumentations log the chat as it was sent
        yield message
        return
    turn: Message = {"role": message["role"]} | ({"name": message["name"]} if message.get("name") else {})
    content, has_results = [], False
    for part in message["parts"]:
        if (kind := part["type"]) == "text":
            content.append({"type": "text", "text": part["content"]})
        elif kind == "reasoning":
            turn["reasoning"] = turn.get("reasoning", "") + part["content"]
        elif kind == "tool_call":
            function = {"name": part["name"], "arguments": _as_text(part.get("arguments") or {})}
            turn.setdefault("tool_calls", []).append({"id": part.get("id"), "type": "function", "function": function})
        elif kind == "tool_call_response":
            result, has_results = part["response" if "response" in part else "result"], True
            yield {"role": "tool", "tool_call_id": part.get("id"), "content": _as_text(result)}
        elif kind in ("uri", "blob") and part.get("modality") == "image":
            url = part["uri"] if kind == "uri" else f"data:{part['mime_type']};base64,{part['content']}"
            content.append({"type": "image_url", "image_url": {"url": url}})
        else:
            raise InputError(f"a part of type {str(kind)[:40]} in its messages cannot be sent again")
    if content or "tool_calls" in turn or not has_results:
        is_plain = len(content) == 1 and content[0]["type"] == "text"
        yield turn | {"content": content[0]["text"] if is_plain else content or ""}


def _chat_tool(tool: Any) -> Any:
    if not isinstance(tool, dict) or "function" in tool or tool.get("type", "function") != "function":
        return tool
    return {"type": "function", "function": {name: value for name, value in tool.items() if name != "type"}}


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _otlp_object(pairs: Any) -> Fields:
    return {str(pair["key"]): _otlp_value(pair.get("value", {})) for pair in pairs}


def _otlp_value(typed: Fields) -> Any:
    if not typed:
        return None
    kind, value = next((field_name(kind), value) for kind, value in typed.items())
    if kind == "array_value":
        return [_otlp_value(item) for item in value.get("values", ())]
    if kind == "kvlist_value":
        return _otlp_object(value.get("values", ()))
    return int(value) if kind == "int_value" else value  # OTLP writes those as text
