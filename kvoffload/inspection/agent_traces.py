"""Traces of agents: one record a conversation, whose block ids may mean nothing outside it."""

import heapq
import itertools
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from kvoffload.errors import InputError
from kvoffload.inspection.traffic import TRACE_BLOCK_TOKENS, TracedRequest, Traffic, chained_ids
from kvoffload.warmup.prompt import Problem
from kvoffload.warmup.reading.json_forms import Record


class _Turn(msgspec.Struct):
    """A request of an agent, or a subagent with requests of its own."""

    t: float = 0.0  # seconds into the conversation
    tokens: Annotated[int, msgspec.Meta(ge=0)] | None = msgspec.field(default=None, name="in")
    hash_ids: list[int | str] = []
    model: str = ""
    requests: "list[_Turn] | None" = None


class _Conversation(msgspec.Struct):
    requests: list[_Turn]
    block_size: Annotated[int, msgspec.Meta(ge=1)]
    hash_id_scope: Literal["local", "global"] = "local"


def read_agent_trace(records: Iterator[Record | Problem], block_tokens: int | None) -> Traffic:
    """Let all conversations begin at once, and give their requests in order of time."""
    problems, timelines = [], []
    for number, record in enumerate(records):
        if isinstance(record, Problem):
            problems.append(record)
            continue
        try:
            conversation = msgspec.convert(record.value, _Conversation, strict=False)
            if (size := conversation.block_size) != (block_tokens := block_tokens or size):
                raise InputError(f"its blocks have {size} tokens, and not {block_tokens}")
            scope = number if conversation.hash_id_scope == "local" else None
            timelines.append(_timeline(conversation, scope, record.where))
        except (ValueError, RecursionError) as error:
            problems.append(Problem(record.where, f"it is no conversation of a trace: {error}"))
    merged = (item for _, item in heapq.merge(*timelines, key=lambda timed: timed[0]))
    return Traffic(block_tokens or TRACE_BLOCK_TOKENS, itertools.chain(problems, merged))


def _timeline(
    conversation: _Conversation, scope: int | None, where: str
) -> Iterator[tuple[float, TracedRequest | Problem]]:
    """Yield a conversation's requests with their times. Equal ids mean equal blocks only in one scope and model."""
    for at, turn in sorted(_timed(conversation.requests, 0.0), key=lambda timed: timed[0]):
        tokens = len(turn.hash_ids) * conversation.block_size if turn.tokens is None else turn.tokens
        try:
            hashes = chained_ids(turn.hash_ids, tokens, conversation.block_size, repr((scope, turn.model)).encode())
            yield at, TracedRequest(tokens, hashes, at)
        except InputError as error:
            yield at, Problem(f"{where} at {at:g} s", str(error))


def _timed(turns: list[_Turn], began: float) -> Iterator[tuple[float, _Turn]]:
    """Yield the requests of an agent and its subagents. Times before a subagent's start count from that start."""
    offset = began if any(turn.t < began for turn in turns) else 0.0
    for turn in turns:
        yield from [(offset + turn.t, turn)] if turn.requests is None else _timed(turn.requests, offset + turn.t)
