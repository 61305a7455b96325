"""Has a Valkey or Redis server keep what it was just sent through a crash, by the means that its operator chose."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from kvoffload.tiers.shared.storage import DeniedError, SharedError
from kvoffload.tiers.shared.valkey_client import Client, UnknownCommandError, info_fields

PERMISSIONS = "+wait +waitaof +config|get +bgsave +bgrewriteaof"
_WAIT_MS = "5000"  # within the limit of one request
_LONGEST_JOB_SECONDS = 1800.0
_JOBS = ("rdb_bgsave_in_progress", "aof_rewrite_in_progress", "aof_rewrite_scheduled")

_Call = Callable[..., Any]


def persist(client: Client) -> None:
    """Wait for each primary's replicas, and for its append-only file or a snapshot.

    A server that has persistence turned off is not made to write KV to its disk. It restarts empty, which nodes notice.
    """
    try:
        for call in client.primaries():
            with contextlib.suppress(UnknownCommandError):  # a managed server may offer no more
                _reach_replicas(call)
            with contextlib.suppress(UnknownCommandError):
                _reach_disk(call)
    except SharedError as error:
        remedy = f"grant {PERMISSIONS}, and " if isinstance(error, DeniedError) else ""
        raise SharedError(
            f"the change holds, but a crash of the server could undo it, since {error}: {remedy}run the command again"
        ) from None


def _reach_replicas(call: _Call) -> None:
    replicas = int(info_fields(call("INFO", "replication")).get("connected_slaves", 0))
    if replicas and call("WAIT", str(replicas), _WAIT_MS) < replicas:
        raise SharedError("a replica does not confirm it")


def _reach_disk(call: _Call) -> None:
    if _persistence(call).get("aof_enabled") == "1":
        with contextlib.suppress(UnknownCommandError):
            if _setting(call, "appendfsync") != b"no" and call("WAITAOF", "1", "0", _WAIT_MS)[0]:
                return
        _run_job(call, "BGREWRITEAOF", "aof_last_bgrewrite_status")
    elif _setting(call, "save"):
        _run_job(call, "BGSAVE", "rdb_last_bgsave_status")


def _run_job(call: _Call, command: str, status: str) -> None:
    """A job that is under way began too early to count."""
    _await_jobs(call)
    try:
        call(command)
    except (DeniedError, UnknownCommandError):
        raise
    except SharedError:  # unless the server has begun one by itself just now, which will do
        if not _is_busy(call):
            raise
    _await_jobs(call)
    if _persistence(call).get(status) != "ok":
        raise SharedError(f"its {command} failed (see its log)")


def _await_jobs(call: _Call) -> None:
    deadline = time.monotonic() + _LONGEST_JOB_SECONDS
    while _is_busy(call):
        if time.monotonic() > deadline:
            raise SharedError("it takes too long to write its data")
        time.sleep(0.05)


def _is_busy(call: _Call) -> bool:
    return "1" in map(_persistence(call).get, _JOBS)


def _persistence(call: _Call) -> dict[str, str]:
    return info_fields(call("INFO", "persistence"))


def _setting(call: _Call, name: str) -> bytes:
    return bytes(call("CONFIG", "GET", name).get(name.encode(), b""))
