"""A prompt as it was read, and what can be said of it without a tokenizer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from kvoffload.keys import Media
from kvoffload.warmup.apis import PREAMBLE, TEXT_PARTS, Api, Dialect, Message

# Two ways to go on that no tokenizer begins alike, and that a template which trims its text keeps.
_CONTINUATIONS = ("a", "\n0")
_NOT_MEDIA = (
    *TEXT_PARTS,
    *("refusal", "thinking", "redacted_thinking", "reasoning_text"),
    *("tool_use", "tool_result", "tool_reference", "tool_addition", "tool_removal"),
)


class Prompt(msgspec.Struct, frozen=True, kw_only=True):
    """One request's input, as it was read. Exactly one of `text`, `messages` and `token_ids` is set."""

    where: str = "the prompt"  # such as "log.jsonl:12"
    text: str | None = None
    messages: list[Message] | None = None
    token_ids: list[int] | None = None
    dialect: Dialect | None = None  # the API of `messages`, unless they are a chat
    model: str | None = None  # as in a request: the name of the base model or of an adapter
    adapter: str | None = None
    cache_salt: str | None = None
    extra_key: str | None = None  # only SGLang keys by it
    sent_at: float | None = None  # in seconds since 1970, if a log says
    may_save: bool = True  # false if the request was sent with "kvoffload" set to "off" or "read_only"
    salt_is_known: bool = False  # the server itself logged it, so if it has no salt, none was sent
    options: dict[str, Any] = {}  # other fields of the request that change its tokens, such as tools
    awaits_turn: bool = False  # only the start of later conversations, as a lone system prompt is
    is_cut: bool = False  # its last text breaks off, and later prompts go on from there

    @property
    def api(self) -> Api:
        return self.dialect or ("completions" if self.messages is None else "chat")

    @property
    def has_media(self) -> bool:
        return any(map(_holds_media, self.messages or ()))

    def examples(self) -> list["Prompt"]:
        """Return complete prompts whose common tokens are this one's: itself, or two that go on differently."""
        if self.token_ids is not None or not (self.awaits_turn or self.is_cut):
            return [self]
        return [self._continued(continuation) for continuation in _CONTINUATIONS]

    def body(self) -> dict[str, Any]:
        """Return the fields of a request to its API that decide its tokens."""
        if self.messages is None:
            return {"prompt": self.text if self.token_ids is None else self.token_ids, **self.options}
        top, turns = ("instructions", "input") if self.dialect == "responses" else ("system", "messages")
        if self.dialect and self.messages[0].get("role") == PREAMBLE:
            return {top: self.messages[0]["content"], turns: self.messages[1:], **self.options}
        return {turns: self.messages, **self.options}

    def __repr__(self) -> str:
        return f"Prompt({self.where!r})"  # neither its text nor its salt belongs in a log

    def _continued(self, text: str) -> "Prompt":
        if self.messages is None:
            return replace(self, text=f"{self.text}{text}", is_cut=False)
        messages = list(self.messages)
        if self.is_cut:
            content = messages[-1].get("content") or ""
            if isinstance(content, str):
                content += text
            elif content[-1].get("type") in TEXT_PARTS:
                content = [*content[:-1], {**content[-1], "text": content[-1]["text"] + text}]
            else:
                content = [*content, {"type": "input_text" if self.dialect == "responses" else "text", "text": text}]
            messages[-1] = {**messages[-1], "content": content}
        if self.awaits_turn:
            messages.append({"role": "user", "content": text})
        return replace(self, messages=messages, awaits_turn=False, is_cut=False)


class Problem(msgspec.Struct, frozen=True):
    """A line or a file that gave no prompt, or a prompt that was not warmed."""

    where: str
    cause: str

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}"


class FileProblem(Problem, frozen=True):
    """A problem of a whole file or folder, and not of one line."""


class Skipped(Problem, frozen=True):
    """A valid request that holds no prompt that could be sent again."""

    reason: str


class Encoded(NamedTuple):
    """A prompt as an engine's scheduler gets it."""

    tokens: list[int]
    media: tuple[Media, ...] = ()
    extra_key: str | None = None


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return how many leading items two sequences of one type share."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def is_history(message: Message) -> bool:
    """Whether a user speaks after this message and before the model does."""
    return message.get("role") in (PREAMBLE, "system", "developer", "assistant") and not message.get("tool_calls")


def is_media(part: dict[str, Any]) -> bool:
    return part.get("type") not in _NOT_MEDIA


def _holds_media(item: dict[str, Any]) -> bool:
    """Whether a message has a part that is media, also within the result of a tool."""
    parts = item.get("content") or item.get("output")
    return isinstance(parts, list) and any(
        isinstance(part, dict) and (is_media(part) or _holds_media(part)) for part in parts
    )
