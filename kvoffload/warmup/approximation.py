"""Any conversation as a chat of plain texts with about the same tokens: for estimating sizes, never for keys."""

import json
from typing import Any

from blake3 import blake3
from msgspec.structs import replace

from kvoffload.warmup.apis import PREAMBLE, TEXT_PARTS, Message, is_billing_block
from kvoffload.warmup.prompt import Prompt, is_media


def approximate_chat(prompt: Prompt) -> Prompt:
    """Translate a Messages or Responses prompt, join each message's parts, and put a digest in place of an image."""
    if prompt.messages is None:
        return prompt
    options = prompt.options
    if prompt.dialect:
        tools = [_function(tool) for tool in options.get("tools", ()) if "name" in tool]
        options = {name: value for name, value in options.items() if name == "chat_template_kwargs"}
        options |= {"tools": tools} if tools else {}
    messages = [turn for message in prompt.messages for turn in _turns(message)]
    return replace(prompt, dialect=None, messages=messages or [{"role": "user", "content": ""}], options=options)


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    schema = tool.get("input_schema") or tool.get("parameters")
    function = {"name": tool["name"], "description": tool.get("description"), "parameters": schema}
    return {"type": "function", "function": function}


def _turns(item: Message) -> list[Message]:
    """Return the chat messages for one message, or for a call or its result, which may be parts of one."""
    kind = item.get("type")
    if kind in ("tool_use", "function_call"):
        function = {"name": item.get("name"), "arguments": item.get("arguments") or json.dumps(item.get("input", {}))}
        call = {"id": item.get("call_id") or item.get("id"), "type": "function", "function": function}
        return [{"role": "assistant", "content": "", "tool_calls": [call]}]
    if kind in ("tool_result", "function_call_output"):
        result = _text(item.get("output") or item.get("content"))
        return [{"role": "tool", "tool_call_id": item.get("call_id") or item.get("tool_use_id"), "content": result}]
    if "role" not in item:
        return []
    content = item.get("content")
    nested = [turn for part in content for turn in _turns(part)] if isinstance(content, list) else []
    role = "system" if item["role"] in (PREAMBLE, "developer") else item["role"]
    kept = {name: item[name] for name in ("tool_calls", "tool_call_id", "name") if item.get(name)}
    own = [{"role": role, "content": text, **kept}] if (text := _text(content)) or not nested else []
    return own + nested if role == "assistant" else nested + own


def _text(content: object) -> str:
    if not isinstance(content, list):
        return str(content or "")
    parts = [part for part in content if isinstance(part, dict) and not is_billing_block(part)]
    return "\n".join(
        blake3(repr(part).encode()).hexdigest(length=8) if is_media(part) else str(part.get("text"))
        for part in parts
        if part.get("type") in TEXT_PARTS or is_media(part)
    )
