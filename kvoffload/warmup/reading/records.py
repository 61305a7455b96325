"""From one record, be it a request body, a Batch line, a ShareGPT conversation or a table's row, to its prompts."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

import msgspec

from kvoffload.errors import InputError
from kvoffload.keys.hashing import pack_tokens
from kvoffload.warmup.prompt import Message, Problem, Prompt

CONTENT_FIELDS = ("prompt_token_ids", "messages", "conversations", "prompt", "text", "system")
CHAT_OPTIONS = (
    *("tools", "tool_choice", "documents", "response_format", "reasoning_effort", "chat_template"),
    *("chat_template_kwargs", "add_generation_prompt", "continue_final_message", "mm_processor_kwargs"),
    "media_io_kwargs",
)
TEXT_OPTIONS = ("add_special_tokens", "truncate_prompt_tokens")

_MAX_NESTING = 8  # of lists of prompts; the JSON parser's own limit depends on the version of Python
_NOT_TOKEN_IDS = "token ids must be a list of whole numbers"
_ENVELOPES = ("body", "request", "request_body")
_COLLECTIONS = ("prompts", "requests", "data")
_UNSUPPORTED = ("prompt_embeds", "multi_modal_data", "image", "images")
_SYNONYMS = {
    **dict.fromkeys(("token_ids", "input_ids"), "prompt_token_ids"),
    **dict.fromkeys(("lora", "lora_name", "adapter_name"), "adapter"),
    "conversation": "conversations",
    "prompt_text": "prompt",
    "system_prompt": "system",
    "model_name": "model",
    "salt": "cache_salt",
}
_SPEAKERS = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
    "system": "system",
}


@functools.lru_cache(maxsize=1024)
def field_name(written: str) -> str:
    """What a key or a column heading stands for, however it is spelled."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", written).lower()
    name = "_".join(re.findall(r"[^\W_]+", words))
    return _SYNONYMS.get(name, name)


def is_request(value: object) -> bool:
    known = (*CONTENT_FIELDS, *_ENVELOPES, *_COLLECTIONS)
    return isinstance(value, dict) and any(field_name(key) in known for key in value)


def is_message(value: object) -> TypeGuard[Message]:
    return isinstance(value, dict) and ("role" in value or "from" in value) and not is_request(value)


def prompts_of(record: object, where: str) -> Iterator[Prompt | Problem]:
    """Most records hold one prompt. No message quotes a prompt or a salt."""
    try:
        yield from _prompts_within(record, where, _MAX_NESTING)
    except RecursionError:
        yield Problem(where, "it is nested too deeply")


def _prompts_within(record: object, where: str, levels: int) -> Iterator[Prompt | Problem]:
    if not levels:
        raise RecursionError
    try:
        if isinstance(record, list) and not _is_one_prompt(record):
            for number, item in enumerate(record, 1):
                yield from _prompts_within(item, f"{where} item {number}", levels - 1)
            return
        fields = _fields(record)
        if not any(name in fields for name in CONTENT_FIELDS):
            collection = next((fields[name] for name in _COLLECTIONS if isinstance(fields.get(name), list)), None)
            if collection is None:
                found = ", ".join(name[:40] for name in list(fields)[:8]) or "nothing"
                raise InputError(f"it has no prompt, messages or prompt_token_ids, only {found}")
            fields = {name: value for name, value in fields.items() if value is not collection} | {"prompt": collection}
        several = fields.get("prompt")
        if isinstance(several, list) and several and not _is_one_prompt(several):
            for number, item in enumerate(several, 1):
                own = item if isinstance(item, dict) else {"prompt": item}
                yield from _prompts_within({**fields, "prompt": None, **own}, f"{where} item {number}", levels - 1)
        else:
            yield _prompt(fields, where)
    except InputError as error:
        yield Problem(where, str(error))


def _is_one_prompt(items: list[Any]) -> bool:
    return bool(items) and (isinstance(items[0], int | float) or is_message(items[0]))


def _fields(record: object) -> dict[str, Any]:
    if isinstance(record, str | list):
        return {"prompt": record}
    if not isinstance(record, Mapping):
        raise InputError(f"a prompt is an object, a string or a list, not {_kind(record)}")
    if is_message(record):
        return {"messages": [record]}
    fields = {field_name(str(key)): value for key, value in record.items() if value is not None}
    if isinstance(extra := fields.pop("extra_body", None), dict):
        fields |= _fields(extra)
    for name in _ENVELOPES:
        if name in fields and not any(content in fields for content in CONTENT_FIELDS):
            url = fields.get("url")
            if isinstance(url, str) and not url.partition("?")[0].rstrip("/").endswith("/completions"):
                raise InputError("only requests to /v1/chat/completions and /v1/completions can be read")
            inner = fields.pop(name)
            return fields | _fields(decoded(inner, name) if isinstance(inner, str) else inner)
    return fields


