"""`kvoffload pin` and `kvoffload unpin`."""

import contextlib
import time
from collections.abc import Sequence
from typing import Annotated

import typer

from kvoffload.cli import common, prompts
from kvoffload.errors import InputError
from kvoffload.inspection import listing, tree
from kvoffload.inspection.locating import is_stored, pins_for
from kvoffload.inspection.stats import lasting_settings, pinned_bytes
from kvoffload.keys.hashing import HASH_BYTES
from kvoffload.maintenance.selection import by_short_id
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.records import Pin, pin_seconds
from kvoffload.units import format_size


@prompts.takes_options
def pin(
    request: prompts.RequestOptions,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="ID|FILE", help="Prefixes from ls, or files of prompts.")
    ] = None,
    label: Annotated[str, typer.Option(metavar="TEXT", help="A note that ls shows.")] = "",
    duration: Annotated[
        str | None, typer.Option("--for", metavar="TIME", help="Let the pins expire after this long, such as 2h.")
    ] = None,
    store: common.StoreOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Keep a prefix from eviction and expiry, whether or not it is stored yet.

    Without --namespace or --model, it is pinned in each namespace that holds some of it, or in the only one there is.

    \b
    Example:
      kvoffload pin system-prompt.json --store /var/cache/kv --label "support bot"
    """
    ids, files = prompts.ids_and_files(words)
    seconds = pin_seconds(duration)
    label = label.encode(errors="replace").decode()
    with common.opened(store, writable=True) as catalog, contextlib.ExitStack() as stack:
        chosen, given, chains = request.namespaces(catalog), request.read(files), request.chains(catalog, stack)
        if not (ids or given):
            raise InputError("say what to pin: the id of a prefix, a file, --prompt or --tokens")
        with common.progress("Looking"):
            pins = [found for prompt in given for found in pins_for(catalog, chains, prompt, chosen, label)]
            for node in (node for name in ids for node in tree.find(catalog, name, listing.Filter(chosen))):
                pins.append(Pin(node.header.namespace, node.hashes(), label, time.time_ns()))
        if (hint := chains.template_hint(given)) and not all(is_stored(catalog, each) for each in pins):
            common.print_error(f"not all of this is stored yet.{hint}")
        catalog.layout.make_folder(catalog.layout.pins)
        pins = [catalog.records.pins.keep(each, seconds) for each in pins]
        _render("Pinned", pins, as_json)
        warn_of_large_pins(catalog)


def warn_of_large_pins(catalog: Catalog) -> None:
    if (size := pinned_bytes(catalog)) > (limit := lasting_settings(catalog).disk_size) // 2:
        common.print_error(f"pins now claim {format_size(size)} of the store's {format_size(limit)}")


@prompts.takes_options
def unpin(
    request: prompts.RequestOptions,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="ID|FILE", help="Pins or their prefixes, or files of prompts.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every pin, or all of --namespace and --model.")] = False,
    store: common.StoreOption = None,
    dry_run: common.DryRunOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Remove pins. Their blocks stay until they are evicted like any other.

    \b
    Example:
      kvoffload unpin 3fa2c1 --store /var/cache/kv
    """
    ids, files = prompts.ids_and_files(words)
    with common.opened(store, writable=not dry_run) as catalog, contextlib.ExitStack() as stack:
        chosen, given, chains = request.namespaces(catalog), request.read(files), request.chains(catalog, stack)
        if bool(ids or given) == everything or (everything and (request.adapter or request.salt or request.salt_file)):
            raise InputError("say what to unpin: either ids and prompts, or --all with at most --namespace or --model")
        held = [each for each in catalog.records.pins.all().values() if not chosen or each.namespace in chosen]
        pins = list(held) if everything else []
        names = [(name, each) for each in held for name in (each.id, each.hashes[-HASH_BYTES:].hex())]
        for wanted in (by_short_id(short_id, (name for name, _ in names), "pin") for short_id in ids):
            pins += [each for name, each in names if name == wanted]
        for prompt in given:
            possible = pins_for(catalog, chains, prompt, {each.namespace for each in held}, "") if held else []
            if not (found := [each for each in held if each.id in {other.id for other in possible}]):
                hint = chains.template_hint([prompt])
                raise InputError(f"{prompt.where} is not pinned: kvoffload ls pins lists what is.{hint}")
            pins += found
        for each in () if dry_run else pins:
            catalog.records.pins.remove(each.id)
    _render("Would unpin" if dry_run else "Unpinned", pins, as_json, dry_run=dry_run)


def _render(verb: str, pins: Sequence[Pin], as_json: bool, **fields: bool) -> None:
    rows = [listing.pin_row(each) for each in {each.id: each for each in pins}.values()]
    if as_json:
        common.print_json({**fields, "pins": rows})
        return
    for row in rows:
        blocks = common.counted(row.blocks, "block")
        until = f" until {common.format_time(row.expires_at)}" if row.expires_at and verb == "Pinned" else ""
        print(f"{verb} {blocks} in namespace {common.short(row.namespace)}{until} (pin {common.short(row.id)}).")
    if not rows:
        print("There are no such pins.")
