"""Tries each operation on a shared tier, for `doctor`, and names the permission that is missing."""

import contextlib
import os
from collections.abc import Callable, Iterator

from kvoffload.errors import InputError
from kvoffload.inspection.doctor import Check
from kvoffload.tiers.admin import DeniedError, Operation, SharedError, Storage, names, open_storage

_CONTENT = b"kvoffload doctor"
_READ_ONLY = ", or set shared_mode=read_only"


def examine_shared(url: str, *, may_write: bool) -> list[Check]:
    """Check that a shared tier can be used. With `may_write`, one small object is created and deleted again."""
    try:
        storage = open_storage(url)
    except InputError as error:
        return [Check("shared", "failed", str(error), "correct it: engines refuse to start with it")]
    if url.startswith("file://") and not os.path.lexists(url.removeprefix("file://")):
        return [Check("shared", "warning", f"{url} does not exist", "mount it, or let the first engine create it")]
    try:
        return list(_checks(storage, url, may_write))
    except SharedError as error:
        return [Check("shared", "failed", f"{url}: {error}", "check the URL, the endpoint and the credentials")]


def _checks(storage: Storage, url: str, may_write: bool) -> Iterator[Check]:
    def attempt(operation: Operation, work: Callable[[], object]) -> Check:
        try:
            work()
        except SharedError as error:
            permission = storage.PERMISSIONS[operation]
            if isinstance(error, DeniedError):
                remedy = f"grant {permission}" + _READ_ONLY * (operation in ("create", "delete"))
            elif operation == "list":
                raise  # the tier is out of reach
            else:
                remedy = f"see the server's log, and check that it grants {permission}"
            return Check(f"shared_{operation}", "failed", f"cannot {operation} in {url}: {error}", remedy)
        return Check(f"shared_{operation}", "ok", f"can {operation} in {url}")

    probe, is_created = f"{names.INCOMING}/{os.urandom(16).hex()}", False
    # Only a listing tells a missing bucket from a missing object, so it goes first.
    yield attempt("list", lambda: [next(storage.list(it), None) for it in (names.TOMBSTONES, names.INCOMING)])
    if may_write:
        yield (created := attempt("create", lambda: storage.create(probe, _CONTENT)))
        is_created = created.status == "ok"
    yield attempt("read", lambda: storage.read(probe if is_created else names.PURGES, 0, len(_CONTENT)))
    with contextlib.suppress(SharedError):
        if is_created and storage.create(probe, _CONTENT):
            finding = "the server does not refuse to overwrite an object, so racing uploads cost some blocks"
            yield Check("shared_conditions", "warning", finding, "use a server that honours If-None-Match")
    if may_write:
        yield attempt("delete", lambda: storage.delete([probe]))
    with contextlib.suppress(SharedError):
        yield from (Check("shared_server", "warning", *hazard) for hazard in storage.hazards())