def _prompt(fields: dict[str, Any], where: str) -> Prompt:
    for name in _UNSUPPORTED:
        if fields.get(name):
            raise InputError(f"{name} cannot be read: give text, token ids, or messages with image_url parts")
    source = next(name for name in CONTENT_FIELDS if name in fields)
    content = fields[source]
    if isinstance(content, str) and source in ("prompt_token_ids", "messages", "conversations"):
        content = decoded(content, source)
    if not content and isinstance(content, str | list):
        raise InputError(f"its {source} is empty")
    common = {name: _name(fields, name) for name in ("model", "adapter", "cache_salt", "extra_key")}

    if source == "prompt_token_ids" or (source == "prompt" and _starts_with_number(content)):
        return Prompt(where=where, token_ids=_token_ids(content), **common)
    if source in ("prompt", "text", "system") and not (isinstance(content, str) or _is_chat(content)):
        raise InputError(f"its {source} must be text, not {_kind(content)}")
    if source in ("prompt", "text") and isinstance(content, str):
        if not fields.get("system"):
            return Prompt(where=where, text=content, options=_options(fields, TEXT_OPTIONS), **common)
        content = [{"role": "user", "content": content}]

    messages = [] if source == "system" else _messages(content, source)
    if fields.get("system") and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, _message({"role": "system", "content": fields["system"]}, 1))
    options = _options(fields, CHAT_OPTIONS + TEXT_OPTIONS)
    ends_as_told = options.get("continue_final_message") or options.get("add_generation_prompt") is False
    awaits_turn = is_history(messages[-1]) and not ends_as_told
    return Prompt(where=where, messages=messages, options=options, awaits_turn=awaits_turn, **common)


def is_history(message: Message) -> bool:
    """Whether a user speaks after this message and before the model does."""
    return message["role"] in ("system", "developer", "assistant") and not message.get("tool_calls")


def decoded(text: str, name: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"its {name} is not JSON: {error}") from None


def _starts_with_number(content: object) -> bool:
    return isinstance(content, list) and isinstance(content[0], int | float)


def _is_chat(content: object) -> bool:
    return isinstance(content, list) and isinstance(content[0], dict)


def _token_ids(content: object) -> list[int]:
    if not isinstance(content, list):
        raise InputError(_NOT_TOKEN_IDS)
    token_ids = content if set(map(type, content)) == {int} else list(map(_whole_number, content))
    pack_tokens(token_ids)
    return token_ids


def _whole_number(value: object) -> int:
    """Data frames write 791 as 791.0, and some exports as "791"."""
    if not isinstance(value, int | float | str) or not (found := re.fullmatch(r"([0-9]{1,10})(\.0*)?", str(value))):
        raise InputError(_NOT_TOKEN_IDS)
    return int(found[1])


def _messages(content: object, source: str) -> list[Message]:
    if not isinstance(content, list):
        raise InputError(f"its {source} must be a list, not {_kind(content)}")
    return [_message(item, number) for number, item in enumerate(content, 1)]


def _message(item: object, number: int) -> Message:
    if not isinstance(item, dict):
        raise InputError(f"message {number} must be an object, not {_kind(item)}")
    if "role" not in item and "from" in item:
        if (role := _SPEAKERS.get(str(item["from"]).lower())) is None:
            raise InputError(f"message {number} is from none of {', '.join(_SPEAKERS)}")
        item = {"role": role, "content": item.get("value")}
    if not isinstance(item.get("role"), str) or not item["role"]:
        raise InputError(f"message {number} has no role")
    content = item.get("content")
    if isinstance(content, list):
        parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
        if not all(isinstance(p, dict) and (p.get("type") != "text" or isinstance(p.get("text"), str)) for p in parts):
            raise InputError(f"message {number} has a part that is neither text nor an object with its content")
        return {**item, "content": parts}
    if not isinstance(content, str) and (content is not None or item["role"] != "assistant"):
        raise InputError(f"the content of message {number} must be text or a list of parts, not {_kind(content)}")
    return item


def _name(fields: dict[str, Any], name: str) -> Any:
    value = fields.get(name)
    if value is not None and not isinstance(value, str):
        raise InputError(f"its {name} must be text, not {_kind(value)}")
    return value or None


def _options(fields: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    options = {name: fields[name] for name in names if name in fields}
    if "tools" in options:
        tools = options.pop("tools")
        tools = decoded(tools, "tools") if tools and isinstance(tools, str) else tools
        if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise InputError("its tools must be a list of objects")
        if tools:  # ShareGPT lists bare functions
            options["tools"] = [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]
    return options


def _kind(value: object) -> str:
    kinds = {type(None): "null", bool: "true or false", int: "a number", float: "a number", dict: "an object"}
    return kinds.get(type(value), f"a {type(value).__name__}")
