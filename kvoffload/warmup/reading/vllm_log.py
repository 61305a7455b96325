"""The request bodies in what `vllm serve --enable-log-requests` prints."""

import contextlib
import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import IO, Any

from kvoffload.errors import InputError
from kvoffload.warmup.apis import ROUTES
from kvoffload.warmup.engines import is_warmup
from kvoffload.warmup.prompt import Problem
from kvoffload.warmup.reading.json_forms import Record, json_value
from kvoffload.warmup.reading.streams import TOO_LONG, bounded_lines

# What comes before the level is the process, and whatever kubectl, Docker or journald adds.
_START = (
    r"[^\n\"{]{0,300}?\b(?:DEBUG|INFO|WARNING|ERROR)\S* \S*(?P<stamp>\d\d-\d\d \d\d:\d\d:\d\d)\S* \S*\[[^\]\n]+\]\S* "
)
_LINE = re.compile(f"^{_START}", re.MULTILINE)
_BODY = re.compile(f"{_START}Request (?P<id>\\S+) JSON body: ")
_NO_ID = "N/A"  # of /tokenize and /detokenize, which compute nothing
_NO_BODIES = (
    "it is a vLLM log with no request bodies, which need --enable-log-requests and VLLM_LOGGING_LEVEL=DEBUG, and "
    "which older releases do not log: record requests with kvoffload's middleware instead"
)


def is_vllm_log(head: str, from_first_line: bool) -> bool:
    return bool(_LINE.match(head.lstrip()) if from_first_line else _LINE.search(head))


def read_vllm_log(text: IO[str], name: str) -> Iterator[Record | Problem]:
    """Yield the logged bodies. The token ids that are logged too lack their salt, so they are never read."""
    has_bodies = False
    for number, line in enumerate(bounded_lines(text), 1):
        if line is None:
            yield Problem(f"{name}:{number}", TOO_LONG)
        elif (found := _BODY.match(line)) and found["id"] != _NO_ID:
            has_bodies = True
            try:
                body = json_value(line[found.end() :])
            except InputError as error:
                yield Problem(f"{name}:{number}", f"{error} (vLLM cuts a body at --max-log-len)")
                continue
            if not (isinstance(body, dict) and is_warmup(body.get("kv_transfer_params"))):
                yield Record(
                    f"{name}:{number}",
                    {"time": _moment(found["stamp"]), "url": _route(found["id"], body), "body": body},
                )
    if not has_bodies:
        raise InputError(_NO_BODIES)


def _moment(stamp: str) -> float | None:
    """Return the latest moment that a line's stamp, which has neither year nor zone, can mean in local time."""
    latest = datetime.now() + timedelta(days=1)  # the server's zone may be ahead
    for year in (latest.year, latest.year - 1):
        with contextlib.suppress(ValueError):
            if (moment := datetime.fromisoformat(f"{year}-{stamp}")) <= latest:
                return moment.timestamp()
    return None


def _route(request_id: str, body: Any) -> str:
    """Tell the route, which is not logged. A Messages request is logged as the chat that vLLM made of it."""
    names = body if isinstance(body, dict) else ()
    if "encoding_format" in names or "dimensions" in names:
        return "v1/embeddings"
    if "input" in names:
        return ROUTES["responses"] if request_id.startswith("resp") or "request_id" in names else "v1/embeddings"
    return ROUTES["chat"] if "messages" in names else ROUTES["completions"] if "prompt" in names else "other"
