"""Reads traffic for `simulate`: a trace of block ids, a trace of agents, or a log of requests."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from kvoffload.errors import InputError
from kvoffload.inspection.agent_traces import read_agent_trace
from kvoffload.inspection.block_traces import read_block_trace
from kvoffload.inspection.dynamo_traces import read_dynamo_trace
from kvoffload.inspection.traffic import TracedRequest, Traffic
from kvoffload.keys import Lora, Namespace
from kvoffload.warmup.apis import Message
from kvoffload.warmup.approximation import approximate_chat
from kvoffload.warmup.chains import chain_of
from kvoffload.warmup.engines import encode_shared
from kvoffload.warmup.prompt import Encoded, Problem, Prompt
from kvoffload.warmup.reading import read_prompts
from kvoffload.warmup.reading.envelopes import DYNAMO_SCHEMA
from kvoffload.warmup.reading.json_forms import Record, read_json
from kvoffload.warmup.reading.roles import NO_ROLES, FieldRoles
from kvoffload.warmup.reading.sources import files_of
from kvoffload.warmup.reading.streams import READ_ERRORS, open_binary, open_text
from kvoffload.warmup.tokenizing import local_encoder

_LOG_BLOCK_TOKENS = 16


@contextlib.contextmanager
def open_traffic(
    source: str,
    block_tokens: int | None,
    model: str | None,
    chat_template: Path | None = None,
    roles: FieldRoles = NO_ROLES,
    *,
    needs_times: bool = False,
) -> Iterator[Traffic]:
    """Yield the requests in a file or a folder. A log that holds text needs the tokenizer of a `model`."""
    name = "stdin" if source == "-" else source
    with _rereadable(source) as path:
        head = _head(path)
        if (
            roles.name_of("hash_ids")
            or roles.name_of("input_length")
            or ('"input_length"' in head and '"hash_ids"' in head)
        ):
            yield read_block_trace(_records(path, name), head, block_tokens, roles, needs_times)
        elif '"requests"' in head and '"hash_ids"' in head:
            yield read_agent_trace(_records(path, name), block_tokens)
        elif f'"{DYNAMO_SCHEMA}"' in head and '"request_end"' in head:
            yield read_dynamo_trace(_records(path, name), block_tokens)
        else:
            size = block_tokens or _LOG_BLOCK_TOKENS
            yield Traffic(size, _read_log(read_prompts(path, roles), path, name, size, model, chat_template))


@contextlib.contextmanager
def _rereadable(source: str) -> Iterator[str]:
    """Yield a path that can be read twice: a file's form is told from its beginning, which a pipe gives only once."""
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


def _head(path: str) -> str:
    """Return the beginning of a file, or of a folder's first. Whoever then reads it reports what is wrong with it."""
    with contextlib.suppress(*READ_ERRORS), open_binary(str(next(files_of(path), ""))) as file:
        return open_text(file)[0]
    return ""


def _records(path: str, name: str) -> Iterator[Record | Problem]:
    for file in files_of(path):
        if isinstance(file, Problem):
            yield file
            continue
        shown = file.replace(path, name, 1)
        try:
            with open_binary(file) as binary:
                for record in read_json(*open_text(binary), shown):
                    if isinstance(record, Record) and isinstance(record.value, list):
                        yield from (Record(record.where, value) for value in record.value)
                    else:
                        yield record
        except READ_ERRORS as error:
            yield Problem(shown, f"it cannot be read to its end: {error}")


def _read_log(
    items: Iterator[Prompt | Problem],
    path: str,
    name: str,
    block_tokens: int,
    model: str | None,
    chat_template: Path | None,
) -> Iterator[TracedRequest | Problem]:
    namespace = Namespace(model or "", "00", block_tokens, (1,), "uint8")
    encode: Callable[[Prompt], Encoded] | None = None
    for item in items:
        where = item.where.replace(path, name, 1)
        if isinstance(item, Problem):
            yield replace(item, where=where)
            continue
        if item.token_ids is None and encode is None:
            if model is None:
                raise InputError(f"{where} is text, which needs a tokenizer: name the model with --model")
            encode = local_encoder(model, chat_template)
        try:
            encoded = encode_shared(encode, _for_template(item)) if encode else Encoded(item.token_ids or [])
        except InputError as error:
            yield Problem(where, str(error))
            continue
        # Requests for different models or adapters share nothing, whichever of the two the name stands for.
        served = item.adapter or item.model
        chain = chain_of(namespace, encoded, Lora(served, "00") if served else None, item.cache_salt)
        yield TracedRequest(len(encoded.tokens), chain.hashes, item.sent_at)


def _for_template(prompt: Prompt) -> Prompt:
    """Return a prompt as a server hands it to a chat template: plain texts, and the arguments of calls parsed."""
    chat = approximate_chat(prompt)
    return replace(chat, messages=chat.messages and list(map(_with_parsed_calls, chat.messages)))


def _with_parsed_calls(message: Message) -> Message:
    def parsed(call: Any) -> Any:
        try:
            return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
        except (ValueError, TypeError, KeyError):
            return call

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(parsed, calls))} if isinstance(calls, list) else message
