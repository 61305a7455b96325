"""Fails unless the installed kvoffload has its C routines, and loads from disk what an earlier store saved."""

import sys
import tempfile

import numpy as np

import kvoffload as kv
from kvoffload import native

BLOCKS, BLOCK_TOKENS = 64, 16


def main() -> None:
    if cause := native.why_missing():
        sys.exit(f"kvoffload lacks its C routines: {cause}")
    namespace = kv.Namespace(
        model="check", weights="00", block_tokens=BLOCK_TOKENS, block_shape=(65536,), dtype="uint8"
    )
    chain = namespace.chain(list(range(BLOCKS * BLOCK_TOKENS)))
    saved = np.random.default_rng(0).integers(0, 256, (BLOCKS, *namespace.block_shape), np.uint8)
    loaded = np.zeros_like(saved)
    with tempfile.TemporaryDirectory() as folder:
        with kv.Store(folder, min_free=0, compression="off") as store:
            store.save(chain, saved)
        with kv.Store(folder, ram_size=0) as store:
            count = store.load(chain, loaded)
    if count != BLOCKS or not np.array_equal(loaded, saved):
        sys.exit(f"{count} of {BLOCKS} blocks were loaded, or they differ from those that were saved")
    print(f"{kv.__file__} saved and loaded {count} blocks with its C routines.")


if __name__ == "__main__":
    main()
