"""`kvoffload migrate`. The migrations themselves are found through entry points."""

import shlex
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvoffload.cli import common, copying, encrypting
from kvoffload.cli.prompts import FieldOption, field_roles
from kvoffload.errors import InputError
from kvoffload.units import format_size

if TYPE_CHECKING:
    from kvoffload.maintenance.copy.ends import Tier
    from kvoffload.maintenance.migrations import MigrationPlan

app = typer.Typer(rich_markup_mode=None)

_Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The other cache's folder.")]


@app.callback(invoke_without_command=True)
def migrate(context: typer.Context, store: common.StoreOption = None, as_json: common.JsonOption = False) -> None:
    """Carry KV over from another cache or an earlier engine. Without a verb, list what applies to a store.

    \b
    Example:
      kvoffload migrate --store /var/cache/kv
    """
    if verb := context.invoked_subcommand:
        given = {"store": store, "as_json": as_json}
        context.default_map = {verb: {name: value for name, value in given.items() if value}}
        return
    from kvoffload.maintenance import migrations
    from kvoffload.maintenance.encrypting import assess as assess_encryption

    with common.opened(store) as catalog:
        findings = [*migrations.assess(catalog), *assess_encryption(catalog)]
    if as_json:
        common.print_json({"migrations": findings})
        return
    rows = [
        (f.migration, "yes" if f.applies else "no", f"{f.why}: `{f.command}`" if f.command else f.why) for f in findings
    ]
    common.print_table(("migration", "applies", "why"), rows)


@app.command()
def scan(folder: _Folder, as_json: common.JsonOption = False) -> None:
    """Say what a folder of vLLM's, SGLang's or LMCache's holds, and what can be done with it.

    \b
    Example:
      kvoffload migrate scan /mnt/vllm-kv
    """
    from kvoffload.maintenance import migrations

    found = migrations.load("scan").scan(folder)
    if as_json:
        common.print_json(found)
        return
    common.print_fields({"kind": found.kind, "blocks": f"{found.blocks:,}", "size": format_size(found.bytes)})
    if found.models:
        rows = [(m.name, m.blocks, format_size(m.bytes), m.obstacle or "-", m.folder or "-") for m in found.models]
        common.print_table(("model", "blocks", "size", "obstacle", "folder"), rows)
    print(common.plain(found.advice))


@app.command("import")
def import_(
    folder: _Folder,
    requests: Annotated[
        list[str], typer.Option(metavar="LOG", help="The old engine's requests, as `warm` reads them.")
    ],
    field: FieldOption = None,
    store: common.StoreOption = None,
    trust_source: Annotated[
        bool, typer.Option("--trust-source", help="Vouch that every file is sound and from these very weights.")
    ] = False,
    seed: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="The old engine's PYTHONHASHSEED.")] = None,
    namespace: Annotated[str | None, typer.Option(metavar="ID", help="The target, if several would fit.")] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="DIR", help="The model's folder, if its name in the store does not find it.")
    ] = None,
    engine_args: Annotated[
        str, typer.Option(metavar="FLAGS", help="The engine's flags that change tokens, such as --chat-template.")
    ] = "",
    warm_file: Annotated[Path, typer.Option(metavar="FILE", help="Gets the requests that cannot be imported.")] = Path(
        "to-warm.jsonl"
    ),
    delete_source: Annotated[
        bool, typer.Option("--delete-source", help="Delete the files whose blocks are in the store.")
    ] = False,
    dry_run: common.DryRunOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Re-key a vLLM filesystem tier. The new engine must have computed some of the requests, to compare with.

    \b
    Example:
      kvoffload migrate import /mnt/vllm-kv --requests log.jsonl --store /var/cache/kv --trust-source
    """
    from kvoffload.maintenance import migrations

    if not (trust_source or dry_run):
        found = migrations.load("scan").scan(folder)
        raise InputError(
            "vLLM's files have no checksums and do not name their weights, and only a sample can be compared: pass "
            "--trust-source if all of them are from this very checkpoint, or --dry-run to see the comparison"
            if found.importable
            else found.advice
        )
    try:
        flags = shlex.split(engine_args)
    except ValueError as error:
        raise InputError(f"--engine-args: {error}") from None
    with common.opened(store, writable=not dry_run) as catalog:
        planning = migrations.load("import").plan(
            catalog,
            folder,
            requests,
            roles=field_roles(field),
            warm_file=warm_file,
            namespace_id=namespace,
            seeds=seed or (),
            tokenizer=tokenizer,
            engine_arguments=flags,
            delete_source=delete_source,
        )
        _run(planning, "import", dry_run, as_json)


@app.command()
def rehome(
    old: Annotated[str, typer.Argument(metavar="OLD", help="The namespace that has the KV.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The new engine's namespace.")],
    store: common.StoreOption = None,
    shared: common.SharedOption = None,
    hottest: copying.HottestOption = None,
    delete_source: Annotated[
        bool, typer.Option("--delete-source", help="Delete all of OLD on the way, which also makes room.")
    ] = False,
    dry_run: common.DryRunOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Carry a namespace over to a new engine version, layout or parallel size. Warm one cached prompt on it first.

    \b
    Example:
      kvoffload migrate rehome 3f2a 9c41 --store /var/cache/kv --hottest 50GiB
    """
    from kvoffload.maintenance import migrations
    from kvoffload.maintenance.copy.local import LocalTier

    size = copying.hottest_bytes(hottest)
    with ExitStack() as stack:
        tier: Tier
        if shared is None:
            tier = LocalTier(stack.enter_context(common.opened(store, writable=not dry_run)))
        else:
            from kvoffload.cli import shared_tier

            tier = stack.enter_context(shared_tier.as_end(shared, store))
        planning = migrations.load("rehome").plan(tier, old, new, hottest=size, delete_source=delete_source)
        _run(planning, "rehome", dry_run, as_json)


app.command()(encrypting.encrypt)
app.command()(encrypting.rekey)


def _run(planning: AbstractContextManager["MigrationPlan"], verb: str, dry_run: bool, as_json: bool) -> None:
    with common.progress("Migrating") as progress, planning as plan:
        if not dry_run:
            plan.apply(progress)
        report = plan.report()
    copying.conclude(report, verb, dry_run=dry_run, as_json=as_json)
