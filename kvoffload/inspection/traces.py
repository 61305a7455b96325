"""Traffic for `simulate`: a trace of block ids, or a log of requests."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Annotated, NamedTuple

import msgspec
from blake3 import blake3

from kvoffload.errors import InputError
from kvoffload.keys import Lora, Namespace
from kvoffload.warmup.chains import chain_of
from kvoffload.warmup.engines import connector, encode_shared
from kvoffload.warmup.prompt import Encoded, Problem, Prompt
from kvoffload.warmup.reading import read_prompts
from kvoffload.warmup.reading.json_forms import Record, read_json
from kvoffload.warmup.reading.streams import READ_ERRORS, open_text

_TRACE_BLOCK_TOKENS = 512
_LOG_BLOCK_TOKENS = 16


class Request(NamedTuple):
    tokens: int
    hashes: tuple[bytes, ...]  # of its full blocks
    seconds: float | None = None  # when it came, if the trace says


class Traffic(NamedTuple):
    block_tokens: int
    requests: Iterator[Request | Problem]


class _TraceLine(msgspec.Struct):
    input_length: Annotated[int, msgspec.Meta(ge=0)]
    hash_ids: list[int | str]
    timestamp: object = None  # in milliseconds


@contextlib.contextmanager
def open_traffic(source: str, block_tokens: int | None, model: str | None) -> Iterator[Traffic]:
    """`model` gives the tokenizer, for a log that holds text."""
    name = "stdin" if source == "-" else source
    with _rereadable(source) as path, contextlib.ExitStack() as stack:
        try:
            head, text = ("", None) if os.path.isdir(path) else open_text(stack.enter_context(open(path, "rb")))
        except READ_ERRORS as error:
            raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None
        if text is not None and '"input_length"' in head and '"hash_ids"' in head:
            size = block_tokens or _TRACE_BLOCK_TOKENS
            yield Traffic(size, _read_trace(read_json(head, text, name), name, size))
        else:
            size = block_tokens or _LOG_BLOCK_TOKENS
            yield Traffic(size, _read_log(path, name, size, model))


@contextlib.contextmanager
def _rereadable(source: str) -> Iterator[str]:
    """Its form is told from its beginning, which a pipe gives only once."""
    if source != "-" and not os.path.exists(source):
        raise InputError(f"there is no trace or request log at {source}")
    if source != "-" and (os.path.isfile(source) or os.path.isdir(source)):
        yield source
        return
    with tempfile.NamedTemporaryFile(prefix="kvoffload-") as copy:
        with contextlib.nullcontext(sys.stdin.buffer) if source == "-" else open(source, "rb") as pipe:
            shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield copy.name


def _read_trace(records: Iterator[Record | Problem], name: str, block_tokens: int) -> Iterator[Request | Problem]:
    try:
        for record in records:
            if isinstance(record, Problem):
                yield record
                continue
            for value in record.value if isinstance(record.value, list) else [record.value]:
                try:
                    yield _traced(msgspec.convert(value, _TraceLine, strict=False), block_tokens)
                except ValueError as error:
                    yield Problem(record.where, f"it is no request of a trace: {error}")
    except READ_ERRORS as error:
        yield Problem(name, f"it cannot be read to its end: {error}")


def _traced(line: _TraceLine, block_tokens: int) -> Request:
    full, rest = divmod(line.input_length, block_tokens)
    if len(line.hash_ids) not in (full, full + bool(rest)):
        raise InputError(
            f"{len(line.hash_ids)} ids do not fit {line.input_length} tokens in blocks of {block_tokens} "
            "(see --block-tokens)"
        )
    hashes = [b""]
    for block_id in line.hash_ids[:full]:
        hashes.append(blake3(hashes[-1] + str(block_id).encode()).digest())
    at = line.timestamp
    seconds = at / 1000 if isinstance(at, int | float) and abs(at) < 2**63 else None
    return Request(line.input_length, tuple(hashes[1:]), seconds)


def _read_log(path: str, name: str, block_tokens: int, model: str | None) -> Iterator[Request | Problem]:
    namespace = Namespace(model or "", "00", block_tokens, (1,), "uint8")
    encode: Callable[[Prompt], Encoded] | None = None
    for item in read_prompts(path):
        where = item.where.replace(path, name, 1)
        if isinstance(item, Problem):
            yield Problem(where, item.cause)
            continue
        if item.token_ids is None and encode is None:
            if model is None:
                raise InputError(f"{where} is text, which needs a tokenizer: name the model with --model")
            encode = connector("transformers").encoder(model, (), namespace)
        try:
            encoded = encode_shared(encode, item) if encode else Encoded(item.token_ids or [])
        except InputError as error:
            yield Problem(where, str(error))
            continue
        # Requests for different models or adapters share nothing, whichever of the two the name stands for.
        served = item.adapter or item.model
        chain = chain_of(namespace, encoded, Lora(served, "00") if served else None, item.cache_salt)
        yield Request(len(encoded.tokens), chain.hashes)
