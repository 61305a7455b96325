"""`kvoffload doctor`."""

from typing import Annotated

import typer

from kvoffload import settings
from kvoffload.cli import common
from kvoffload.cli.selectors import places
from kvoffload.inspection.check import Check
from kvoffload.inspection.doctor import examine
from kvoffload.inspection.service_checks import examine_services

_BEFORE_THE_TIER = ("store", "permissions", "settings")  # if one fails, the store cannot say which tier it has


def doctor(
    store: common.StoreOption = None,
    shared: common.SharedOption = None,
    model: Annotated[
        str | None, typer.Option(help="A model in the store, a model's folder, or a downloaded Hugging Face id.")
    ] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Check a store, or an empty folder meant for one: filesystem, permissions, space, speed, engine and service.

    To measure the disk it writes up to 256 MiB to a temporary file on each drive. On the shared tier it tries to
    list, create, read and delete, and names the missing permission. It exits with 1 if a check fails.

    \b
    Example:
      kvoffload doctor --store /var/cache/kv --model /models/llama-8b
    """
    given = settings.environment_values() | settings.parse_values({"store": store, "shared": shared})
    checks = []
    if has_folder := "store" in given or "shared" not in given:
        with common.progress("Measuring the disk"):
            checks += examine(common.store_path(store), model)
    if not any(check.name in _BEFORE_THE_TIER and check.status == "failed" for check in checks):
        checks += examine_services(common.store_path(store)) if has_folder else ()
        checks += _shared_checks(store, shared)
    has_failed = any(check.status == "failed" for check in checks)
    if as_json:
        common.print_json({"ok": not has_failed, "checks": checks})
    else:
        rows: list[tuple[str, str, str]] = []
        for check in checks:
            rows.append((check.name, check.status, check.finding))
            if check.remedy:
                rows.append(("", "", f"remedy: {check.remedy}"))
        common.print_table(("check", "status", "finding"), rows)
    if has_failed:
        raise typer.Exit(common.EXIT_FAILED)


def _shared_checks(store: str | None, shared: str | None) -> list[Check]:
    if (url := places(store, shared)[1]) is None:
        return []
    from kvoffload.inspection.shared_access import examine_shared

    values = settings.resolve({"store": store})
    with common.progress("Trying the shared tier"):
        may_write = values.mode == values.shared_mode == "on"
        return examine_shared(url, may_write=may_write, has_key=values.encryption_key_file is not None)
