"""Key files, and a search of stored bytes for anything that tells of the KV or the prompt."""

from pathlib import Path

import numpy as np

import kvoffload as kv
from kvoffload.format.cipher import key_id
from kvoffload.format.pack import build_pack
from tests.tiers import kit

OLD, NEW, FOREIGN = (bytes(range(start, start + 32)) for start in (0, 100, 200))
IDS = {key: key_id(key) for key in (OLD, NEW, FOREIGN)}
VARIABLE = "KVOFFLOAD_ENCRYPTION_KEY_FILE"
BF16 = kv.Namespace("m", "ab", kit.BLOCK_TOKENS, (4096,), "bfloat16")


def key_file(folder, *keys):
    path = Path(folder) / f"keys-{'-'.join(IDS[key] for key in keys)}"
    path.write_text("".join(f"{key.hex()}\n" for key in keys))
    path.chmod(0o600)
    return path


def open_with(path, *keys, **settings):
    return kit.open_store(path, encryption_key_file=key_file(Path(path).parent, *keys) if keys else None, **settings)


def compressible(blocks):
    values = np.random.default_rng(0).standard_normal(blocks * 4096, np.float32)
    return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8).reshape(blocks, -1)


def prompt(blocks, first=0x1234_5600, **tags):
    """Its token ids are long enough to be searched for."""
    return kit.NS.chain(range(first, first + blocks * kit.BLOCK_TOKENS), **tags)


def telltales(chain):
    """A piece of each block, each block's checksum, and the first token ids."""
    blocks = kit.kv_for(chain)
    checksums = build_pack(chain, 0, 0, blocks, compress=False, keep_tokens=False).header.checksums
    pieces = [bytes(block[100:116]) for block in blocks] + [
        checksums[at : at + 8] for at in range(0, len(checksums), 8)
    ]
    return pieces if chain.tenant else [*pieces, chain.block_tokens(0, 1)]


def leaks(folder, chain):
    """The files under a folder that hold any of them."""
    wanted = telltales(chain)
    return {path for path, (_, data) in kit.snapshot(folder).items() if data and any(it in data for it in wanted)}
