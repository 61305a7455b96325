"""The bundle: packs in one stream, the hottest first.

magic (8) | format (u32)
frames, each of a length (u64) and as many bytes: a JSON manifest of namespaces and pins, then whole packs
a length of zero | XXH3-128 of all that came before
"""

import json
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import msgspec
import numpy as np
import xxhash

from kvoffload.errors import DamageError, InputError
from kvoffload.format.buffers import Bytes, aligned_bytes
from kvoffload.format.header import (
    PAGE_BYTES,
    PREAMBLE,
    Header,
    decode_head,
    head_length,
)
from kvoffload.format.keyring import NO_KEYS, Keyring
from kvoffload.format.pack import build_pack, valid_blocks
from kvoffload.keys import Chain, Lora, Namespace
from kvoffload.keys.hashing import TOKEN_BYTES
from kvoffload.maintenance import bundle_pins
from kvoffload.maintenance.copy.ends import ReadResult, Segment
from kvoffload.tiers.records import Pin
from kvoffload.units import MIB

_MAGIC = b"KVOBNDL\n"
_FORMAT = 3
# In formats 1 and 2 the manifest is a list of namespaces, and one of this key schema holds the pins in its traits.
_SCHEMA_OF_PINS = 2**31 - 1
_START, _LENGTH = struct.Struct("<8sI"), struct.Struct("<Q")
_MAX_MANIFEST_BYTES = 64 * MIB
_MAX_MANIFEST_VALUES = 4_000_000
_MAX_CHAIN_TOKENS = 2**25
_CHUNK_BYTES = MIB // 4  # stays in the CPU's cache between the read and the checksum


class BundleWriter:
    """The destination of an export."""

    def __init__(self, stream: IO[bytes] | None, *, compress: bool, keyring: Keyring) -> None:
        """`stream` is None in a dry run."""
        self._stream, self._compress, self._keyring = stream, compress, keyring
        self._checksum = xxhash.xxh3_128()

    def begin(self, namespaces: Sequence[Namespace], pins: Sequence[Pin] = ()) -> None:
        described = [namespace.to_dict() for namespace in namespaces]
        manifest = json.dumps({"namespaces": described, "pins": msgspec.to_builtins(pins)}).encode()
        self._write(_START.pack(_MAGIC, _FORMAT), _LENGTH.pack(len(manifest)), manifest)

    def end(self) -> None:
        self._write(_LENGTH.pack(0))
        self._write(self._checksum.digest())

    def room(self) -> None:
        return None

    def is_encrypted(self) -> bool:
        return bool(self._keyring)

    def keeps_tokens(self) -> bool:
        return True

    def bars(self, header: Header) -> bool:
        return False

    def put(self, chain: Chain, part: int, start: int, blocks: Bytes, wait_for_turn: Callable[[], None]) -> None:
        pack = build_pack(chain, part, start, blocks, compress=self._compress, keep_tokens=True, keyring=self._keyring)
        wait_for_turn()
        self._write(_LENGTH.pack(pack.size), pack.head, pack.payload.data)

    def touch(self, chain: Chain) -> None:
        """Do nothing: the order of the packs already says which are hottest."""

    def _write(self, *pieces: bytes | memoryview) -> None:
        assert self._stream is not None
        for piece in pieces:
            self._checksum.update(piece)
            self._stream.write(piece)


