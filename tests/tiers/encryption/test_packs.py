"""The bytes of an encrypted pack: what they hide, and that no change to them gets through."""

import struct

import msgspec
import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from hypothesis import given
from hypothesis import strategies as st

import kvoffload as kv
from kvoffload.format.header import Header, decode_head
from kvoffload.format.keyring import NO_KEYS, Keyring
from kvoffload.format.pack import build_pack, repack, valid_blocks
from tests.tiers import kit
from tests.tiers.encryption.support import BF16, FOREIGN, IDS, NEW, OLD, compressible, prompt, telltales

KEYS = Keyring([NEW, OLD])
CHAIN, BLOCKS = kit.chain((1, 7), ns=BF16, lora=kv.Lora("sql", "ad")), compressible(5)


def built(compress=False, keyring=KEYS):
    """Blocks 2 to 7."""
    return build_pack(CHAIN, 0, 2, BLOCKS, compress=compress, keep_tokens=True, keyring=keyring)


PACKS = {compress: built(compress) for compress in (False, True)}


def test_it_is_what_the_manual_says():
    """By `cryptography` alone."""
    pack = PACKS[False]
    fields = msgspec.msgpack.decode(pack.head[28 : 28 + struct.unpack_from("<I", pack.head, 12)[0]])
    assert pack.head[8:12] == b"\2\0\0\0" and fields["checksums"] == b""
    assert fields["key_id"] == HKDF(SHA256(), 8, None, b"kvoffload key id").derive(NEW).hex()
    gcm = AESGCM(HKDF(SHA256(), 32, bytes.fromhex(fields["id"]), b"kvoffload pack").derive(NEW))
    untagged = msgspec.msgpack.encode(dict(sorted((fields | {"tag": bytes(16)}).items())))
    assert gcm.decrypt(struct.pack("<IQ", 2, 0), fields["tag"], untagged) == b""
    assert gcm.decrypt(struct.pack("<IQ", 1, 0), decode_head(pack.head)[1], untagged) == CHAIN.block_tokens(2, 7)
    for position, stored in enumerate(pack.payload.reshape(5, -1)):
        place = CHAIN.keys[2 + position] + struct.pack("<IQ", 0, 2 + position)
        assert gcm.decrypt(struct.pack("<IQ", 0, position), bytes(stored), place) == bytes(BLOCKS[position])


def test_it_is_compressed_first():
    assert PACKS[True].header.codec == "zstd" and PACKS[True].payload.size < 0.8 * BLOCKS.size


def test_nothing_of_the_blocks_their_checksums_or_the_tokens_shows():
    chain = prompt(4)
    plain, encrypted = (
        build_pack(chain, 0, 0, kit.kv_for(chain), compress=False, keep_tokens=True, keyring=it)
        for it in (NO_KEYS, KEYS)
    )
    assert all(it in plain.head + bytes(plain.payload) for it in telltales(chain))
    assert not any(it in encrypted.head + bytes(encrypted.payload) for it in telltales(chain))


def test_equal_blocks_never_encrypt_alike_in_one_pack_or_when_it_is_rewritten():
    zeros = np.zeros_like(BLOCKS)
    first, again = (build_pack(CHAIN, 0, 2, zeros, compress=False, keep_tokens=True, keyring=KEYS) for _ in range(2))
    packs = [first, again, repack(first.header, zeros, b"", KEYS)]
    streams = [bytes(block[:16]) for pack in packs for block in pack.payload.reshape(5, -1)]
    assert len(set(streams)) == 15 and len({pack.header.id for pack in packs}) == 3


@given(st.booleans(), st.integers(0, 4), st.data())
def test_any_range_and_any_truncation_gives_the_whole_blocks_within_it(compress, first, data):
    header, payload = PACKS[compress].header, PACKS[compress].payload
    stop = data.draw(st.integers(header.payload_bytes(first), payload.size))
    whole = max(blocks for blocks in range(6) if header.payload_bytes(blocks) <= stop)
    blocks = valid_blocks(header, first, payload[header.payload_bytes(first) : stop], keyring=KEYS)
    assert header.blocks_within(stop) == whole and np.array_equal(blocks, BLOCKS[first:whole])


@given(st.booleans(), st.data())
def test_any_flipped_bit_ends_the_blocks_before_its_own(compress, data):
    header, payload = PACKS[compress].header, PACKS[compress].payload.copy()
    payload[offset := data.draw(st.integers(0, payload.size - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert np.array_equal(valid_blocks(header, 0, payload, keyring=KEYS), BLOCKS[: header.blocks_within(offset)])


def test_a_block_is_valid_in_its_own_place_alone():
    pack = PACKS[False]
    assert len(valid_blocks(pack.header, 0, pack.payload.reshape(5, -1)[[0, 2, 1, 3, 4]].ravel(), keyring=KEYS)) == 1
    assert len(valid_blocks(pack.header, 1, pack.payload, keyring=KEYS)) == 0
    assert len(valid_blocks(pack.header, 0, built().payload, keyring=KEYS)) == 0


FORGERIES = {
    "id": "ab" * 16,
    "key_schema": 3,
    "namespace": "cd" * 16,
    "part": 1,
    "checkpoint": True,
    "dtype": "float16",
    "block_bytes": 16384,
    "block_tokens": 8,
    "depth": 3,
    "root": bytes(32),
    "parent": None,
    "hashes": b"".join(CHAIN.hashes[:5]),
    "payload_checksum": b"x",
    "ends": (1, 2, 3, 4, 5),
    "tenant": "ef" * 16,
    "adapter": None,
    "adapter_digest": "ae",
    "has_tokens": False,
    "has_media": True,
    "origin": "bundle",
    "computed_at": 2**62,
    "created_at": 1,
    "key_id": IDS[OLD],
    "tag": bytes(16),
}


def test_every_field_of_the_header_is_authenticated():
    assert {*FORGERIES, "checksums", "codec"} == set(Header.__struct_fields__)
    pack = PACKS[True]
    assert KEYS.trusts(pack.header) and KEYS.tokens(pack.header, decode_head(pack.head)[1]) == CHAIN.block_tokens(2, 7)
    for changes in (*({name: value} for name, value in FORGERIES.items()), {"codec": "raw", "ends": ()}):
        forged = msgspec.structs.replace(pack.header, **changes)
        assert not KEYS.trusts(forged), changes
        assert len(valid_blocks(forged, 0, pack.payload, keyring=KEYS)) == 0


def test_tokens_are_authenticated():
    pack = PACKS[False]
    stored = decode_head(pack.head)[1]
    for forged in (bytes([stored[0] ^ 1]) + stored[1:], decode_head(built().head)[1], b""):
        with pytest.raises(kv.DamageError, match="token ids"):
            KEYS.tokens(pack.header, forged)


@pytest.mark.parametrize(("writer", "reader"), [([], [NEW]), ([NEW], []), ([NEW], [OLD, FOREIGN])])
def test_a_pack_of_another_key_or_none_is_an_error_and_no_damage(writer, reader):
    pack = built(keyring=Keyring(writer))
    assert not Keyring(reader).trusts(pack.header)
    with pytest.raises(kv.StoreError, match="encrypted"):
        valid_blocks(pack.header, 0, pack.payload, keyring=Keyring(reader))
