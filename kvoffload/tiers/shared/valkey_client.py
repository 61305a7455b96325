"""A connection to a Valkey or Redis server or cluster, with its credentials from the environment."""

import contextlib
import functools
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import glide_sync as glide
from glide_shared.protobuf.command_request_pb2 import RequestType

from kvoffload.errors import InputError
from kvoffload.tiers.shared.certificates import read_pem
from kvoffload.tiers.shared.storage import DeniedError, SharedError

Command = Sequence[str | bytes | memoryview]

_CONNECT_MS, _REQUEST_MS = 2_000, 10_000
_KEYS_PER_SCAN = 1000
_BAD_LOGIN = "the server does not accept the credentials: check VALKEY_USERNAME and VALKEY_PASSWORD"
_REPLICA = "the server is a replica: name its primary"
_NO_CONNECTION = {
    False: "no connection was made: check the host and the port, and write valkeys:// if the server speaks TLS",
    True: "no TLS connection was made: check the host, the port, VALKEY_CA_BUNDLE and VALKEY_CLIENT_CERT",
}
# By a piece of the client's message, which may quote a command's arguments and is never passed on.
_CAUSES = {
    "noauth": _BAD_LOGIN,
    "wrongpass": _BAD_LOGIN,
    "authentication": _BAD_LOGIN,
    "read only replica": _REPLICA,
    "lookup address": "the host's name does not resolve",
    "clusterdown": "the cluster is down",
    "timed out": "the request timed out",
}
_DENIED = re.compile(r"noperm|no permissions")
_DENIED_COMMAND = re.compile(r"to run the '([a-z|]{1,32})' command")


class NoSuchKeyError(SharedError):
    """A key that was to be renamed is gone."""


class OutOfMemoryError(SharedError):
    """The server is full, and evicts nothing."""


class UnknownCommandError(SharedError):
    """The server lacks the command, as an old or a managed one may."""


