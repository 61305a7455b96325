"""`kvoffload migrate encrypt` and `kvoffload migrate rekey`."""

import typer

from kvoffload.cli import common
from kvoffload.units import format_size

_WHY = {
    "plain": "are plain, and stay: if you vouch for them, run `kvoffload migrate encrypt`",
    "unknown_key": "are under a key that the file does not hold, and stay",
    "drive_away": "lie on a drive that is away or read-only, and stay: run this again when it has returned",
    "purged": "are purged, and go",
    "damaged": "are damaged, and lose their blocks from the first bad one on",
}


def encrypt(
    store: common.StoreOption = None,
    shared: common.SharedOption = None,
    dry_run: common.DryRunOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Encrypt plain packs under the first key of encryption_key_file. Run it again to resume.

    By running it you vouch for them, since whoever could write there could have forged them. It also does what
    rekey does.

    \b
    Example:
      KVOFFLOAD_ENCRYPTION_KEY_FILE=/etc/kv/keys kvoffload migrate encrypt --store /var/cache/kv
    """
    _convert(store, shared, trusts_plain=True, dry_run=dry_run, as_json=as_json)


def rekey(
    store: common.StoreOption = None,
    shared: common.SharedOption = None,
    dry_run: common.DryRunOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Move packs from the older keys of encryption_key_file to its first. Run it again to resume.

    \b
    Example:
      KVOFFLOAD_ENCRYPTION_KEY_FILE=/etc/kv/keys kvoffload migrate rekey --store /var/cache/kv
    """
    _convert(store, shared, trusts_plain=False, dry_run=dry_run, as_json=as_json)


def _convert(store: str | None, shared: str | None, *, trusts_plain: bool, dry_run: bool, as_json: bool) -> None:
    if shared is None:
        from kvoffload.maintenance.encrypting import convert

        with common.opened(store, writable=not dry_run) as catalog, common.progress("Encrypting") as progress:
            report = convert(catalog, trusts_plain=trusts_plain, progress=progress)
    else:
        from kvoffload.cli import shared_tier
        from kvoffload.maintenance.shared import encrypting

        keyring = shared_tier.keyring()
        with shared_tier.connected(shared, store) as link, common.progress("Encrypting") as progress:
            report = encrypting.convert(link, keyring, trusts_plain=trusts_plain, dry_run=dry_run, progress=progress)
    if as_json:
        common.print_json(
            {"dry_run": dry_run, **vars(report), "skipped": {**report.skipped}, "dropped": {**report.dropped}}
        )
    else:
        done = f"{common.counted(report.packs, 'pack')}, {format_size(report.bytes)}, under key {report.key_id}"
        present = f"; {report.present:,} were under it already" if report.present else ""
        print(f"{'Would encrypt' if dry_run else 'Encrypted'} {done}{present}.")
        for reason, packs in (report.skipped + report.dropped).items():
            print(f"  {packs:,} {_WHY[reason]}")
    if report.dropped["damaged"]:
        raise typer.Exit(common.EXIT_FAILED)
