"""HTTP for a server that may be starting, busy or restarting."""

import contextlib
import email.utils
import ipaddress
import json
import os
import random
import time
from collections.abc import Callable
from typing import Any

import httpx
import msgspec

from kvoffload.errors import InputError
from kvoffload.warmup.clock import Clock
from kvoffload.warmup.engines import EngineError

KEY_VARIABLES = ("VLLM_API_KEY", "OPENAI_API_KEY")
ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.25

_REPLY_SECONDS = 600.0
_CONNECT_SECONDS = 10.0
_BUSY = (429, 503)
_PASSING = (408, 500, 502, 504, *_BUSY)


class Refused(InputError):
    def __init__(self, status: int, cause: str) -> None:
        super().__init__(f"the server answered {status}: {cause}")
        self.status = status


class Client:
    """Calls a server, and retries while it is down or busy for up to `timeout` seconds. `watch` may raise meanwhile."""

    def __init__(
        self,
        url: str,
        key: str | None,
        clock: Clock,
        timeout: float,
        *,
        socket: str | None = None,
        watch: Callable[[], None] = lambda: None,
    ) -> None:
        root = _root_url(url)
        self._name = "the engine" if socket else f"the server at {root.scheme}://{root.netloc.decode()}{root.path}"
        self._secrets, self._clock, self._timeout, self._watch = [key, root.password], clock, timeout, watch
        self._resume_at = 0.0
        self._http = httpx.Client(
            base_url=root,
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            transport=httpx.HTTPTransport(uds=socket) if socket else None,
            limits=httpx.Limits(max_connections=None),
            trust_env=not _is_loopback(root.host),  # a proxy cannot reach this pod's own engine
        )

    def close(self) -> None:
        self._http.close()

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Return the reply's JSON. Raises `InputError` if this request fails, and `EngineError` if any would."""
        began, failures = time.monotonic(), 0
        while True:
            while (held := self._resume_at - time.monotonic()) > 0:
                self._clock.sleep(held)
            self._watch()
            asked, is_down = None, body is None
            try:
                response = self._send(path, body)
            except httpx.RequestError as error:
                is_down |= isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                cause = self._redacted(str(error) or type(error).__name__, body)
                failure = InputError(f"the request failed: {cause}")
            else:
                if response.is_success:
                    return self._parsed(response)
                failure = self._refusal(response, body)
                if response.status_code not in _PASSING:
                    raise failure
                asked = _retry_after(response.headers.get("Retry-After"))
            self._clock.left(0)
            failures += not is_down and asked is None
            pause = FIRST_PAUSE_SECONDS * 2 ** max(0, failures - 1) * random.uniform(1, 1.5)
            if failures >= ATTEMPTS:
                raise failure
            if (is_down or asked is not None) and time.monotonic() + (asked or 0) - began > self._timeout:
                raise EngineError(f"{self._name} was not ready within {self._timeout:g} s; {failure}")
            # A busy server is speaking to all of our threads.
            self._resume_at = max(self._resume_at, time.monotonic() + (asked or 0))
            self._clock.sleep(pause)

    def _send(self, path: str, body: dict[str, Any] | None) -> httpx.Response:
        reply_seconds = _REPLY_SECONDS if body else _CONNECT_SECONDS
        timeout = httpx.Timeout(self._clock.left(reply_seconds), connect=self._clock.left(_CONNECT_SECONDS))
        if body is None:
            return self._http.get(path, timeout=timeout)
        try:
            content = msgspec.json.encode(body)
        except (TypeError, UnicodeError) as error:
            raise InputError(f"it cannot be sent as JSON: {type(error).__name__}") from None
        return self._http.post(path, content=content, timeout=timeout)

    def _parsed(self, response: httpx.Response) -> Any:
        with contextlib.suppress(ValueError):
            match response.json():
                case dict(reply) | [dict(reply)]:  # a completion's /render gives a list, with one for each prompt
                    return reply
        raise EngineError(f"{self._name} does not answer in JSON, so it is not an OpenAI-compatible server")

    def _refusal(self, response: httpx.Response, body: dict[str, Any] | None) -> Refused:
        if response.status_code == 401 or (response.status_code == 403 and body is None):
            remedy = "the key in" if self._secrets[0] else "a request without a key: set"
            raise EngineError(f"{self._name} refused {remedy} {' or '.join(KEY_VARIABLES)} ({response.status_code})")
        cause = response.text or response.reason_phrase
        with contextlib.suppress(ValueError, LookupError, TypeError):
            cause = str(response.json()["error"]["message"])
        return Refused(response.status_code, self._redacted(cause, body))

    def _redacted(self, text: str, body: dict[str, Any] | None) -> str:
        """Return a message without the key and the salt, since a server may quote the request back."""
        for secret in filter(None, [*self._secrets, *map((body or {}).get, ("cache_salt", "extra_key"))]):
            for spelling in (secret, json.dumps(secret)[1:-1], repr(secret)[1:-1]):
                text = text.replace(spelling, "***")
        return " ".join(text.split())[:300]


def key_from_environment() -> str | None:
    for variable in KEY_VARIABLES:
        if key := os.environ.get(variable, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError(f"{variable} holds characters that an HTTP header cannot")
            return key
    return None


def _root_url(url: str) -> httpx.URL:
    """Return a server's root, from a URL in the forms that people give OpenAI clients, with or without /v1."""
    with contextlib.suppress(httpx.InvalidURL, UnicodeError):
        parsed = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16:
            path = parsed.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
            return parsed.copy_with(path=f"{path}/", query=None, fragment=None)
    raise InputError("the server must be a URL such as http://localhost:8000")


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _retry_after(header: str | None) -> float | None:
    """Return the seconds that a Retry-After header asks for, as a number or a date."""
    with contextlib.suppress(TypeError, ValueError):
        return max(0.0, float(header or ""))
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return max(0.0, email.utils.parsedate_to_datetime(header or "").timestamp() - time.time())
    return None
