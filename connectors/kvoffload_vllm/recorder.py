"""An ASGI middleware that keeps a sample of request bodies, for `kvoffload warm --budget` and `simulate`.

KVOFFLOAD_RECORD_DIR=/var/lib/requests vllm serve MODEL --middleware kvoffload_vllm.recorder.Recorder
"""

import logging
import random
from collections.abc import Awaitable, Callable, MutableMapping
from datetime import UTC, datetime
from typing import Any

from kvoffload.errors import InputError
from kvoffload.warmup.apis import ROUTES, api_of_route
from kvoffload.warmup.reading import MAX_RECORD_LENGTH
from kvoffload.warmup.recording import Options, RecordedRequest, RequestLog

Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]

_log = logging.getLogger("vllm.kvoffload")


class Recorder:
    """Records the requests that the server accepts. With bad options it says so, and only passes requests on."""

    def __init__(self, app: Callable[[Event, Receive, Send], Awaitable[None]], options: Options | None = None) -> None:
        self._app, self._random = app, random.Random()  # vLLM seeds the shared one
        self._requests: RequestLog | None = None
        try:
            self._requests = RequestLog(options or Options.from_environment(), _log)
        except InputError as error:
            _log.error("kvoffload records no requests: %s", error)

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        requests, api = self._requests, api_of_route(scope["path"]) if scope.get("method") == "POST" else None
        if requests and scope["type"] == "lifespan":
            send = _finishing_first(requests, send)
        elif requests and api and self._random.random() < requests.options.sample:
            receive, send = _watching(requests, f"/{ROUTES[api]}", receive, send)
        await self._app(scope, receive, send)


def _watching(requests: RequestLog, route: str, receive: Receive, send: Send) -> tuple[Receive, Send]:
    """Return channels that pass each event on at once, and queue the request's body when its answer begins."""
    chunks: list[bytes] = []
    size, at = 0, datetime.now(UTC)

    async def receiving() -> Event:
        nonlocal size
        event = await receive()
        size += len(chunk := event.get("body", b""))
        if size < MAX_RECORD_LENGTH:
            chunks.append(chunk)
        return event

    async def sending(event: Event) -> None:
        await send(event)
        if event["type"] == "http.response.start":
            # vLLM checks the API key further in, so only the status tells a client from a stranger.
            if event["status"] == 200 and size < MAX_RECORD_LENGTH:
                requests.add(RecordedRequest(route, b"".join(chunks), at))
            chunks.clear()

    return receiving, sending


def _finishing_first(requests: RequestLog, send: Send) -> Send:
    async def sending(event: Event) -> None:
        if event["type"].startswith("lifespan.shutdown"):
            await requests.finish()
        await send(event)

    return sending
