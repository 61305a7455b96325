"""`kvoffload explain`."""

import contextlib
from typing import TYPE_CHECKING, Annotated

import typer

from kvoffload.cli import common, prompts
from kvoffload.cli.common import plain, short
from kvoffload.cli.selectors import places
from kvoffload.errors import InputError, KVOffloadError
from kvoffload.inspection.explain import Explainer, Explanation
from kvoffload.store.admin import Catalog

if TYPE_CHECKING:
    from kvoffload.inspection.shared_view import SharedView


@prompts.takes_options
def explain(
    request: prompts.RequestOptions,
    files: prompts.FilesArgument = None,
    image: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="With --prompt: a user's message, images first.")
    ] = None,
    store: common.StoreOption = None,
    shared: common.SharedOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Say how many tokens of a prompt would hit, and why no more.

    It answers for each namespace, or for those of --namespace and --model. It also looks in the store's shared tier.
    It does not count as a use.

    \b
    Example:
      kvoffload explain request.json --store /var/cache/kv --model llama-8b
    """
    with common.opened(store) as catalog, contextlib.ExitStack() as stack:
        given = request.read(files, image)
        if not given:
            raise InputError("give a prompt: a file, - for standard input, --prompt or --tokens")
        view, known, failure = _shared_tier(stack, catalog, shared)
        explainer = Explainer(catalog, request.chains(catalog), request.namespaces(known), view)
        for prompt in given:
            with common.progress("Looking"):
                explanation = explainer.explain(prompt)
            if as_json:
                common.print_json(explanation)
            else:
                _print(explanation, f"{explanation.where}: " if len(given) > 1 else "")
    if failure:
        common.print_error(failure)
        raise typer.Exit(common.EXIT_FAILED)


def _shared_tier(
    stack: contextlib.ExitStack, catalog: Catalog, given: str | None
) -> "tuple[SharedView | None, Catalog, str | None]":
    """The tier if there is one, a catalog that names the namespaces of both tiers, and why the tier is left out."""
    if (url := places(str(catalog.layout.root), given)[1]) is None:
        return None, catalog, None
    from kvoffload.inspection.shared_view import SharedView
    from kvoffload.maintenance.shared import inventory

    try:
        link = stack.enter_context(inventory.connected(url))
        view, known = SharedView(catalog, link), stack.enter_context(inventory.mirror(link))
    except KVOffloadError as error:
        if given and isinstance(error, InputError):
            raise
        return None, catalog, f"the shared tier was not looked at: {error}"
    for namespace in catalog.records.namespaces().values():
        known.records.add_namespace(namespace)
    return view, known, None


def _print(explanation: Explanation, where: str) -> None:
    if not explanation.outcomes:
        print(plain(f"{where}Nothing would hit: nothing was ever saved in this store."))
    for outcome in explanation.outcomes:
        tiers = ", ".join(f"{count:,} from {tier}" for tier, count in outcome.tiers.items())
        lora = outcome.adapter
        print(
            plain(
                f"{where}{outcome.hit_tokens:,} of {outcome.prompt_tokens:,} tokens would hit"
                + (f" ({tiers})" if tiers else "")
                + f" in namespace {short(outcome.namespace)} of {outcome.model}"
                + (f", with adapter {lora.name} ({short(lora.digest)})" if lora else "")
            )
        )
        for reason in outcome.reasons:
            print(f"  {plain(reason.message)}")
    for name, why in explanation.unchecked.items():
        print(plain(f"{where}Namespace {short(name)} was not checked: {why}"))
