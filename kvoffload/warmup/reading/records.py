"""From one record, be it a request body, a Batch line, a gateway's log record or a table's row, to its prompts."""

import re
from collections.abc import Iterator
from typing import Any

from kvoffload.errors import InputError
from kvoffload.keys.hashing import pack_tokens
from kvoffload.warmup.apis import PREAMBLE, Dialect
from kvoffload.warmup.prompt import Problem, Prompt, Skipped, is_history
from kvoffload.warmup.reading.accounting import has_user_turn, is_never_prompt, listed, require_all_text_read
from kvoffload.warmup.reading.conversations import (
    chat_messages,
    checked_message,
    responses_items,
    take_dataset_messages,
)
from kvoffload.warmup.reading.dialects import Skip, dialect_of
from kvoffload.warmup.reading.envelopes import LoggedRequest, request_in
from kvoffload.warmup.reading.fields import (
    COLLECTIONS,
    CONTENT_FIELDS,
    DATASET_FIELDS,
    Fields,
    NoRequest,
    decoded,
    has_content,
    is_message,
    kind_of,
)
from kvoffload.warmup.reading.labels import SEEN_BY_SERVER, labels_of
from kvoffload.warmup.reading.otel import batched_spans
from kvoffload.warmup.reading.roles import FieldRoles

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
_TEXT_FIELDS = (*CONTENT_FIELDS, *DATASET_FIELDS, "input", "instructions")
_OPTIONS = {*CHAT_OPTIONS, *TEXT_OPTIONS, "extra_body", "system", "instructions"}
_MAX_NESTING = 8  # of lists of prompts; the JSON parser's own limit depends on the version of Python
_NOT_TOKEN_IDS = "token ids must be a list of whole numbers"
_UNSUPPORTED = ("prompt_embeds", "multi_modal_data", "image", "images")


def prompts_of(record: object, where: str, roles: FieldRoles) -> Iterator[Prompt | Problem]:
    """Yield a record's prompts, of which most have one. No problem's message quotes a prompt or a salt."""
    try:
        yield from _prompts_within(record, None, where, roles, _MAX_NESTING)
    except RecursionError:
        yield Problem(where, "it is nested too deeply")


def _prompts_within(
    record: object, parent: LoggedRequest | None, where: str, roles: FieldRoles, levels: int
) -> Iterator[Prompt | Problem]:
    if not levels:
        raise RecursionError
    try:
        items = record if isinstance(record, list) and not _is_one_prompt(record) else batched_spans(record)
        if items is None:
            request = request_in(roles.apply(record), parent)
            if (items := _take_list(request)) is None:
                yield _accounted_prompt(request, where, roles)
                return
            parent = request
        for number, item in enumerate(items, 1):
            yield from _prompts_within(item, parent, f"{where} item {number}", roles, levels - 1)
    except NoRequest:
        return
    except Skip as skip:
        yield Skipped(where, str(skip), skip.reason)
    except InputError as error:
        yield Problem(where, str(error))


def _take_list(request: LoggedRequest) -> list[Any] | None:
    """Take out a list of several prompts, which share the record's other fields."""
    fields = request.fields
    if "prompt" in fields:
        is_list = isinstance(several := fields["prompt"], list) and several and not _is_one_prompt(several)
        return fields.pop("prompt") if is_list else None
    if name := next((name for name in COLLECTIONS if isinstance(fields.get(name), list)), None):
        is_alone = (fields.keys() - {"system"}).isdisjoint(_TEXT_FIELDS)
        if is_alone:
            fields["prompt"] = fields.pop(name)
            return _take_list(request)
    return None