class Client:
    """A client of one server or a cluster. It connects with the first request, and asks the server which it is."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        assert parts.hostname and parts.port
        username, password = (_variable(name) for name in ("USERNAME", "PASSWORD"))
        if username and not password:
            raise InputError("VALKEY_USERNAME is set, but VALKEY_PASSWORD is not")
        self._options: dict[str, Any] = {
            "addresses": [glide.NodeAddress(parts.hostname, parts.port)],
            "use_tls": parts.scheme == "valkeys",
            "credentials": glide.ServerCredentials(password, username) if password else None,
            "request_timeout": _REQUEST_MS,
        }
        self._advanced: dict[str, Any] = {"connection_timeout": _CONNECT_MS}
        if parts.scheme == "valkeys":
            authorities, certificate, key = (
                read_pem(f"VALKEY_{it}") for it in ("CA_BUNDLE", "CLIENT_CERT", "CLIENT_KEY")
            )
            if bool(certificate) != bool(key):
                raise InputError("set both VALKEY_CLIENT_CERT and VALKEY_CLIENT_KEY, or neither")
            self._advanced["tls_config"] = glide.TlsAdvancedConfiguration(None, authorities, certificate, key)
        self._connected: Any = None
        self._connecting = threading.Lock()
        glide.Logger.init(glide.LogLevel.OFF)  # it would write to standard output

    def call(self, *command: str | bytes) -> Any:
        with _explained():
            return self._client().custom_command(list(command))

    def read_fields(self, key: str, rooms: Mapping[str, memoryview]) -> list[int]:
        """Read a hash's fields into the memory beside them, and return their lengths. A missing one has none."""
        with _explained():
            # This saves a copy under the GIL. The client's public methods take buffers for strings alone.
            lengths = self._client()._execute_command(
                RequestType.HMGet, [key, *rooms], response_buffers=[*rooms.values()]
            )
            return [int(length or 0) for length in lengths]

    def pipeline(self, commands: Sequence[Command], *, is_atomic: bool = False) -> list[Any]:
        """Return each command's reply. The keys of an atomic one must share a hash tag."""
        with _explained():
            client = self._client()
            batch = (glide.ClusterBatch if isinstance(client, glide.GlideClusterClient) else glide.Batch)(is_atomic)
            for command in commands:
                batch.custom_command(list(command))
            return list(client.exec(batch, raise_on_error=True)) if commands else []

    def scan(self, pattern: str) -> Iterator[list[bytes]]:
        """Yield the matching keys of all primaries, page by page. A key may come twice."""
        with _explained():
            client = self._client()
            is_cluster = isinstance(client, glide.GlideClusterClient)
            cursor: Any = glide.ClusterScanCursor() if is_cluster else b"0"  # type: ignore[no-untyped-call]
            while True:
                cursor, keys = client.scan(cursor, pattern, _KEYS_PER_SCAN)
                yield keys
                if cursor.is_finished() if is_cluster else cursor == b"0":
                    return

    def info(self, section: str) -> list[dict[str, str]]:
        """Return a section of INFO from each primary."""
        return [info_fields(call("INFO", section)) for call in self.primaries()]

    def primaries(self) -> list[Callable[..., Any]]:
        """Return, for each primary, a function that sends it a command."""

        def call(route: Mapping[str, Any], *command: str) -> Any:
            with _explained():
                return self._client().custom_command(list(command), **route)

        with _explained():
            if not isinstance(self._client(), glide.GlideClusterClient):
                return [functools.partial(call, {})]
        addresses = call({"route": glide.AllPrimaries()}, "INFO", "cluster")
        places = (address.decode().rpartition(":") for address in addresses)
        return [functools.partial(call, {"route": glide.ByAddressRoute(host, int(port))}) for host, _, port in places]

    def _client(self) -> Any:
        with self._connecting:
            if self._connected is None:
                self._connected = self._connect()
                # Closing frees what a request on another thread may be using, so it waits until none can be.
                weakref.finalize(self, self._connected.close).atexit = False
            return self._connected

    def _connect(self) -> Any:
        alone = glide.GlideClientConfiguration(
            **self._options, advanced_config=glide.AdvancedGlideClientConfiguration(**self._advanced)
        )
        cluster = glide.GlideClusterClientConfiguration(
            **self._options, advanced_config=glide.AdvancedGlideClusterClientConfiguration(**self._advanced)
        )
        try:
            with contextlib.ExitStack() as stack:
                client = stack.enter_context(contextlib.closing(_created(glide.GlideClient, alone)))
                if info_fields(client.custom_command(["INFO", "cluster"])).get("cluster_enabled") != "1":
                    stack.pop_all()
                    return client
        except glide.ClosingError as error:
            if "timed out" in str(error):  # which is all that it says of a closed port or a failed handshake
                raise SharedError(_NO_CONNECTION[self._options["use_tls"]]) from None
            if "No primary" not in str(error):
                raise
            with contextlib.suppress(glide.ClosingError):  # a replica will do as the way into a cluster
                return _created(glide.GlideClusterClient, cluster)
            raise SharedError(_REPLICA) from None
        return _created(glide.GlideClusterClient, cluster)


def _created(kind: Any, configuration: Any) -> Any:
    try:
        return kind.create(configuration)
    finally:
        # Every forked child makes the client again from this, even one that failed, and must not wait to connect.
        configuration.lazy_connect = True


def _variable(name: str) -> str | None:
    return os.environ.get(f"VALKEY_{name}") or os.environ.get(f"REDIS_{name}") or None


def info_fields(info: bytes) -> dict[str, str]:
    return dict(re.findall(r"^(\w+):(\S*)", info.decode(errors="replace"), re.MULTILINE))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except glide.GlideError as error:
        text = str(error).lower()
        if "no such key" in text:
            raise NoSuchKeyError("a key is gone") from None
        if "unknown command" in text:
            raise UnknownCommandError("the server lacks a command that is needed") from None
        if "maxmemory" in text:
            raise OutOfMemoryError("the server is out of memory, and its maxmemory-policy frees none") from None
        if _DENIED.search(text):
            command = _DENIED_COMMAND.search(text)
            raise DeniedError(f"the server's ACL denies {command[1].upper() if command else 'these keys'}") from None
        known = (cause for sign, cause in _CAUSES.items() if sign in text)
        raise SharedError(next(known, f"the request failed ({type(error).__name__})")) from None
