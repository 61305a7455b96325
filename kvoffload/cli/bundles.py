"""`kvoffload export` and `kvoffload import`."""

import contextlib
import sys
from pathlib import Path
from typing import IO, Annotated

import typer

from kvoffload.cli import common, copying
from kvoffload.errors import InputError
from kvoffload.maintenance.selection import select_namespaces


def export(
    file: Annotated[str, typer.Argument(metavar="FILE", help="The bundle to write, or - for standard output.")],
    store: common.StoreOption = None,
    namespace: Annotated[list[str] | None, typer.Option(metavar="ID", help="Only this namespace.")] = None,
    model: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this model's namespaces.")] = None,
    hottest: copying.HottestOption = None,
    dry_run: common.DryRunOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Write checked KV and its pins to a bundle for an image or another node. Guard it as you do the store.

    \b
    Example:
      kvoffload export --store /var/cache/kv --hottest 20GiB - | ssh new kvoffload import --store /var/cache/kv -
    """
    from kvoffload.maintenance.bundling import export_bundle, written_whole

    size, is_piped = copying.hottest_bytes(hottest), file == "-" and not dry_run
    if is_piped and sys.stdout.isatty():
        raise InputError("a bundle is not for a terminal: name a file, or redirect standard output")
    with common.opened(store) as catalog, contextlib.ExitStack() as stack:
        chosen = select_namespaces(catalog, namespace or (), model or ()) if namespace or model else None
        stream = None if dry_run else sys.stdout.buffer if is_piped else stack.enter_context(written_whole(Path(file)))
        progress = stack.enter_context(common.progress("Exporting"))
        report = export_bundle(catalog, stream, namespace_ids=chosen, hottest=size, progress=progress)
    copying.conclude(report, "export", dry_run=dry_run, as_json=as_json, to_stderr=is_piped or file == "/dev/stdout")


def import_(
    file: Annotated[str, typer.Argument(metavar="FILE", help="The bundle to read, or - for standard input.")],
    store: common.StoreOption = None,
    trust_source: Annotated[
        bool,
        typer.Option("--trust-source", help="Vouch for a plain bundle, which an encrypted store refuses otherwise."),
    ] = False,
    dry_run: common.DryRunOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Add a bundle to a store, which is made if it is missing. A bad bundle changes nothing.

    Nothing is evicted: if the store has no room for all of it, the hottest blocks are taken.

    \b
    Example:
      kvoffload import --store /var/cache/kv hot.kvb
    """
    from kvoffload.cli.pin import warn_of_large_pins
    from kvoffload.maintenance.bundling import import_bundle

    root, name = common.store_path(store), "standard input" if file == "-" else file
    with _reading(file) as stream, common.progress("Importing") as progress:
        report = import_bundle(root, stream, name, trusts_plain=trust_source, dry_run=dry_run, progress=progress)
    if report.pins and not dry_run:
        with common.opened(store) as catalog:
            warn_of_large_pins(catalog)
    copying.conclude(report, "import", dry_run=dry_run, as_json=as_json)


def _reading(file: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    if file == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("no bundle is on standard input: name a file, or redirect it")
        return contextlib.nullcontext(sys.stdin.buffer)
    try:
        return open(file, "rb")
    except IsADirectoryError:
        raise InputError(f"{file} is a folder, not a bundle: for another cache, see `kvoffload migrate scan`") from None
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
