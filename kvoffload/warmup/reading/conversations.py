"""Checks a record's messages, and turns those of ShareGPT, Alpaca and MT-bench files into chat messages."""

import json
from typing import Any

from kvoffload.errors import InputError
from kvoffload.warmup.apis import TEXT_PARTS, Message
from kvoffload.warmup.reading.accounting import holds_text, listed
from kvoffload.warmup.reading.fields import Fields, decoded, kind_of

_SPEAKERS = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
    **dict.fromkeys(("tool", "observation"), "observation"),
    "system": "system",
}
_CALL_KEYS = ("tool_calls", "tool_call_id")
# What a message with no content may have to say.
_TEXT_KEYS = (*_CALL_KEYS, "function_call", "name", "refusal", "reasoning", "reasoning_content", "thinking", "tools")


def chat_messages(items: object, source: str) -> list[Message]:
    if not isinstance(items, list):
        raise InputError(f"its {source} must be a list, not {kind_of(items)}")
    messages: list[Message] = []
    unanswered: list[str] = []
    for number, item in enumerate(items, 1):
        message = checked_message(item, number)
        if message["role"] == "function_call":
            calls = _tool_calls(message["content"], number)
            message, unanswered = {"role": "assistant", "content": "", "tool_calls": calls}, [it["id"] for it in calls]
        elif message["role"] == "observation" and (unanswered or "role" not in item):  # some templates have that role
            message = {**message, "role": "tool"} | ({"tool_call_id": unanswered.pop(0)} if unanswered else {})
        messages.append(message)
    return messages


def responses_items(given: object) -> list[Message]:
    """Return the `input` of a Responses body. Calls, their outputs and reasoning are items with a type and no role."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise InputError(f"its input must be text or a list, not {kind_of(given)}")
    items = []
    for number, item in enumerate(given, 1):
        is_turn = not (isinstance(item, dict) and "role" not in item and isinstance(item.get("type"), str))
        items.append(checked_message(item, number) if is_turn else _with_checked_parts(item, number))
    return items


def take_dataset_messages(fields: Fields) -> list[Message]:
    """Take an Alpaca example less its output, or the first of MT-bench's turns, since the others follow a reply."""
    if "instruction" not in fields:
        turns = decoded(fields.pop("turns"), "turns")
        if not isinstance(turns, list) or not turns or not isinstance(turns[0], str):
            raise InputError("its turns must be a list of texts, as in MT-bench")
        return [{"role": "user", "content": turns[0]}]
    pieces = [fields.pop("instruction"), fields.pop("input", "") or fields.pop("context", "")]
    history = decoded(fields.pop("history", None) or [], "history")
    if not all(isinstance(piece, str) for piece in pieces) or not any(pieces):
        raise InputError("its instruction and input must be text, and not both empty")
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise InputError("its history must be a list of pairs, as in Alpaca")
    earlier = [{"role": role, "content": pair[at]} for pair in history for at, role in enumerate(("user", "assistant"))]
    return [*earlier, {"role": "user", "content": "\n\n".join(filter(None, pieces))}]


def checked_message(item: object, number: int) -> Message:
    if not isinstance(item, dict):
        raise InputError(f"message {number} must be an object, not {kind_of(item)}")
    if not (item.get("content") or ("role" not in item and item.get("value"))) and (
        elsewhere := [str(name) for name in item if name not in _TEXT_KEYS and holds_text(item[name])]
    ):
        raise InputError(f"message {number} has its text in {listed(elsewhere)}, and not in content")
    if "role" not in item and "from" in item:
        if (role := _SPEAKERS.get(str(item["from"]).lower())) is None:
            raise InputError(f"message {number} is from none of {', '.join(_SPEAKERS)}")
        kept = {name: item[name] for name in _CALL_KEYS if item.get(name)}
        item = {"role": role, "content": item.get("value", item.get("content")), **kept}
    if not isinstance(item.get("role"), str) or not item["role"]:
        raise InputError(f"message {number} has no role")
    if item.get("content") is None and item["role"] != "assistant":
        raise InputError(f"the content of message {number} must be text or a list of parts, not null")
    return _with_checked_parts(item, number)


def _with_checked_parts(item: Message, number: int) -> Message:
    content = item.get("content")
    if content is None or isinstance(content, str):
        return item
    if not isinstance(content, list):
        raise InputError(f"the content of message {number} must be text or a list of parts, not {kind_of(content)}")
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    if not all(
        isinstance(p, dict) and (p.get("type") not in TEXT_PARTS or isinstance(p.get("text"), str)) for p in parts
    ):
        raise InputError(f"message {number} has a part that is neither text nor an object with its content")
    if any("text" in part and "type" not in part for part in parts):  # it would be taken for an image
        raise InputError(f"message {number} has a part with text and no type")
    return {**item, "content": parts}


def _tool_calls(written: Any, number: int) -> list[dict[str, Any]]:
    """Parse the call, or list of calls, that ShareGPT writes as JSON text. They have no ids, so they are numbered."""
    try:
        parsed = json.loads(written)
        functions = [
            (call["name"], call.get("arguments", {})) for call in (parsed if isinstance(parsed, list) else [parsed])
        ]
    except (ValueError, TypeError, KeyError, AttributeError):
        functions = []
    if not functions or not all(isinstance(name, str) for name, _ in functions):
        raise InputError(f"message {number} is a ShareGPT function_call, but not JSON with a name and arguments")
    return [
        {
            "id": f"call{number:03}{at:02}",
            "type": "function",
            "function": {"name": name, "arguments": given if isinstance(given, str) else json.dumps(given)},
        }
        for at, (name, given) in enumerate(functions)
    ]