class BundleReader:
    """The source of an import. It goes through the stream once to check it, and then reads packs where they lie."""

    def __init__(self, stream: IO[bytes], name: str, spool: IO[bytes] | None, keyring: Keyring = NO_KEYS) -> None:
        """A stream that can be read only once is copied to `spool`."""
        self._stream, self._name, self._spool, self._keyring = stream, name, spool, keyring
        self._checksum = xxhash.xxh3_128()
        self._position = 0 if spool else stream.tell()
        self.namespaces, pins = self._read_manifest()
        try:
            self.pins = msgspec.convert(pins, list[Pin])
            bundle_pins.check(self.pins, self.namespaces)
        except ValueError as error:
            raise self._bad(f"its pins are damaged: {error}") from None

    def segments(self) -> Iterator[Segment]:
        """Yield each pack's place. Raises `InputError` for a bad bundle, perhaps only at its very end."""
        chunk = memoryview(bytearray(_CHUNK_BYTES))
        while length := self._take_length():
            offset = self._position
            try:
                head = self._take(PREAMBLE.size)
                head += self._take(head_length(head) - len(head))
                header = decode_head(head)[0]
                self._check(header, length - len(head))
            except DamageError as error:
                raise self._bad(f"the pack at byte {offset} is damaged: {error}") from None
            for left in range(length - len(head), 0, -len(chunk)):
                self._fill(chunk[:left])
            yield Segment(header, header.blocks, ((header.blocks, -offset),), offset)
        if self._checksum.digest() != self._take(self._checksum.digest_size):
            raise self._bad("it fails its checksum")
        if self._stream.read(1):
            raise self._bad("more bytes follow its end")
        if self._spool:
            self._spool.flush()

    def read(self, segment: Segment, first: int, stop: int) -> ReadResult:
        header, descriptor = segment.header, (self._spool or self._stream).fileno()
        try:
            head = os.pread(descriptor, head_length(os.pread(descriptor, PAGE_BYTES, segment.offset)), segment.offset)
            tokens = self._keyring.tokens(header, decode_head(head)[1])
        except DamageError:  # the file has changed since it was checked
            return ReadResult(np.empty((0, 0), np.uint8))
        stored = aligned_bytes(header.payload_bytes(stop) - header.payload_bytes(first))
        length = os.preadv(descriptor, [stored.data], segment.offset + len(head) + header.payload_bytes(first))
        out = None if header.is_verbatim else aligned_bytes((stop - first) * header.block_bytes)
        is_whole = len(tokens) == TOKEN_BYTES * header.blocks * header.block_tokens
        return ReadResult(
            valid_blocks(header, first, stored[:length], out, self._keyring), tokens=tokens if is_whole else b""
        )

    def _read_manifest(self) -> tuple[dict[str, Namespace], Any]:
        """Return the namespaces by id, and the pins as they were in the JSON."""
        try:
            magic, version = _START.unpack(self._take(_START.size))
        except InputError:
            magic = version = None
        if magic != _MAGIC:
            raise InputError(f"{self._name} is not a bundle from `kvoffload export` (if it is compressed, expand it)")
        if version not in range(1, _FORMAT + 1):
            newest = f"this kvoffload reads up to {_FORMAT}"
            raise InputError(f"{self._name} has format {version} and {newest}: upgrade kvoffload")
        if (length := self._take_length()) > _MAX_MANIFEST_BYTES:
            raise self._bad("its manifest claims an absurd size")
        manifest = self._take(length)
        if sum(map(manifest.count, b",[{")) > _MAX_MANIFEST_VALUES:  # each takes far more memory than text
            raise self._bad(f"its manifest has more than {_MAX_MANIFEST_VALUES:,} values")
        try:
            content = json.loads(manifest)
            namespaces = list(map(Namespace.from_dict, content["namespaces"] if version == _FORMAT else content))
            listed = (it.traits["pins"] for it in namespaces if it.key_schema == _SCHEMA_OF_PINS)
            return {it.id: it for it in namespaces}, content["pins"] if version == _FORMAT else next(listed, [])
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise self._bad(f"its manifest is damaged: {error}") from None

    def _check(self, header: Header, payload_bytes: int) -> None:
        if not self._keyring.can_read(header):
            remedy = "" if header.key_id else ": if you vouch for it, pass --trust-source"
            raise InputError(
                f"nothing was imported, since {self._name} is {self._keyring.mismatch(header.key_id)}{remedy}"
            )
        if not self._keyring.trusts(header):
            raise DamageError("its header fails authentication")
        namespace = self.namespaces.get(header.namespace)
        if namespace is None or header.part >= len(namespace.parts):
            raise DamageError("the bundle does not describe its namespace")
        part = namespace.parts[header.part]
        described = (namespace.key_schema, namespace.block_tokens, part.dtype, part.block_bytes)
        if (header.key_schema, header.block_tokens, header.dtype, header.block_bytes) != described:
            raise DamageError("it does not fit its namespace")
        if payload_bytes != header.payload_bytes(header.blocks):
            raise DamageError("its length does not fit its header")
        if header.depth * header.block_tokens > _MAX_CHAIN_TOKENS or (header.parent is None) != (header.depth == 0):
            raise DamageError("it claims an absurd place in its chain")
        try:
            Lora(header.adapter or "", header.adapter_digest or "0")
        except InputError as error:
            raise DamageError(str(error)) from None

    def _take_length(self) -> int:
        return int(_LENGTH.unpack(self._take(_LENGTH.size))[0])

    def _take(self, size: int) -> bytes:
        self._fill(memoryview(data := bytearray(size)))
        return bytes(data)

    def _fill(self, room: memoryview) -> None:
        count = self._stream.readinto(room)  # type: ignore[attr-defined]
        self._position += count
        if count < len(room):
            raise self._bad(f"it is cut short at byte {self._position}")
        self._checksum.update(room)
        if self._spool:
            self._spool.write(room)

    def _bad(self, why: str) -> InputError:
        return InputError(f"{self._name} is a bad bundle, so nothing was imported: {why}")
