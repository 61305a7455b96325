"""`kvoffload verify`."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from kvoffload.cli import common
from kvoffload.settings import parse_share
from kvoffload.units import format_size

if TYPE_CHECKING:
    from kvoffload.maintenance.verify import Findings


def verify(
    store: common.StoreOption = None,
    shared: common.SharedOption = None,
    sample: Annotated[str, typer.Option(metavar="SHARE", help="Read only this share of the packs, such as 5%.")] = "1",
    repair: Annotated[bool, typer.Option("--repair", help="Drop what is damaged and rebuild the index.")] = False,
    dry_run: common.DryRunOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Check every checksum, and the index against the packs. Exits with 1 if damage remains.

    \b
    Example:
      kvoffload verify --store /var/cache/kv --sample 5%
    """
    from kvoffload.maintenance import verify as checks

    share, repairs = parse_share(sample), repair and not dry_run
    if shared is not None:
        from kvoffload.cli import shared_tier

        shared_tier.verify(shared, store, share, repairs=repairs, dry_run=dry_run, as_json=as_json)
        return
    with common.opened(store) as catalog, common.progress("Verifying") as progress:
        findings = checks.verify(catalog, share, progress)
    is_repaired = False
    if repairs:
        with common.opened(store, writable=True) as catalog:
            checks.repair(catalog, findings)
            is_repaired = not catalog.stuck_bytes
    if as_json:
        common.print_json({"dry_run": dry_run, **_as_json(findings, is_repaired)})
    else:
        _render(findings, is_repaired, str(catalog.layout.root))
    if findings.damage and not is_repaired:
        raise typer.Exit(common.EXIT_FAILED)


def _as_json(findings: Findings, is_repaired: bool) -> dict[str, object]:
    return {
        "packs": findings.packs,
        "packs_read": findings.packs_read,
        "blocks_read": findings.blocks_read,
        "bytes_read": findings.bytes_read,
        "damage": [{"path": damage.path, "problem": damage.problem} for damage in findings.damage],
        "leftovers": [{"path": found.path, "bytes": found.size} for found in findings.leftovers if not found.damage],
        "repaired": is_repaired,
    }


def _render(findings: Findings, is_repaired: bool, root: str) -> None:
    print(
        f"Read {findings.packs_read:,} of {findings.packs:,} packs: "
        f"{common.counted(findings.blocks_read, 'block')}, {format_size(findings.bytes_read)}."
    )
    for damage in findings.damage:
        print(common.plain(f"Damaged: {damage.path}: {damage.problem}"))
    if harmless := [found.size for found in findings.leftovers if not found.damage]:
        fate = "removed" if is_repaired else "`kvoffload gc` removes them"
        print(f"Harmless leftovers: {common.counted(len(harmless), 'file')}, {format_size(sum(harmless))}; {fate}.")
    if not findings.damage:
        print("No damage found.")
    elif is_repaired:
        print("Dropped what was damaged, and the index matches the packs.")
    else:
        print(
            common.plain(
                f"Damaged blocks are never served. To drop them: kvoffload verify --repair --store {shlex.quote(root)}"
            )
        )
