"""All that is known of one namespace, pack or prefix."""

from typing import Any

import msgspec

from kvoffload.inspection import listing, tree
from kvoffload.inspection.differences import fields_of
from kvoffload.inspection.models import Decode
from kvoffload.maintenance.selection import by_short_id, namespace_ids
from kvoffload.tiers.disk.catalog import Catalog


def details_of(catalog: Catalog, short_id: str, decode: Decode | None) -> list[dict[str, Any]]:
    """Return what `show` prints for an id: a namespace if one matches, or else a pack or a prefix."""
    if any(name.startswith(short_id.lower()) for name in namespace_ids(catalog)):
        name = by_short_id(short_id, namespace_ids(catalog))
        namespace, rows = catalog.records.namespace(name), listing.namespace_rows(catalog, listing.Filter([name]))
        fields = fields_of(namespace) if namespace else {}
        return [{"kind": "namespace", "id": name, **msgspec.structs.asdict(row), "fields": fields} for row in rows]
    packs = {entry.header.id: entry for entry in catalog.entries() if entry.header.id.startswith(short_id.lower())}
    nodes = [node for node in tree.walk(catalog) if node.id.startswith(short_id.lower())]
    name = by_short_id(short_id, [*packs, *(node.id for node in nodes)], "namespace, pack or prefix")
    if entry := packs.get(name):
        header = entry.header
        fields = {"kind": "pack", **msgspec.structs.asdict(listing.pack_row(entry))} | {
            "path": catalog.files.path(name),
            "key_schema": header.key_schema,
            "adapter_digest": header.adapter_digest,
            "dtype": header.dtype,
            "block_tokens": header.block_tokens,
            "raw_bytes": entry.blocks * header.block_bytes,
            "checkpoint": header.checkpoint,
            "has_media": header.has_media,
            "pinned_blocks": catalog.records.pins.summary().within(entry),
            "computed_at": listing.moment(header.computed_at),
        }
        return [fields | _content(catalog, [tree.Span(header, 0, entry.blocks)], decode)]
    return [
        {"kind": "prefix", **msgspec.structs.asdict(listing.prefix_row(node))}
        | {"pack_ids": list(dict.fromkeys(span.header.id for span in node.path()))}
        | _content(catalog, node.path(), decode)
        for node in nodes
    ]


def _content(catalog: Catalog, spans: list[tree.Span], decode: Decode | None) -> dict[str, Any]:
    if decode is None:
        return {"has_tokens": all(span.header.has_tokens for span in spans)}
    tokens = tree.kept_tokens(catalog, spans)
    return {"has_tokens": tokens is not None, "text": tokens and decode(tokens)}
