"""From one record, be it a request body, a Batch line, a gateway's log record or a table's row, to its prompts."""

import contextlib
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from kvoffload.errors import InputError
from kvoffload.keys.hashing import pack_tokens
from kvoffload.warmup.apis import PREAMBLE, Dialect
from kvoffload.warmup.prompt import Problem, Prompt, Skipped, is_history
from kvoffload.warmup.reading.conversations import chat_messages, checked_message, dataset_messages, responses_items
from kvoffload.warmup.reading.dialects import Skip, dialect_of
from kvoffload.warmup.reading.envelopes import request_in
from kvoffload.warmup.reading.fields import (
    COLLECTIONS,
    CONTENT_FIELDS,
    DATASET_FIELDS,
    Fields,
    decoded,
    has_content,
    is_message,
    kind_of,
)

CHAT_OPTIONS = (
    *("tools", "tool_choice", "parallel_tool_calls", "documents", "response_format", "reasoning_effort"),
    *("chat_template", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
    *("mm_processor_kwargs", "media_io_kwargs"),
)
TEXT_OPTIONS = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")

_DIALECT_OPTIONS: dict[Dialect, tuple[str, ...]] = {
    "messages": ("tools", "tool_choice", "thinking", "output_config", "chat_template_kwargs"),
    "responses": (
        *("tools", "tool_choice", "parallel_tool_calls", "reasoning", "text", "truncation", "previous_input_messages"),
        *("chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs"),
    ),
}
_MAX_NESTING = 8  # of lists of prompts; the JSON parser's own limit depends on the version of Python
_NOT_TOKEN_IDS = "token ids must be a list of whole numbers"
_UNSUPPORTED = ("prompt_embeds", "multi_modal_data", "image", "images")


def prompts_of(record: object, where: str) -> Iterator[Prompt | Problem]:
    """Yield a record's prompts, of which most have one. No problem's message quotes a prompt or a salt."""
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
        fields, routed = request_in(record)
        if routed == "chat" and "messages" in fields:
            fields.pop("system", None)  # that route has no such field
        if isinstance(fields.get("tools"), str):
            fields["tools"] = _tools(fields["tools"])
        if "messages" in fields and "prompt_token_ids" not in fields:
            fields["messages"] = decoded(fields["messages"], "messages")
        if dialect := dialect_of(fields, routed):
            yield _prompt_in_dialect(fields, dialect, where)
            return
        if not fields.keys().isdisjoint(DATASET_FIELDS) and (fields.keys() - {"system"}).isdisjoint(CONTENT_FIELDS):
            fields["messages"] = dataset_messages(fields)
        if not has_content(fields):
            collection = next((fields[name] for name in COLLECTIONS if isinstance(fields.get(name), list)), None)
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
    except Skip as skip:
        yield Skipped(where, str(skip), skip.reason)
    except InputError as error:
        yield Problem(where, str(error))


def _is_one_prompt(items: list[Any]) -> bool:
    return bool(items) and (isinstance(items[0], int | float) or is_message(items[0]))


def _prompt_in_dialect(fields: Fields, dialect: Dialect, where: str) -> Prompt:
    """Keep a Messages or Responses body as it was written, for the server to translate."""
    if dialect == "responses":
        top, turns = fields.get("instructions"), responses_items(fields.get("input", []))
    else:
        top, turns = fields.get("system"), chat_messages(fields.get("messages", []), "messages")
    preamble = [checked_message({"role": PREAMBLE, "content": top}, 1)] if top else []
    if not (preamble or turns):
        raise InputError("it has no messages" if dialect == "messages" else "its input is empty")
    options = {name: fields[name] for name in _DIALECT_OPTIONS[dialect] if name in fields}
    if "tools" in options:
        options["tools"] = _tools(options["tools"])
    messages = preamble + turns
    return Prompt(messages=messages, dialect=dialect, options=options, awaits_turn=not turns, **_labels(fields, where))


def _prompt(fields: Fields, where: str) -> Prompt:
    for name in _UNSUPPORTED:
        if fields.get(name):
            raise InputError(f"{name} cannot be read: give text, token ids, or messages with image_url parts")
    source = next(name for name in CONTENT_FIELDS if name in fields)
    content = fields[source]
    if source in ("prompt_token_ids", "conversations"):
        content = decoded(content, source)
    if not content and isinstance(content, str | list):
        raise InputError(f"its {source} is empty")
    common = _labels(fields, where)

    if source == "prompt_token_ids" or (source == "prompt" and _starts_with_number(content)):
        return Prompt(token_ids=_token_ids(content), **common)
    if source in ("prompt", "text", "system") and not (isinstance(content, str) or _is_chat(content)):
        raise InputError(f"its {source} must be text, not {kind_of(content)}")
    if source in ("prompt", "text") and isinstance(content, str):
        if not fields.get("system"):
            return Prompt(text=content, options=_options(fields, TEXT_OPTIONS), **common)
        content = [{"role": "user", "content": content}]

    messages = [] if source == "system" else chat_messages(content, source)
    if fields.get("system") and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, checked_message({"role": "system", "content": fields["system"]}, 1))
    options = _options(fields, CHAT_OPTIONS + TEXT_OPTIONS)
    ends_as_told = options.get("continue_final_message") or options.get("add_generation_prompt") is False
    awaits_turn = is_history(messages[-1]) and not ends_as_told
    return Prompt(messages=messages, options=options, awaits_turn=awaits_turn, **common)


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
    """Read a token id, which data frames write as 791.0, and some exports as "791"."""
    if not isinstance(value, int | float | str) or not (found := re.fullmatch(r"([0-9]{1,10})(\.0*)?", str(value))):
        raise InputError(_NOT_TOKEN_IDS)
    return int(found[1])


def _labels(fields: Fields, where: str) -> dict[str, Any]:
    """Return the arguments of a `Prompt` that say whose it is, and where and when it was found."""
    labels: dict[str, Any] = {"where": where}
    for name in ("model", "adapter", "cache_salt", "extra_key"):
        if (value := fields.get(name)) is not None and not isinstance(value, str):
            raise InputError(f"its {name} must be text, not {kind_of(value)}")
        labels[name] = value or None
    if isinstance(time := fields.get("time"), str):
        with contextlib.suppress(ValueError, OverflowError):  # other logs have a field of that name too
            labels["sent_at"] = datetime.fromisoformat(time).timestamp()
    return labels


def _options(fields: Fields, names: tuple[str, ...]) -> dict[str, Any]:
    options = {name: fields[name] for name in names if name in fields}
    if tools := _tools(options.pop("tools", None)):  # ShareGPT lists bare functions
        options["tools"] = [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]
    return options


def _tools(given: object) -> list[dict[str, Any]]:
    tools = decoded(given or [], "tools") or []
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise InputError("its tools must be a list of objects")
    return tools
