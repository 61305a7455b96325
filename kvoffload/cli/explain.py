"""`kvoffload explain`."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvoffload.cli import common, prompts
from kvoffload.cli.common import plain, short
from kvoffload.cli.selectors import places
from kvoffload.errors import InputError, KVOffloadError
from kvoffload.inspection.explain import Explainer, Explanation
from kvoffload.inspection.services import running_services, unseen_ram
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.layout import Layout
from kvoffload.warmup.prompt import Problem
from kvoffload.warmup.reading import read_prompts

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

    It answers for each namespace, or for those of --namespace and --model. It looks in the service's RAM, on disk
    and in the shared tier, or with --shared and no store, in that tier alone. It does not count as a use.
    A line that cannot be read is reported, and the rest are answered.

    \b
    Example:
      kvoffload explain request.json --store /var/cache/kv --server http://localhost:8000
    """
    with contextlib.ExitStack() as stack:
        folder, url = places(store, shared)
        is_shared_alone = folder is None and url is not None
        catalog = stack.enter_context(_empty_store() if is_shared_alone else common.opened(store))
        if not (sources := request.sources(files, image)):
            raise InputError("give a prompt: a file, - for standard input, --prompt or --tokens")
        read, override = read_prompts(sources, prompts.field_roles(request.field)), request.overrides()
        first = list(itertools.islice(read, 2))
        is_alone = len(first) == 1
        view, known, failure = _shared_tier(stack, catalog, shared)
        if failure and is_shared_alone:
            raise KVOffloadError(failure)
        services = stack.enter_context(running_services(catalog.layout))
        explainer = Explainer(catalog, request.chains(catalog, stack), request.namespaces(known), view, services)
        answered = unanswered = 0
        for item in itertools.chain(first, read):
            try:
                if isinstance(item, Problem):
                    raise InputError(str(item))
                with common.progress("Looking"):
                    explanation = explainer.explain(override(item))
            except InputError as error:
                common.print_error(str(error))
                unanswered += 1
                continue
            answered += 1
            if as_json:
                common.print_json(explanation)
            else:
                _print(explanation, "" if is_alone else f"{explanation.where}: ")
        common.print_unseen_ram(unseen_ram(services))
    if failure:
        common.print_error(failure)
    if failure or unanswered:
        raise typer.Exit(common.EXIT_FAILED if answered else common.EXIT_BAD_INPUT)


@contextlib.contextmanager
def _empty_store() -> Iterator[Catalog]:
    """The store of a new node, which finds in the shared tier all that it finds."""
    with tempfile.TemporaryDirectory(prefix="kvoffload-") as folder:
        Layout(Path(folder)).create()
        with common.opened(folder) as catalog:
            yield catalog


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
        view, known = SharedView(catalog, link), stack.enter_context(inventory.temporary_catalog(link))
    except KVOffloadError as error:
        if given and isinstance(error, InputError):
            raise
        return None, catalog, f"the shared tier was not looked at: {error}"
    for namespace in catalog.records.namespaces().values():
        known.records.add_namespace(namespace)
    return view, known, None


def _print(explanation: Explanation, where: str) -> None:
    if not explanation.outcomes:
        print(plain(f"{where}Nothing would hit: nothing was ever saved here."))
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
