"""Which API a request body was written for, told by its route or else by fields that only one API has."""

from collections.abc import Iterator
from typing import Any

from kvoffload.errors import InputError
from kvoffload.warmup.apis import TITLES, Api, Dialect
from kvoffload.warmup.reading.fields import Fields

_MESSAGES_FIELDS = ("anthropic_version", "stop_sequences", "output_config")
_MESSAGES_BLOCKS = ("tool_use", "tool_result", "redacted_thinking", "server_tool_use")
_MESSAGES_TOOL_CHOICES = ("auto", "any", "tool", "none")
_CHAT_PARTS = ("image_url", "video_url", "audio_url", "input_audio")
_PROMPT_FIELDS = ("conversations", "prompt", "text")  # which take the place of messages
_RESPONSES_FIELDS = (
    *("instructions", "max_output_tokens", "previous_response_id", "conversations", "reasoning", "tools", "store"),
    *("text", "include", "truncation", "stream", "temperature", "prompt"),
)
# By API: the fields that refer to what a server keeps, and how a request spells them.
_STATE: dict[Dialect, dict[str, str]] = {
    "responses": {"previous_response_id": "previous_response_id", "conversations": "conversation", "prompt": "prompt"},
    "messages": {"container": "container"},
}
_FOREIGN = {
    **dict.fromkeys(("tool_config", "inference_config"), "a Bedrock Converse body"),
    **dict.fromkeys(("system_instruction", "contents"), "a Gemini body"),
    "chat_history": "a Cohere chat",
}
# Without one of these, or a message in parts, a record is in neither dialect.
_TELLING = {
    *(*_MESSAGES_FIELDS, *_FOREIGN, "system", "tools", "tool_choice", "thinking"),
    *("input", "instructions", "previous_response_id", "prompt"),
}


class Skip(InputError):
    """A valid request that holds no prompt that could be sent again."""

    def __init__(self, reason: str, cause: str) -> None:
        super().__init__(cause)
        self.reason = reason


def dialect_of(fields: Fields, routed: Api | None) -> Dialect | None:
    """Return None for a record that is neither a Messages nor a Responses body. Refuse one that is in doubt."""
    if "prompt_token_ids" in fields:
        return None
    if routed not in _STATE and fields.keys().isdisjoint(_TELLING) and not _parts(fields.get("messages")):
        return None  # as most of a long log does
    if not (routed or fields.keys().isdisjoint(_FOREIGN) or any(name in fields for name in _PROMPT_FIELDS)):
        title = next(title for name, title in _FOREIGN.items() if name in fields)
        raise InputError(f"it is {title}, which each gateway translates in its own way: record what the server gets")
    dialect: Dialect | None = None
    if routed == "responses" or (routed is None and _is_responses(fields)):
        dialect = "responses"
    elif routed == "messages" or _is_messages(fields, routed):
        dialect = "messages"
    if dialect and (name := next(_state_in(fields, dialect), None)):
        raise Skip("server_state", f"its {name} refers to state that only the server that answered it has")
    return dialect


def _is_responses(fields: Fields) -> bool:
    if any(name in fields for name in ("messages", "system", "instruction")) or isinstance(
        fields.get("conversations"), list
    ):
        return False
    if any(isinstance(fields.get(name), str | list) for name in ("prompt", "text")):
        return False
    if "input" not in fields:
        return "instructions" in fields or "previous_response_id" in fields or _is_stored_prompt(fields.get("prompt"))
    if any(name in fields for name in _RESPONSES_FIELDS) or _objects(fields["input"]):
        return True
    raise InputError(
        f"a lone input may be {TITLES['responses']} or an embedding: give its route as url, or pass --field input=user"
    )


def _is_stored_prompt(prompt: object) -> bool:
    return isinstance(prompt, dict) and "id" in prompt


def _is_messages(fields: Fields, routed: Api | None) -> bool:
    if anthropic := next(_signs_of_messages(fields, routed), None):
        if other := next(_signs_of_others(fields), routed and f"the route of {TITLES[routed]}"):
            raise InputError(f"it mixes {TITLES['messages']} ({anthropic}) with {other}, so its tokens are in doubt")
        return True
    return routed is None and _may_render_otherwise(fields) and not any(_signs_of_others(fields))


def _signs_of_messages(fields: Fields, routed: Api | None) -> Iterator[str]:
    if "messages" in fields and routed is None:  # any other route ignores these
        yield from (name for name in _MESSAGES_FIELDS if name in fields)
    is_in_blocks = (blocks := _objects(fields.get("system"))) and all("type" in block for block in blocks)
    if is_in_blocks and ("messages" in fields or fields.keys().isdisjoint(_PROMPT_FIELDS)):
        yield "system blocks"
    if any("input_schema" in tool for tool in _objects(fields.get("tools"))):
        yield "input_schema"
    if isinstance(choice := fields.get("tool_choice"), dict) and choice.get("type") in _MESSAGES_TOOL_CHOICES:
        yield "tool_choice"
    for block in _parts(fields.get("messages")):
        if block.get("type") in _MESSAGES_BLOCKS or isinstance(block.get("source"), dict) or "signature" in block:
            yield f"{str(block.get('type'))[:40]} blocks"


def _signs_of_others(fields: Fields) -> Iterator[str]:
    if "messages" not in fields:
        yield from (f"a field named {name}" for name in _PROMPT_FIELDS if name in fields)
    if any("function" in tool for tool in _objects(fields.get("tools"))):
        yield "OpenAI's function tools"
    for message in _objects(fields.get("messages")):
        if message.get("tool_calls") or message.get("role") in ("tool", "developer"):
            yield "OpenAI's tool_calls" if message.get("tool_calls") else f"OpenAI's role {message['role']}"
    yield from (f"OpenAI's {it['type']}" for it in _parts(fields.get("messages")) if it.get("type") in _CHAT_PARTS)


def _may_render_otherwise(fields: Fields) -> bool:
    """Whether a body has the shape of Messages, and more than the plain turns that both APIs render alike."""
    if "max_tokens" not in fields or "messages" not in fields or not ("system" in fields or "thinking" in fields):
        return False
    has_system_turn = any(message.get("role") == "system" for message in _objects(fields["messages"]))
    if "system" in fields:
        return "thinking" in fields or has_system_turn or bool(_parts(fields["messages"]))
    return isinstance(thinking := fields["thinking"], dict) and "budget_tokens" in thinking and not has_system_turn


def _state_in(fields: Fields, dialect: Dialect) -> Iterator[str]:
    yield from (written for name, written in _STATE[dialect].items() if fields.get(name))
    items = fields.get("input" if dialect == "responses" else "messages")
    if any(item.get("type") == "item_reference" or item.keys() == {"id"} for item in _objects(items)):
        yield "item_reference"
    if any(holder.get("file_id") for part in _parts(items) for holder in _objects([part, part.get("source")])):
        yield "file_id"


def _parts(messages: object) -> list[dict[str, Any]]:
    contents = [message.get("content") for message in _objects(messages)]
    return [part for content in contents if isinstance(content, list) for part in _objects(content)]


def _objects(items: object) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
