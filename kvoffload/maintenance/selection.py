"""Turns what an operator typed, a short id or a model's label, into namespace ids."""

from collections.abc import Iterable

from kvoffload.errors import InputError, suggestion
from kvoffload.keys import Namespace
from kvoffload.keys.fingerprint import model_label
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.live import all_usage


def namespace_ids(catalog: Catalog) -> set[str]:
    """Return the ids of the namespaces that have a description or blocks."""
    return set(catalog.records.namespaces()) | {row.namespace for row in all_usage(catalog)}


def by_short_id(short_id: str, known: Iterable[str], kind: str = "namespace") -> str:
    """The one id that begins with these digits, as in git."""
    matches = sorted(full for full in set(known) if short_id and full.startswith(short_id.lower()))
    if not matches:
        raise InputError(f"no {kind} has an id that begins with {short_id!r}")
    if len(matches) > 1:
        raise InputError(f"{short_id!r} could be any of {len(matches)} {kind}s, such as {matches[0]} and {matches[1]}")
    return matches[0]


def described(catalog: Catalog, short_id: str) -> Namespace:
    name = by_short_id(short_id, namespace_ids(catalog))
    if (namespace := catalog.records.namespace(name)) is None:
        raise InputError(f"the file of namespace {name} is lost until its engine next saves, so only its id is known")
    return namespace


def select_namespaces(
    catalog: Catalog, short_ids: Iterable[str] = (), models: Iterable[str] = (), more_ids: Iterable[str] = ()
) -> set[str]:
    """Return the namespaces that ids and models name. A label that is a path also goes by its last parts."""
    chosen = {by_short_id(short_id, {*namespace_ids(catalog), *more_ids}) for short_id in short_ids}
    labels = {namespace.id: model_label(namespace.model) for namespace in catalog.records.namespaces().values()}
    for model in map(model_label, models):
        named = {label for label in labels.values() if label.rstrip("/") == model.rstrip("/")} or {
            label for label in labels.values() if label.rstrip("/").endswith(f"/{model.rstrip('/')}")
        }
        if not named:
            hint = suggestion(model, set(labels.values())) if labels else "it holds none"
            raise InputError(f"the store has no model {model!r}: {hint}")
        if len({label.rstrip("/") for label in named}) > 1:
            raise InputError(f"{model!r} could be any of {', '.join(sorted(named))}")
        chosen |= {namespace_id for namespace_id, label in labels.items() if label in named}
    return chosen
