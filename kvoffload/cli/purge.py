"""`kvoffload purge`."""

import contextlib
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from kvoffload.cli import common, prompts, purge_scope, selectors
from kvoffload.cli.common import counted
from kvoffload.errors import InputError
from kvoffload.inspection.locating import roots_of
from kvoffload.inspection.stats import model_of
from kvoffload.maintenance.purge import Match
from kvoffload.maintenance.selection import select_namespaces
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.live import all_usage
from kvoffload.tiers.records import PurgeField
from kvoffload.units import format_size, parse_duration
from kvoffload.warmup.chains import Chains
from kvoffload.warmup.prompt import Prompt

_MOST_NAMED = 5
_BY_PROMPT = (
    "A purge by prompt takes every prompt that begins with the same first block, such as all that share a system "
    "prompt. It reaches a salted copy only if it is given that salt."
)


@prompts.takes_options
def purge(
    options: prompts.PromptOptions,
    files: prompts.FilesArgument = None,
    store: common.StoreOption = None,
    shared: common.SharedOption = None,
    salt: selectors.SaltsOption = None,
    salt_file: selectors.SaltFileOption = None,
    tenant: selectors.TenantsOption = None,
    adapter: selectors.AdaptersOption = None,
    model: selectors.ModelsOption = None,
    namespace: selectors.NamespacesOption = None,
    origin: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="What import, rehome or bundle wrote, and all on top of it."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    status: Annotated[
        bool, typer.Option("--status", help="Show which nodes have applied the purges. Exits with 1 unless all have.")
    ] = False,
    wait: Annotated[str | None, typer.Option(metavar="TIME", help="With --status, wait this long for them.")] = None,
    forget: Annotated[
        list[str] | None, typer.Option(metavar="NODE", help="With --status, drop a node whose disk is gone.")
    ] = None,
    dry_run: common.DryRunOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Delete KV for good, pinned or not. Running engines neither load it nor save it again.

    Options of different kinds narrow the selection, and repeating one widens it. A prompt selects all that shares its
    first block. Later requests may store anew. If the store has a shared tier, the purge reaches that and every node.
    vLLM drops it from its own prefix cache within a second, and requests under way finish on what they hold.

    \b
    Example:
      kvoffload purge --store /var/cache/kv --salt-file departed.txt --yes
    """
    if status:
        if any((files, salt, salt_file, tenant, adapter, model, namespace, origin, options.prompt, options.tokens)):
            raise InputError("--status purges nothing, so it takes no selection")
        if forget and dry_run:
            raise InputError("--forget has no dry run")
        from kvoffload.cli import purge_status

        purge_status.show(store, shared, parse_duration(wait or 0), forget or (), as_json)
        return
    if wait or forget:
        raise InputError("--wait and --forget go with --status")
    needs_packs = any((tenant, files, options.prompt, options.tokens))
    with purge_scope.opened(store, shared, writable=not dry_run, needs_packs=needs_packs) as scope:
        catalog = scope.known
        salts, given = selectors.read_salts(salt, salt_file), options.read(files)
        unknown = scope.undescribed() if model or namespace else set()
        if doubt := _doubt_about(unknown) if model else None:
            common.print_error(doubt)
        choices: dict[PurgeField, list[str]] = {
            "tenant": selectors.tenant_ids(catalog, salts, tenant),
            "adapter": selectors.header_labels("--adapter", adapter),
            "namespace": sorted(select_namespaces(catalog, namespace or (), model or (), unknown)),
            "origin": selectors.header_labels("--origin", origin),
        }
        roots: list[list[str]] = []
        if given:
            if tenant:
                raise InputError("a tenant's prompt can be found only with its salt: give --salt in place of --tenant")
            with contextlib.ExitStack() as stack:
                chains = options.chains(catalog, stack)
                roots = roots_of(catalog, chains, given, choices["namespace"], salts)
            choices["root"] = list(itertools.chain.from_iterable(roots))
            del choices["tenant"]  # a root covers its salt
        matches, notes = _combinations(choices), [_BY_PROMPT] if given else []
        if len(tenants := set(choices.get("tenant", ()))) > 1 and not scope.link:
            idle = tenants - {row.tenant for row in all_usage(catalog)}
            notes += [f"Nothing is stored for {len(idle):,} of the {len(tenants):,} tenants given."] if idle else []
        unmatched = _unmatched(given, roots, scope.plan(matches)) if given else []
        notes += _notes_on_prompts(catalog, chains, given, unmatched, choices["namespace"]) if given else []
        if scope.failure:
            common.print_error(scope.failure)
        if dry_run:
            _render(catalog, scope.plan(matches), notes, unmatched, dry_run, as_json)
            return
        if not yes:
            _confirm([*_summary(catalog, scope.plan(matches), "Will delete"), *notes])
        with common.progress("Deleting") as progress:
            done = scope.apply(matches, progress)
        _render(catalog, done, notes if yes or as_json else [], unmatched, dry_run, as_json)
    for path in done.main.undeleted:
        common.print_error(f"cannot delete {path}: it is never served, but its bytes are still there")
    for path in done.main.away_drives:
        common.print_error(
            f"the drive {path} is away. What is purged there is never served, and is deleted when the drive returns"
        )
    if done.main.undeleted or done.main.away_drives or scope.failure or doubt:
        raise typer.Exit(common.EXIT_FAILED)


def _unmatched(given: Sequence[Prompt], roots: Sequence[Sequence[str]], plan: purge_scope.PurgeResults) -> list[Prompt]:
    found = plan.roots
    return [prompt for prompt, own in zip(given, roots, strict=True) if found.isdisjoint(own)]


def _notes_on_prompts(
    catalog: Catalog, chains: Chains, given: Sequence[Prompt], unmatched: Sequence[Prompt], chosen: Sequence[str]
) -> Iterator[str]:
    """Yield what a purge by prompt leaves undone."""
    if unmatched:
        names = ", ".join(common.plain(prompt.where) for prompt in unmatched[:_MOST_NAMED])
        more = f" and {len(unmatched) - _MOST_NAMED:,} more" if len(unmatched) > _MOST_NAMED else ""
        hint = chains.template_hint(unmatched)
        yield f"No stored KV matches {names}{more}, so nothing is deleted for that.{hint}"
    namespaces = list(catalog.records.namespaces().values())
    others = (it for prompt in given for it in chains.other_models(prompt, namespaces) if not chosen or it.id in chosen)
    if models := sorted({common.plain(namespace.model) for namespace in others}):
        yield f"The server does not serve {', '.join(models)}, whose tokens may differ: purge with their servers too."


def _doubt_about(namespace_ids: set[str]) -> str | None:
    if not namespace_ids:
        return None
    options = " ".join(f"--namespace {common.short(name)}" for name in sorted(namespace_ids))
    return f"the shared tier has packs of which it does not know the model. To purge those too: {options}"


def _combinations(choices: dict[PurgeField, list[str]]) -> list[Match]:
    given = {name: dict.fromkeys(values) for name, values in choices.items() if values}
    if not given:
        raise InputError("say what to purge: a prompt, --salt, --tenant, --adapter, --model, --namespace or --origin")
    return [dict(zip(given, values, strict=True)) for values in itertools.product(*given.values())]


def _confirm(plan: Sequence[str]) -> None:
    print(*plan, "Purge? [y/N] ", sep="\n", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not (sys.stdin and sys.stdin.isatty() and answer):
        print(file=sys.stderr)
    if not answer:
        raise InputError("nothing was purged, since there was no answer: pass --yes to go ahead without asking")
    if answer.strip().lower() not in ("y", "yes"):
        common.print_error("nothing was purged")
        raise typer.Exit(common.EXIT_FAILED)


def _summary(catalog: Catalog, outcome: purge_scope.PurgeResults, verb: str) -> list[str]:
    purge = outcome.main
    blocks = purge.blocks_by_namespace()
    amount = f"{counted(blocks.total(), 'block')} in {counted(len(purge.entries), 'pack')}"
    lines = [f"{verb} {amount}, {format_size(purge.disk_bytes)}."]
    for name, count in blocks.most_common():
        model = common.plain(model_of(catalog, name) or "?")
        lines.append(f"  {counted(count, 'block')} of {model} (namespace {common.short(name)})")
    if purge.leftovers:
        lines.append(f"  {counted(len(purge.leftovers), 'file')} that the index does not hold")
    if purge.pins:
        lines.append(f"  {counted(len(purge.pins), 'pin')}")
    lines += outcome.ram.lines(verb)
    if not (outcome.roots or outcome.ram.uncounted):
        lines.append("Nothing stored matches. A purge still bars whatever running engines have computed so far.")
    return lines + outcome.shared_lines()


def _render(
    catalog: Catalog,
    outcome: purge_scope.PurgeResults,
    notes: Sequence[str],
    unmatched: Sequence[Prompt],
    dry_run: bool,
    as_json: bool,
) -> None:
    if not as_json:
        print(*_summary(catalog, outcome, "Would delete" if dry_run else "Deleted"), *notes, sep="\n")
        return
    purge = outcome.main
    blocks = purge.blocks_by_namespace()
    common.print_json(
        {
            "dry_run": dry_run,
            "blocks": blocks.total(),
            "packs": len(purge.entries),
            "bytes": purge.disk_bytes,
            "namespaces": [{"id": name, "blocks": count} for name, count in blocks.most_common()],
            "pins": len(purge.pins),
            "tombstone_ids": [tombstone.id for tombstone in purge.tombstones],
            "undeleted": purge.undeleted,
            "away_drives": purge.away_drives,
            "ram": outcome.ram.totals(),
            "shared": outcome.shared_totals(),
            "notes": notes,
            "unmatched": [prompt.where for prompt in unmatched],
        }
    )
