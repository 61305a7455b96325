"""A prompt as it was read, and what can be said of it without a tokenizer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from kvoffload.keys import Media

Message = dict[str, Any]

# Two ways to go on that no tokenizer begins alike, and that a template which trims its text keeps.
_CONTINUATIONS = ("a", "\n0")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")


class Prompt(msgspec.Struct, frozen=True, kw_only=True):
    """Exactly one of `text`, `messages` and `token_ids` is set."""

    where: str = "the prompt"  # such as "log.jsonl:12"
    text: str | None = None
    messages: list[Message] | None = None
    token_ids: list[int] | None = None
    model: str | None = None  # as in a request: the name of the base model or of an adapter
    adapter: str | None = None
    cache_salt: str | None = None
    extra_key: str | None = None  # only SGLang keys by it
    options: dict[str, Any] = {}  # other fields of the request that change its tokens, such as tools
    awaits_turn: bool = False  # only the start of later conversations, as a lone system prompt is
    is_cut: bool = False  # its last text breaks off, and later prompts go on from there

    @property
    def has_media(self) -> bool:
        contents = (message.get("content") for message in self.messages or ())
        return any(_is_media(part) for content in contents if isinstance(content, list) for part in content)

    def examples(self) -> list["Prompt"]:
        """Complete prompts whose common tokens are this one's: itself, or two that go on differently."""
        if self.token_ids is not None or not (self.awaits_turn or self.is_cut):
            return [self]
        return [self._continued(continuation) for continuation in _CONTINUATIONS]

    def body(self) -> dict[str, Any]:
        """The fields of an OpenAI request that decide its tokens."""
        if self.messages is not None:
            return {"messages": self.messages, **self.options}
        return {"prompt": self.text if self.token_ids is None else self.token_ids, **self.options}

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
            elif content[-1].get("type") == "text":
                content = [*content[:-1], {**content[-1], "text": content[-1]["text"] + text}]
            else:
                content = [*content, {"type": "text", "text": text}]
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
    """Of a whole file or folder, and not of one line."""


class Encoded(NamedTuple):
    """A prompt as an engine's scheduler gets it."""

    tokens: list[int]
    media: tuple[Media, ...] = ()
    extra_key: str | None = None


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many leading items two sequences of one type share."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def _is_media(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") not in _TEXT_PARTS
