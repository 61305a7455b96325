"""The rows of a Parquet file as records."""

from collections.abc import Iterator
from typing import Any

import msgspec

from kvoffload.errors import InputError
from kvoffload.units import MIB
from kvoffload.warmup.prompt import Problem
from kvoffload.warmup.reading.json_forms import Record
from kvoffload.warmup.reading.streams import MAX_RECORD_LENGTH, TOO_LONG

_BATCH_ROWS = 32
_SCHEMA_FIELDS = ("parameters", "input_schema")
_MERGED_TOOLS = "Parquet has merged its tools' schemas, so their fields and order are lost: store tools as JSON text"


def read_parquet(path: str, name: str) -> Iterator[Record | Problem]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ModuleNotFoundError:
        raise InputError("reading Parquet needs pyarrow: pip install 'kvoffload[parquet]'") from None
    try:
        with open(path, "rb") as file:
            batches = pyarrow.parquet.ParquetFile(file, buffer_size=MIB, pre_buffer=False).iter_batches(_BATCH_ROWS)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            for number, row in enumerate(rows, 1):
                yield _record(f"{name} row {number}", row)
    except (pyarrow.ArrowException, ValueError, OverflowError, KeyError) as error:
        raise InputError(f"it is not a whole Parquet file: {error}") from None


def _record(where: str, row: dict[str, Any]) -> Record | Problem:
    if len(msgspec.json.encode(row, enc_hook=str)) > MAX_RECORD_LENGTH:
        return Problem(where, TOO_LONG)
    try:
        # A null cell stays, since an empty prompt column must not pass for none.
        return Record(where, dict.fromkeys(row) | _without_nulls(row, in_tools=False, in_schema=False))
    except InputError as error:
        return Problem(where, str(error))


def _without_nulls(value: Any, in_tools: bool, in_schema: bool) -> Any:
    """Drop the nulls by which a column gives each of its objects the keys of all. A template would render them."""
    if isinstance(value, list):
        return [_without_nulls(item, in_tools, in_schema) for item in value]
    if not isinstance(value, dict):
        return value
    if in_schema and None in value.values():
        raise InputError(_MERGED_TOOLS)
    return {
        key: _without_nulls(item, in_tools or key == "tools", in_schema or (in_tools and key in _SCHEMA_FIELDS))
        for key, item in value.items()
        if item is not None
    }
