"""`kvoffload verify`."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from kvoffload.cli import common
from kvoffload.settings import parse_share
from kvoffload.units import format_size

if TYPE_CHECKING:
    from kvoffload.maintenance.checking import Findings

_Progress = Callable[[int, int], None]


class _Outcome(NamedTuple):
    findings: Findings
    is_repaired: bool
    option: str  # by which a command names the tier
    base: str  # of the findings' paths
    is_encrypted: bool


def verify(
    store: common.StoreOption = None,
    shared: common.SharedOption = None,
    sample: Annotated[str, typer.Option(metavar="SHARE", help="Read only this share of the packs, such as 5%.")] = "1",
    repair: Annotated[bool, typer.Option("--repair", help="Drop what is damaged and rebuild the index.")] = False,
    dry_run: common.DryRunOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Check every checksum, and the index against the packs. Exits with 1 if damage remains or a drive is away.

    The blocks of an encrypted pack are checked only if encryption_key_file holds its key. In an encrypted
    shared tier, a plain pack counts as damage.

    \b
    Example:
      kvoffload verify --store /var/cache/kv --sample 5%
    """
    share, repairs = parse_share(sample), repair and not dry_run
    with common.progress("Verifying") as progress:
        if shared is None:
            outcome = _in_store(store, share, repairs, progress)
        else:
            outcome = _in_shared_tier(shared, store, share, repairs, progress)
    if as_json:
        common.print_json({"dry_run": dry_run, **_as_json(outcome)})
    else:
        _render(outcome)
    if (outcome.findings.damage and not outcome.is_repaired) or outcome.findings.away_drives:
        raise typer.Exit(common.EXIT_FAILED)


def _in_store(store: str | None, share: float, repairs: bool, progress: _Progress) -> _Outcome:
    from kvoffload.maintenance import verify as checks

    with common.opened(store) as catalog:
        findings = checks.verify(catalog, share, progress)
    if repairs:
        with common.opened(store, writable=True) as catalog:
            checks.repair(catalog, findings)
    option = f"--store {shlex.quote(str(catalog.layout.root))}"
    return _Outcome(findings, repairs and not catalog.stuck_bytes, option, "", catalog.layout.is_encrypted())


def _in_shared_tier(url: str, store: str | None, share: float, repairs: bool, progress: _Progress) -> _Outcome:
    from kvoffload.cli import shared_tier
    from kvoffload.maintenance.shared import verify as checks
    from kvoffload.tiers.shared.storage import ROOT

    keyring = shared_tier.keyring()
    with shared_tier.connected(url, store) as link:
        findings = checks.verify(link, keyring, share, progress)
        if repairs:
            checks.repair(link, findings)
    return _Outcome(
        findings,
        repairs,
        f"--shared {shlex.quote(link.url)}",
        f"{link.url}/{ROOT}/",
        bool(keyring or findings.unchecked),
    )


def _as_json(outcome: _Outcome) -> dict[str, object]:
    findings, is_repaired, _, base, _ = outcome
    return {
        "packs": findings.packs,
        "packs_read": findings.packs_read,
        "blocks_read": findings.blocks_read,
        "bytes_read": findings.bytes_read,
        "damage": [{"path": f"{base}{damage.path}", "problem": damage.problem} for damage in findings.damage],
        "leftovers": [{"path": f"{base}{it.path}", "bytes": it.size} for it in findings.leftovers if not it.damage],
        "unchecked": dict(findings.unchecked),
        "plain_packs": findings.plain_packs,
        "away_drives": list(findings.away_drives),
        "repaired": is_repaired,
    }


def _render(outcome: _Outcome) -> None:
    findings, is_repaired, option, base, _ = outcome
    print(
        f"Read {findings.packs_read:,} of {findings.packs:,} packs: "
        f"{common.counted(findings.blocks_read, 'block')}, {format_size(findings.bytes_read)}."
    )
    for key_id, packs in findings.unchecked.items():
        print(
            f"Not checked: the blocks and the authenticity of {common.counted(packs, 'pack')} under key {key_id}. "
            "Only the headers' checksums and the lengths were: encryption_key_file must hold that key."
        )
    for why in findings.away_drives.values():
        print(common.plain(f"Not checked: {why}. Its packs are kept, and miss until it returns."))
    if findings.plain_packs and outcome.is_encrypted:
        print(f"Not encrypted, and never served with a key: {common.counted(findings.plain_packs, 'pack')}.")
        if not is_repaired:
            print(common.plain(f"If you vouch for them, keep them with: kvoffload migrate encrypt {option}"))
    for damage in findings.damage:
        print(common.plain(f"Damaged: {base}{damage.path}: {damage.problem}"))
    if harmless := [found.size for found in findings.leftovers if not found.damage]:
        kind, command = ("Purged but not deleted", "verify --repair") if base else ("Harmless leftovers", "gc")
        fate = "removed" if is_repaired else f"`kvoffload {command}` removes them"
        print(f"{kind}: {common.counted(len(harmless), 'file')}, {format_size(sum(harmless))}; {fate}.")
    if not findings.damage:
        print("No damage found.")
    elif is_repaired:
        print("Dropped what was damaged." if base else "Dropped what was damaged, and the index matches the packs.")
    else:
        print(common.plain(f"Damaged blocks are never served. To drop them: kvoffload verify --repair {option}"))
