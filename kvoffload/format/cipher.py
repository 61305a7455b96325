"""AES-256-GCM for one pack, under a key that is derived from the pack's random id.

Each block, the token ids and the header are separate messages, whose nonces say which they are. A pack that is written
again has another id, so no nonce is ever used twice under one key.
"""

import struct
from collections.abc import Iterator

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from kvoffload.errors import DamageError
from kvoffload.format.header import KEY_ID_BYTES, TAG_BYTES, Header

_KEY_BYTES = 32
_NONCE = struct.Struct("<IQ")  # the kind of message, and a block's position in the pack
_BLOCK, _TOKENS, _HEADER = range(3)
_PLACE = struct.Struct("<IQ")  # the part, and a block's depth in its chain


def key_id(key: bytes) -> str:
    """Return the public name of a key, which tells nothing about it."""
    return HKDF(SHA256(), KEY_ID_BYTES, None, b"kvoffload key id").derive(key).hex()


class PackCipher:
    def __init__(self, key: bytes, header: Header) -> None:
        self._header = header
        self._gcm = AESGCM(HKDF(SHA256(), _KEY_BYTES, bytes.fromhex(header.id), b"kvoffload pack").derive(key))

    def header_tag(self) -> bytes:
        """Return a new pack's header tag. The tags of two headers with one id would give away the means to forge."""
        return self._gcm.encrypt(_NONCE.pack(_HEADER, 0), b"", self._untagged_header())

    def is_authentic(self) -> bool:
        try:
            self._gcm.decrypt(_NONCE.pack(_HEADER, 0), self._header.tag, self._untagged_header())
        except InvalidTag:
            return False
        return True

    def encrypt_tokens(self, tokens: bytes) -> bytes:
        return self._gcm.encrypt(_NONCE.pack(_TOKENS, 0), tokens, self._untagged_header())

    def decrypt_tokens(self, stored: bytes) -> bytes:
        try:
            return self._gcm.decrypt(_NONCE.pack(_TOKENS, 0), stored, self._untagged_header())
        except InvalidTag:
            raise DamageError("its token ids fail authentication") from None

    def encrypt_blocks(self, plain: memoryview, stored: memoryview) -> None:
        """Fill `stored` with all blocks of the pack, each followed by its tag."""
        for nonce, place, in_plain, in_stored in self._messages(0, self._header.blocks):
            self._gcm.encrypt_into(nonce, plain[in_plain], place, stored[in_stored])

    def decrypt_blocks(self, first: int, count: int, stored: memoryview, plain: memoryview) -> int:
        """Return how many leading blocks are authentic. Both buffers begin with the block at position `first`."""
        for done, (nonce, place, in_plain, in_stored) in enumerate(self._messages(first, count)):
            try:
                self._gcm.decrypt_into(nonce, stored[in_stored], place, plain[in_plain])
            except InvalidTag:
                return done
        return count

    def _messages(self, first: int, count: int) -> Iterator[tuple[bytes, bytes, slice, slice]]:
        """Yield each block's nonce, its associated data, and where it lies before and after encryption."""
        header = self._header
        namespace, skipped, start = bytes.fromhex(header.namespace), header.plain_bytes(first), 0
        for done, position in enumerate(range(first, first + count)):
            stop = header.plain_bytes(position + 1) - skipped
            place = namespace + header.hash_at(position) + _PLACE.pack(header.part, header.depth + position)
            in_stored = slice(start + done * TAG_BYTES, stop + (done + 1) * TAG_BYTES)
            yield _NONCE.pack(_BLOCK, position), place, slice(start, stop), in_stored
            start = stop

    def _untagged_header(self) -> bytes:
        """The index keeps headers decoded, so the tag covers their values in one fixed encoding."""
        return msgspec.msgpack.encode(msgspec.structs.replace(self._header, tag=bytes(TAG_BYTES)), order="sorted")