def _accounted_prompt(request: LoggedRequest, where: str, roles: FieldRoles) -> Prompt:
    """Return a request's prompt, if the fields that went into it leave no text over."""
    fields, routed, own = request
    if routed == "chat" and "messages" in fields:
        fields.pop("system", None)  # that route has no such field
    if isinstance(fields.get("tools"), str):
        fields["tools"] = _tools(fields["tools"])
    if "messages" in fields and "prompt_token_ids" not in fields:
        fields["messages"] = decoded(fields["messages"], "messages")
    if fields.keys().isdisjoint(_TEXT_FIELDS) and (name := next((it for it in CONTENT_FIELDS if it in own), None)):
        raise InputError(f"its {name} is empty")
    dialect, given = dialect_of(fields, routed), set(fields)
    if (tenant := roles.name_of("cache_salt")) and "cache_salt" not in fields:
        raise InputError(f"it has no field {tenant}, and without its salt it would be shared with everyone")
    prompt = _take_in_dialect(fields, dialect, where) if dialect else _take_prompt(fields, where)
    # A server has the last word on a body that was sent to it, and ignores what its route does not know.
    if not (routed == prompt.api and has_user_turn(prompt)):
        # An empty field beside a list of messages is another row's column. Beside a lone system prompt, it is the turn.
        nulls = () if "messages" in given else set(own) - given - _OPTIONS
        if left := {it: fields.get(it) for it in own if (it in fields or it in nulls) and not is_never_prompt(it)}:
            require_all_text_read(prompt, left, roles)
    return prompt


def _is_one_prompt(items: list[Any]) -> bool:
    return bool(items) and (isinstance(items[0], int | float) or is_message(items[0]))


def _take_in_dialect(fields: Fields, dialect: Dialect, where: str) -> Prompt:
    """Keep a Messages or Responses body as it was written, for the server to translate."""
    if dialect == "responses":
        top, turns = fields.pop("instructions", None), responses_items(fields.pop("input", []))
    else:
        top, turns = fields.pop("system", None), chat_messages(fields.pop("messages", []), "messages")
    preamble = [checked_message({"role": PREAMBLE, "content": top}, 1)] if top else []
    if not (preamble or turns):
        raise InputError("it has no messages" if dialect == "messages" else "its input is empty")
    options = {name: fields[name] for name in _DIALECT_OPTIONS[dialect] if name in fields}
    if "tools" in options:
        options["tools"] = _tools(options["tools"])
    messages = preamble + turns
    return Prompt(
        messages=messages, dialect=dialect, options=options, awaits_turn=not turns, **labels_of(fields, where)
    )


def _take_prompt(fields: Fields, where: str) -> Prompt:
    """Return a completion or a chat, and remove from the fields those that hold its text."""
    if not fields.keys().isdisjoint(DATASET_FIELDS) and (fields.keys() - {"system"}).isdisjoint(CONTENT_FIELDS):
        fields["messages"] = take_dataset_messages(fields)
    if not has_content(fields):
        found = listed(name for name in fields if name != SEEN_BY_SERVER) or "nothing"
        raise InputError(
            f"it has no prompt, messages or prompt_token_ids, only {found}: "
            "say which field is which, as with --field NAME=user"
        )
    for name in _UNSUPPORTED:
        if fields.get(name):
            raise InputError(f"{name} cannot be read: give text, token ids, or messages with image_url parts")
    source = next(name for name in CONTENT_FIELDS if name in fields)
    content = fields.pop(source)
    if source in ("prompt_token_ids", "conversations"):
        content = decoded(content, source)
    if not content and isinstance(content, str | list):
        raise InputError(f"its {source} is empty")
    common = labels_of(fields, where)

    if source == "prompt_token_ids" or (source == "prompt" and _starts_with_number(content)):
        return Prompt(token_ids=_token_ids(content), **common)
    if source in ("prompt", "text", "system") and not (isinstance(content, str) or _is_chat(content)):
        raise InputError(f"its {source} must be text, not {kind_of(content)}")
    if source in ("prompt", "text") and isinstance(content, str):
        if not fields.get("system"):
            return Prompt(text=content, options=_options(fields, TEXT_OPTIONS), **common)
        content = [{"role": "user", "content": content}]

    messages = [] if source == "system" else chat_messages(content, source)
    has_system_turn = messages and messages[0]["role"] == "system"
    if system := content if source == "system" else None if has_system_turn else fields.pop("system", None):
        messages.insert(0, checked_message({"role": "system", "content": system}, 1))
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


def _options(fields: Fields, names: tuple[str, ...]) -> dict[str, Any]:
    options = {name: fields[name] for name in names if name in fields}
    if "tools" in options and (tools := _tools(options.pop("tools"))):  # ShareGPT lists bare functions
        options["tools"] = [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]
    return options


def _tools(given: object) -> list[dict[str, Any]]:
    tools = decoded(given or [], "tools") or []
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise InputError("its tools must be a list of objects")
    return tools
