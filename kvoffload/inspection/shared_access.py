"""Tries each operation on a shared tier, for `doctor`, and names the permission that is missing."""

import contextlib
import itertools
import os
import shlex
from collections.abc import Callable, Iterator

from kvoffload.errors import InputError
from kvoffload.inspection.check import Check
from kvoffload.tiers.shared import controls, names
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.storage import DeniedError, Operation, SharedError, Storage

_CONTENT = b"kvoffload doctor"
_NAMES_SAMPLED = 10_000
_READ_ONLY = ", or set shared_mode=read_only"


def examine_shared(url: str, *, may_write: bool, has_key: bool) -> list[Check]:
    """Check that a shared tier can be used. With `may_write`, one small object is created and deleted again."""
    try:
        link = Link(url)
    except InputError as error:
        return [Check("shared", "failed", str(error), "correct it: engines refuse to start with it")]
    if url.startswith("file://") and not os.path.lexists(url.removeprefix("file://")):
        return [Check("shared", "warning", f"{url} does not exist", "mount it, or let the first engine create it")]
    try:
        with contextlib.closing(link):
            checks = list(_checks(link.storage, url, may_write))
            can_read = all(check.status == "ok" for check in checks if check.name in ("shared_list", "shared_read"))
            return [*checks, *(_control_checks(link, has_key) if can_read else ())]
    except SharedError as error:
        return [Check("shared", "failed", f"{url}: {error}", "check the URL, the endpoint and the credentials")]


def _control_checks(link: Link, has_key: bool) -> Iterator[Check]:
    found, option = controls.read(link), f"--shared {shlex.quote(link.url)}"
    if (mode := controls.value_of(found, controls.MODE)) != "on":
        yield Check("shared_mode", "warning", f"the fleet's mode is {mode}", f"kvoffload config {option} mode=on")
    if not controls.is_encrypted(found):
        if has_key and controls.ENCRYPTED in found:
            finding = "the tier is set to take plain KV from nodes without a key"
            yield Check("shared_encryption", "warning", finding, f"kvoffload config {option} encrypted=true")
        return
    if not has_key:
        finding = "the tier is encrypted and encryption_key_file is not set, so an engine here would save nothing"
        remedy = f"set it; or, to make the tier plain: kvoffload config {option} encrypted=false"
        yield Check("shared_encryption", "failed", finding, remedy)
    packs = (item.name for item in itertools.islice(link.list(names.PACKS), _NAMES_SAMPLED))
    if any(name.endswith(".pack") and (parsed := names.parse(name)) and not parsed.key_id for name in packs):
        remedy = f"kvoffload migrate encrypt {option} converts it, and kvoffload verify --repair {option} deletes it"
        yield Check("shared_plain", "failed", "the tier is encrypted, and holds plain KV", remedy)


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
