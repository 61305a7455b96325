"""The options and the report that export, import and the migrations share."""

import contextlib
import sys
from typing import Annotated

import msgspec
import typer

from kvoffload.cli import common
from kvoffload.maintenance.copy.report import REASONS, CopyReport
from kvoffload.units import format_size, parse_size

_PAST = {"export": "Exported", "import": "Imported", "rehome": "Rehomed"}

HottestOption = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Only this much KV: the pinned, then the most hit, then the most recent."),
]


def hottest_bytes(hottest: str | None) -> int | None:
    return None if hottest is None else parse_size(hottest)


def conclude(report: CopyReport, verb: str, *, dry_run: bool, as_json: bool, to_stderr: bool = False) -> None:
    """Prints the report, and exits with 1 if some of the work failed."""
    with contextlib.redirect_stdout(sys.stderr if to_stderr else sys.stdout):
        if as_json:
            common.print_json({"dry_run": dry_run, **msgspec.to_builtins(report)})
        else:
            _render(report, verb, dry_run)
    for problem in report.problems:
        common.print_error(problem)
    if report.is_partial:
        raise typer.Exit(common.EXIT_FAILED)


def _render(report: CopyReport, verb: str, dry_run: bool) -> None:
    def did(past: str, present: str) -> str:
        return f"Would {present}" if dry_run else past

    present = f"; {report.present:,} were already there" if report.present else ""
    print(f"{did(_PAST[verb], verb)} {common.counted(report.blocks, 'block')}, {format_size(report.bytes)}{present}.")
    if report.pins:
        print(f"{did('Carried', 'carry')} {common.counted(report.pins, 'pin')}.")
    if report.proof:
        share = report.proof.blocks / max(report.blocks + report.present, report.proof.blocks)
        print(f"Checked {share:.1%} against what the engine computed: {report.proof}.")
    if report.dropped:
        rows = [(reason, blocks, REASONS.get(reason, "")) for reason, blocks in report.dropped.items()]
        common.print_table(("dropped", "blocks", "why"), rows)
    if report.deleted_bytes:
        print(f"{did('Deleted', 'delete')} {format_size(report.deleted_bytes)} of the source.")
    if report.warm_file:
        print(
            f"{did('Wrote', 'write')} {common.counted(report.warm_requests, 'request')} with an adapter, a salt or "
            f"media to {common.plain(report.warm_file)}: pass it to `kvoffload warm`."
        )
    if report.origin and report.blocks and not dry_run:
        print(f"`kvoffload purge --origin {report.origin}` takes them out again.")
