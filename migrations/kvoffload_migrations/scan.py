"""Says what kind of cache a folder holds, and what can be done with it. It reads names and sizes alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kvoffload.errors import InputError
from kvoffload.maintenance.migrations import Assessment
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.layout import Layout
from kvoffload_migrations.vllm_folder import entries_of, find_folders, size_of

# In-process: model@world size@worker@hash@dtype, perhaps a layer, and tags. Server: model@rank@group@hash, and a salt.
_LMCACHE_FILES = (
    re.compile(r"(?P<model>.+?)@[0-9]+@(?P<part>[0-9]+)@-?[0-9a-f]+@[a-z]\w*(?P<layer>@[0-9]+)?(@.*%.*)?\.(pt|data)"),
    re.compile(r"(?P<model>.+?)@(?P<part>(0x)?[0-9a-f]+@[0-9a-f]+)@[0-9a-f]+(?P<layer>)(@.*)?\.data"),
)
# A page's hash, perhaps a pool, the model's name, and then the ranks unless all hold the same KV.
_SGLANG_FILE = re.compile(
    r"(?P<page>[0-9a-f]{64})(\.[a-z0-9_]+?)?_(?P<model>.*?)(_[0-9]+_[0-9]+)*(_cp[0-9]+_[0-9]+)?\.bin"
)
_LMCACHE_DEPTH = 2  # it may keep a folder for each GPU
_WARM = "compute the KV again from the requests, with `kvoffload warm`"
_CAN_IMPORT = (
    "Requests without adapter, salt, media or embeddings can be carried over: "
    "`kvoffload migrate import DIR --requests LOG --trust-source`. Files that were named with a random seed (xxhash, "
    f"or a release before 0.29, without PYTHONHASHSEED) cannot be attributed. For those and the rest, {_WARM}."
)
_LMCACHE = (
    "LMCache gives an adapter's KV and the base model's the same key, so its entries cannot be attributed soundly "
    f"and are never imported: {_WARM}."
)
_SGLANG = (
    "SGLang's keys are untagged: they name no weights, and an adapter's id and a client's extra_key are one text in "
    f"them. So its entries are never served or imported: {_WARM}."
)


@dataclass(frozen=True)
class Model:
    name: str
    blocks: int
    bytes: int
    folder: str | None = None
    obstacle: str | None = None  # to importing it


@dataclass(frozen=True)
class Scan:
    kind: str  # vllm, sglang, lmcache, kvoffload or unknown
    blocks: int
    bytes: int
    models: list[Model]
    importable: bool
    advice: str


def assess(catalog: Catalog) -> Iterator[Assessment]:
    yield Assessment("scan", True, "any other cache's folder can be looked at", "kvoffload migrate scan DIR")


def scan(path: Path) -> Scan:
    if folders := find_folders(path):
        models = [Model(folder.model, *folder.count(), str(folder.base), folder.obstacle) for folder in folders]
        if any(model.obstacle is None for model in models):
            return _scan("vllm", models, _CAN_IMPORT, importable=True)
        return _scan("vllm", models, f"It cannot be imported, since {models[0].obstacle}: {_WARM}.")
    if models := _lmcache_models(path):
        return _scan("lmcache", models, _LMCACHE)
    if models := _sglang_models(path):
        return _scan("sglang", models, _SGLANG)
    try:
        if Layout(path).holds_store():
            return _scan("kvoffload", [], "It is a kvoffload store: see `kvoffload stats` and `kvoffload export`.")
    except InputError:
        pass
    return _scan("unknown", [], "It holds no cache that kvoffload knows.")


def _scan(kind: str, models: list[Model], advice: str, *, importable: bool = False) -> Scan:
    blocks, size = sum(model.blocks for model in models), sum(model.bytes for model in models)
    return Scan(kind, blocks, size, models, importable, advice)


def _lmcache_models(path: Path) -> list[Model]:
    """Return the models in LMCache's folder. A chunk counts as one block, however many ranks and layers it has."""
    files, sizes = Counter[tuple[str, str, str | None]](), Counter[str]()
    for name, size in _files(path, _LMCACHE_DEPTH, "@"):
        if match := next(filter(None, (pattern.fullmatch(name) for pattern in _LMCACHE_FILES)), None):
            model = match["model"].replace("-SEP-", "/")
            files[model, match["part"], match["layer"] or None] += 1
            sizes[model] += size
    return [
        Model(model, max(count for part, count in files.items() if part[0] == model), size, None, "it is LMCache's")
        for model, size in sorted(sizes.items())
    ]


def _sglang_models(path: Path) -> list[Model]:
    """Return the models in a folder of HiCache's `file` backend. A page counts as one block over ranks and pools."""
    pages, sizes = defaultdict[str, set[bytes]](set), Counter[str]()
    for name, size in _files(path, 1, ".bin"):
        if match := _SGLANG_FILE.fullmatch(name):
            pages[match["model"]].add(bytes.fromhex(match["page"][:16]))
            sizes[match["model"]] += size
    return [
        Model(model, len(pages[model]), size, None, "its keys are untagged") for model, size in sorted(sizes.items())
    ]


def _files(folder: Path | str, depth: int, mark: str) -> Iterator[tuple[str, int]]:
    """Yield the name and size of each file with `mark` in its name, down to a depth."""
    for entry in entries_of(folder):
        if entry.is_dir(follow_symlinks=False):
            if depth > 1 and entry.name != "lost+found":
                yield from _files(entry.path, depth - 1, mark)
        elif mark in entry.name and (size := size_of(entry)) is not None:
            yield entry.name, size
