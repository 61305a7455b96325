"""The chains and bytes in the stored samples. It uses only the public interface, so that any release can import it."""

import numpy as np
from blake3 import blake3

import kvoffload as kv

SHAPE = (2, 4, 32)
PLAIN = kv.Namespace("plain", "f1", 4, SHAPE, "bfloat16", {"rope_theta": 1e4, "name": "gelé"})
HYBRID = kv.Namespace(
    "hybrid",
    "f2",
    4,
    parts=[
        kv.Part(block_shape=SHAPE, dtype="float16", rank=0),
        kv.Part(block_shape=SHAPE, dtype="float32", rank=1),
        kv.Part(block_shape=(100,), dtype="uint8", group=1, window=1),
    ],
)
STALE = kv.Namespace("stale", "f3", 4, (64,), "uint8", key_schema=1)
TOKENS = list(range(100, 116))


def served():
    """Each chain with the compression that it was saved under. The second leaves the first's pack midway."""
    return [
        (PLAIN.chain(TOKENS), "off"),
        (PLAIN.chain([*TOKENS[:8], *range(8)]), "zstd"),
        (PLAIN.chain(TOKENS, lora=kv.Lora("foo", "ad")), "zstd"),
        (PLAIN.chain(TOKENS, cache_salt="foo"), "off"),
        (PLAIN.chain(TOKENS, media=[kv.Media(kv.hash_media(b"image"), 2, 9)], lookahead=1), "off"),
        (PLAIN.chain(None, prompt_embeds=np.arange(24, dtype="<f4").reshape(8, 3)), "off"),
        (HYBRID.chain(TOKENS), "zstd"),
    ]


def purged():
    return PLAIN.chain(TOKENS, cache_salt="departed")


def bytes_of(chain, part=0):
    """They follow from the keys, and have few distinct values so that they compress."""
    size = chain.namespace.parts[part].block_bytes
    return bytes(byte & 0x81 for key in chain.keys for byte in blake3(key + bytes([part])).digest(length=size))


def assert_all_load(store):
    for chain, _ in served():
        assert store.lookup(chain) == len(chain) > 0
        for part in range(len(chain.namespace.parts)):
            out = bytearray(len(bytes_of(chain, part)))
            assert store.load(chain, out, part=part) == len(chain) and out == bytes_of(chain, part)
