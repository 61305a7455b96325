"""Namespaces shaped as vLLM's, whose right KV follows from the block's hash in any arrangement."""

import contextlib
import json
import math

import numpy as np

import kvoffload as kv
from kvoffload.maintenance.copy.local import LocalTier
from kvoffload_migrations import rehome as rehome_migration
from kvoffload_migrations.old_hash import ALGORITHMS, DEFAULT_SEED
from tests.tiers.kit import BLOCK_TOKENS, catalog_of, open_store

LAYERS = [f"layers.{number}" for number in range(4)]
HEADS, VALUES = 4, 32
BLOCK_BYTES = len(LAYERS) * HEADS * BLOCK_TOKENS * VALUES * 4


def engine_namespace(tp=1, pp=1, order="THNC", kernel_blocks=1, windows=(None,), weights="ab", **traits):
    """With more ranks than heads, several hold the same one."""
    shards, parts, geometry = min(tp, HEADS), [], {}
    shape = {"T": kernel_blocks, "H": HEADS // shards, "N": BLOCK_TOKENS // kernel_blocks, "C": VALUES}
    long_axes = [axis for axis in order if shape[axis] > 1]
    for stage, layers in enumerate(np.array_split(LAYERS, pp)):
        for group, window in enumerate(windows):
            block_shape = (1, len(layers), *(shape[axis] for axis in long_axes))
            layout = {"layers": len(layers), "dtype": "float32", "shape": list(shape.values())}
            geometry[f"stage{stage}_group{group}"] = {
                "kind": "sliding" if window else "full",
                "layers": [f"{name}.{group}" for name in layers],
                "replicas": tp // shards,
                "page_bytes": 4 * math.prod(block_shape),
                "layout": [layout | {"order": ["THNC".index(axis) for axis in long_axes]}],
            }
            parts += [
                kv.Part(block_shape=block_shape, dtype="float32", rank=stage * shards + at, group=group, window=window)
                for at in range(shards)
            ]
    parallel = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
    described = {"engine": "vllm 0.35", "parallel": parallel, "geometry": geometry} | traits
    return kv.Namespace("tiny", weights, BLOCK_TOKENS, traits=described, parts=parts)


def whole_kv(block_hash, group=0):
    """[layers, heads, tokens, values]"""
    generator = np.random.default_rng([group, *block_hash[:8]])
    return generator.standard_normal((len(LAYERS), HEADS, BLOCK_TOKENS, VALUES), np.float32)


def right_kv(chain, part, start=0):
    traits, spec = chain.namespace.traits, chain.namespace.parts[part]
    stage, shard = divmod(spec.rank, min(traits["parallel"]["tensor_parallel_size"], HEADS))
    pages = traits["geometry"][f"stage{stage}_group{spec.group}"]
    layers = [LAYERS.index(name.rpartition(".")[0]) for name in pages["layers"]]
    (kernel_blocks, heads, tokens, _), order = pages["layout"][0]["shape"], pages["layout"][0]["order"]
    blocks = np.stack([whole_kv(name, spec.group)[layers] for name in chain.hashes[start:]])
    mine = blocks[:, :, shard * heads : (shard + 1) * heads]
    paged = mine.reshape(len(mine), len(layers), heads, kernel_blocks, tokens, VALUES).swapaxes(2, 3)
    axes = [*order, *(axis for axis in range(4) if axis not in order)]
    return np.ascontiguousarray(paged.transpose(0, 1, *(2 + axis for axis in axes))).reshape(-1, *spec.block_shape)


def compute(path, *chains, alter=lambda blocks: blocks, **settings):
    """Stores the chains as an engine would: of a part with a window, only the last blocks."""
    with open_store(path, **settings) as store:
        for chain in chains:
            for part, spec in enumerate(chain.namespace.parts):
                start = max(0, len(chain) - spec.window) if spec.window else 0
                store.save(chain, alter(right_kv(chain, part, start)), part=part, start=start)
            assert store.flush()


def served(path, chain):
    """The length of the hit, whose KV must be right in every part."""
    with open_store(path, mode="read_only") as store:
        if hit := store.lookup(chain):
            for part, spec in enumerate(chain.namespace.parts):
                start = max(0, hit - spec.window) if spec.window else 0
                right = right_kv(chain.head(hit), part, start)
                out = np.zeros_like(right)
                assert store.load(chain.head(hit), out, part=part, start=start) == hit - start
                assert np.array_equal(out, right)
    return hit


def rehome(path, old, new, progress=lambda done, total: None, **options):
    with (
        catalog_of(path, writable=True) as catalog,
        rehome_migration.plan(LocalTier(catalog), old.id, new.id, **options) as plan,
    ):
        plan.apply(progress)
        return plan.report()


def packs(path):
    with contextlib.suppress(FileNotFoundError):
        return {file.name: file.stat().st_size for file in (path / "packs").iterdir()}
    return {}


def write_log(path, *requests):
    path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in requests))
    return path


def old_hashes(tokens, size, algorithm="sha256", seed=None, lora=None, salt=None):
    """As vLLM 0.30 hashes a request: an adapter's name and a salt go in bare."""
    function, hashes = ALGORITHMS[algorithm], []
    for start in range(0, len(tokens) - size + 1, size):
        extras = tuple(key for key in (lora, salt if start == 0 else None) if key)
        parent = hashes[-1] if hashes else function(seed or DEFAULT_SEED)
        hashes.append(function((parent, tuple(tokens[start : start + size]), extras or None)))
    return hashes
