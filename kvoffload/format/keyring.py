"""The encryption keys of a process, and which packs they make readable. It needs `cryptography` only if it has any."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING

from blake3 import blake3

from kvoffload.errors import StoreError
from kvoffload.format.header import Header

if TYPE_CHECKING:
    from kvoffload.format.cipher import PackCipher


class Keyring:
    """The first key encrypts, and all decrypt. With a key, a plain pack is as unreadable as another key's."""

    def __init__(self, keys: Sequence[bytes] = ()) -> None:
        self._keys: dict[str, bytes] = {}
        if keys:
            from kvoffload.format.cipher import key_id

            self._keys = {key_id(key): key for key in keys}
        self.ids: tuple[str | None, ...] = tuple(self._keys) or (None,)  # None stands for plain packs

    def __bool__(self) -> bool:
        return bool(self._keys)

    def __repr__(self) -> str:
        return f"Keyring({self.ids})"

    @property
    def writing_id(self) -> str | None:
        return self.ids[0]

    def sign(self, message: bytes) -> bytes:
        """Return a MAC under a key that is derived from the first, and is used for nothing that is stored."""
        key = blake3(next(iter(self._keys.values())), derive_key_context="kvoffload 2026 service proof").digest()
        return blake3(message, key=key).digest()

    def with_plain(self) -> Keyring:
        """Return one that reads plain packs too: to check them, or because an operator vouches for them."""
        wider = copy.copy(self)
        wider.ids = (*self._keys, None)
        return wider

    def can_read(self, header: Header) -> bool:
        """Return whether the header names one of these keys. That is quick, and proves nothing yet."""
        return header.key_id in self.ids

    def trusts(self, header: Header) -> bool:
        """Return whether the header is readable and, if it is encrypted, was written by a holder of its key."""
        return self.can_read(header) and ((cipher := self.cipher(header)) is None or cipher.is_authentic())

    def cipher(self, header: Header) -> PackCipher | None:
        """Return None for a plain pack. A pack that is not readable is an error, but no damage."""
        if not self.can_read(header):
            raise StoreError(f"a pack is {self.mismatch(header.key_id)}")
        if header.key_id is None:
            return None
        from kvoffload.format.cipher import PackCipher

        return PackCipher(self._keys[header.key_id], header)

    def tokens(self, header: Header, stored: bytes) -> bytes:
        """Return the packed token ids, from those that `decode_head` gives. Raise `DamageError` if they are forged."""
        cipher = self.cipher(header)
        return cipher.decrypt_tokens(stored) if cipher and header.has_tokens else stored

    def mismatch(self, key_id: str | None) -> str:
        """Return why KV under this key id is not readable, as the end of a sentence."""
        if key_id is None:
            return "not encrypted, so anybody could have written it"
        return f"encrypted under key {key_id}, " + (
            "which encryption_key_file does not hold" if self else "and encryption_key_file is not set"
        )


NO_KEYS = Keyring()
