"""Traces with one request a record and an id for each of its blocks, as Mooncake and Qwen Bailian publish them."""

from collections.abc import Iterator
from typing import Annotated

import msgspec

from kvoffload.errors import InputError
from kvoffload.inspection.traffic import TRACE_BLOCK_TOKENS, TracedRequest, Traffic, chained_ids
from kvoffload.warmup.prompt import Problem
from kvoffload.warmup.reading import FieldRoles
from kvoffload.warmup.reading.fields import Fields, fields_of
from kvoffload.warmup.reading.json_forms import Record
from kvoffload.warmup.reading.labels import Seconds, epoch_seconds, number

_BAILIAN_BLOCK_TOKENS = 16
_BAILIAN_FIELD = "parent_chat_id"


class _TraceLine(msgspec.Struct):
    input_length: Annotated[int, msgspec.Meta(ge=0)]
    hash_ids: list[int | str]


class _UnknownUnit(Exception):
    """A timestamp that may as well be in seconds as in milliseconds."""


def read_block_trace(
    records: Iterator[Record | Problem], head: str, block_tokens: int | None, roles: FieldRoles, needs_times: bool
) -> Traffic:
    """A timestamp in an unknown unit raises `InputError` if the caller `needs_times`, and is otherwise left out."""
    is_bailian = f'"{_BAILIAN_FIELD}"' in head
    size = block_tokens or (_BAILIAN_BLOCK_TOKENS if is_bailian else TRACE_BLOCK_TOKENS)

    def traced(record: Record) -> TracedRequest | Problem:
        try:
            fields = fields_of(roles.apply(record.value))
            line = msgspec.convert(fields, _TraceLine, strict=False)
            hashes = chained_ids(line.hash_ids, line.input_length, size)
        except ValueError as error:
            return Problem(record.where, f"it is no request of a trace: {error}")
        try:
            return TracedRequest(line.input_length, hashes, _seconds(fields, is_bailian))
        except _UnknownUnit:
            if needs_times:
                raise InputError(
                    f"{record.where}: its timestamp of {fields['timestamp']} may be in seconds: "
                    "pass --field timestamp=seconds or --field timestamp=milliseconds"
                ) from None
            return TracedRequest(line.input_length, hashes)

    return Traffic(size, (record if isinstance(record, Problem) else traced(record) for record in records))


def _seconds(fields: Fields, is_bailian: bool) -> float | None:
    if isinstance(named := fields.get("time"), Seconds):
        return float(named)
    if (count := number(fields.get("timestamp"))) is None:
        return epoch_seconds(fields.get("timestamp"))
    if is_bailian:
        return count
    # Mooncake's are whole milliseconds. A fraction is not, and nor are today's seconds since 1970.
    if (moment := epoch_seconds(count)) == count or (moment is None and not count.is_integer()):
        raise _UnknownUnit
    return count / 1000 if moment is None else moment
