"""Dynamo's request trace, in which the event of a request's end has a hash for each block of its prompt."""

import array
import itertools
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import msgspec

from kvoffload.errors import InputError
from kvoffload.inspection.traffic import TRACE_BLOCK_TOKENS, TracedRequest, Traffic, chained_ids
from kvoffload.warmup.prompt import Problem
from kvoffload.warmup.reading.envelopes import DYNAMO_SCHEMA, dynamo_event
from kvoffload.warmup.reading.json_forms import Record


class _Replay(msgspec.Struct):
    trace_block_size: Annotated[int, msgspec.Meta(ge=1)]
    input_length: Annotated[int, msgspec.Meta(ge=0)]
    input_sequence_hashes: list[int]


class _EndedRequest(msgspec.Struct):
    replay: _Replay
    request_received_ms: Annotated[float, msgspec.Meta(ge=0, le=2**53)]
    model: str | None = None


class _Arrival(NamedTuple):
    seconds: float
    where: str
    model: str
    tokens: int
    ids: "array.array[int]"  # eight bytes a block, since the whole trace is held to be sorted


def read_dynamo_trace(records: Iterator[Record | Problem], block_tokens: int | None) -> Traffic:
    """Give the requests in the order in which they came. Dynamo writes them in the order in which they ended."""
    problems, arrivals = [], []
    for record in records:
        if isinstance(record, Problem):
            problems.append(record)
            continue
        try:
            if not isinstance(record.value, dict) or (event := dynamo_event(record.value)) is None:
                raise InputError(f"its schema is not {DYNAMO_SCHEMA}")
            if event.get("event_type") != "request_end":
                continue
            request = msgspec.convert(event.get("request"), _EndedRequest, strict=False)
            if (size := request.replay.trace_block_size) != (block_tokens := block_tokens or size):
                raise InputError(f"its blocks have {size} tokens, and not {block_tokens}")
            seconds, ids = request.request_received_ms / 1000, array.array("Q", request.replay.input_sequence_hashes)
            arrivals.append(_Arrival(seconds, record.where, request.model or "", request.replay.input_length, ids))
        except (ValueError, OverflowError) as error:
            problems.append(Problem(record.where, f"it is no request of Dynamo's trace: {error}"))
    arrivals.sort(key=lambda arrival: arrival.seconds)
    size = block_tokens or TRACE_BLOCK_TOKENS
    return Traffic(size, itertools.chain(problems, (_traced(arrival, size) for arrival in arrivals)))


def _traced(arrival: _Arrival, block_tokens: int) -> TracedRequest | Problem:
    try:  # the hashes cover tokens alone, and different models share no KV
        hashes = chained_ids(arrival.ids, arrival.tokens, block_tokens, repr(arrival.model).encode())
    except InputError as error:
        return Problem(arrival.where, str(error))
    return TracedRequest(arrival.tokens, hashes, arrival.seconds)
