"""The names that vLLM gives to blocks.

Only chains without extra keys are hashed here. Up to 0.30 those keys had no tags, so that a file could be an adapter's
or a tenant's, and no release covers what an adapter or a media id stood for. Plain chains hash alike in all releases.
"""

import hashlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import cbor2
import xxhash

DEFAULT_SEED = "vllm-none-hash"  # of the SHA-256 algorithms since 0.29; the others then seed at random


def _pickled(value: object) -> bytes:
    return pickle.dumps(value, protocol=5)


def _cbor(value: object) -> bytes:
    return cbor2.dumps(value, canonical=True)


ALGORITHMS: dict[str, Callable[[object], bytes]] = {
    "sha256": lambda value: hashlib.sha256(_pickled(value)).digest(),
    "sha256_cbor": lambda value: hashlib.sha256(_cbor(value)).digest(),
    "xxhash": lambda value: xxhash.xxh3_128_digest(_pickled(value)),
    "xxhash_cbor": lambda value: xxhash.xxh3_128_digest(_cbor(value)),
}


class OldHash(NamedTuple):
    algorithm: str
    seed: str  # the engine's PYTHONHASHSEED, as text

    def chain(self, tokens: Sequence[int], tokens_per_hash: int) -> Iterator[bytes]:
        function = ALGORITHMS[self.algorithm]
        parent = function(self.seed)
        for stop in range(tokens_per_hash, len(tokens) + 1, tokens_per_hash):
            parent = function((parent, tuple(tokens[stop - tokens_per_hash : stop]), None))
            yield parent


def candidates(seeds: Iterable[str]) -> list[OldHash]:
    """Return each algorithm with each seed, since a folder names neither. A wrong pair finds no file."""
    return [OldHash(algorithm, seed) for seed in dict.fromkeys((*seeds, DEFAULT_SEED, "0")) for algorithm in ALGORITHMS]
