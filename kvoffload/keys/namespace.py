"""Namespaces, and the chains of keys that prompts have in them."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from blake3 import blake3

from kvoffload.errors import InputError
from kvoffload.keys import encoding
from kvoffload.keys.encoding import KEY_SCHEMA, checked_digest, checked_integer
from kvoffload.keys.hashing import TOKEN_BYTES, hash_blocks, pack_tokens
from kvoffload.keys.part import Part
from kvoffload.keys.tags import Lora, Media, tenant_digest

ID_BYTES = 16
MAX_PARTS = 2**16
VERSION_TRAIT = "kvoffload_weight_version"  # of weights that were written into a running engine


class Namespace:
    """Everything about an engine that decides the bytes of its KV. `model` is a label and takes no part in the id.

    Give `block_shape` and `dtype` for blocks of one part, or `parts` for several ranks or KV groups.
    """

    def __init__(
        self,
        model: str,
        weights: str,
        block_tokens: int,
        block_shape: Sequence[int] | None = None,
        dtype: object = None,
        traits: Mapping[str, Any] | None = None,
        *,
        parts: Iterable[Part] | None = None,
        key_schema: int = KEY_SCHEMA,
    ) -> None:
        if not isinstance(model, str):
            raise InputError(f"model must be text, not {model!r}")
        identity = {
            "key_schema": checked_integer("key_schema", key_schema, 1),
            "weights": checked_digest("weights", weights),
            "block_tokens": checked_integer("block_tokens", block_tokens, 1),
        }
        self._model = model
        self._parts = _checked_parts(block_shape, dtype, parts)
        identity |= {"parts": [asdict(part) for part in self._parts], "traits": _checked_traits(traits)}
        self._version: Mapping[str, Any] = dict((traits or {}).get(VERSION_TRAIT, ()))
        self._canonical = json.dumps(identity, sort_keys=True, separators=(",", ":"))
        self._weights, self._block_tokens, self._key_schema = weights.lower(), int(block_tokens), int(key_schema)
        self._id = blake3(encoding.field("namespace", self._canonical)).hexdigest(length=ID_BYTES)

    @property
    def id(self) -> str:
        return self._id

    @property
    def model(self) -> str:
        return self._model

    @property
    def weights(self) -> str:
        return self._weights

    @property
    def block_tokens(self) -> int:
        return self._block_tokens

    @property
    def key_schema(self) -> int:
        return self._key_schema

    @property
    def parts(self) -> tuple[Part, ...]:
        return self._parts

    @property
    def block_shape(self) -> tuple[int, ...]:
        """The shape of a block of the first part."""
        return self._parts[0].block_shape

    @property
    def dtype(self) -> str:
        """The dtype of the first part."""
        return self._parts[0].dtype

    @property
    def traits(self) -> dict[str, Any]:
        """A copy, since the id depends on them."""
        return dict(self.to_dict()["traits"])

    @property
    def lineage(self) -> str | None:
        """For updated weights, an id that all versions share whose engines are otherwise alike."""
        return self._version.get("lineage")

    @property
    def is_short_lived(self) -> bool:
        """Whether its KV is kept in RAM alone, since the next update of the weights will supersede it."""
        return not self._version.get("persist", True)

    def to_dict(self) -> dict[str, Any]:
        return {"model": self._model, **json.loads(self._canonical)}

    @classmethod
    def from_dict(cls, described: Mapping[str, Any]) -> Namespace:
        try:
            return cls(**{**described, "parts": [Part(**part) for part in described["parts"]]})
        except (KeyError, TypeError) as error:
            raise InputError(f"not the description of a namespace: {error}") from None

    def chain(
        self,
        tokens: Any,
        *,
        lora: Lora | None = None,
        cache_salt: str | None = None,
        media: Iterable[Media] | None = None,
        prompt_embeds: Any = None,
        lookahead: int = 0,
        resume: Chain | None = None,
        extra_key: str | None = None,
    ) -> Chain:
        """The keys of a prompt's full blocks.

        `prompt_embeds` is an array with a row per token (`tokens` may then be None), or a digest or None per block.
        `lookahead` is how many tokens past its end a block's KV depends on, as with some draft models.
        `resume` is an earlier chain of this very request, whose blocks are not hashed again if it has only grown.
        `extra_key` keeps requests apart as a salt does, but names no tenant.
        """
        if tokens is None and hasattr(prompt_embeds, "shape"):
            tokens = [0] * len(prompt_embeds)
        packed = pack_tokens(tokens)
        items = [media] if isinstance(media, Media) else list(media or ())
        if not (lora is None or isinstance(lora, Lora)):
            raise InputError(f"lora must be a Lora(name, digest), not {lora!r}")
        for name, text in (("cache_salt", cache_salt), ("extra_key", extra_key)):
            if not (text is None or isinstance(text, str)):
                raise InputError(f"{name} must be text, not {type(text).__name__}")
        if not all(isinstance(item, Media) for item in items):
            raise InputError("media must be a list of Media(content_id, offset, length)")
        tenant = tenant_digest(cache_salt) if cache_salt else None
        if resume is not None and (resume.namespace, resume.lora, resume.tenant) != (self, lora, tenant):
            raise InputError("resume is the chain of another request")
        extras = encoding.field("request", checked_integer("lookahead", lookahead, 0), repr(items), extra_key or "")
        # A request can be edited under the same id, and then its earlier hashes say nothing of it.
        continues = resume is not None and resume._hashed == _summary(extras, packed[: resume._hashed[0]])
        hashes = hash_blocks(
            packed,
            self._block_tokens,
            self._key_schema,
            lora=lora,
            cache_salt=cache_salt,
            media=items,
            prompt_embeds=prompt_embeds,
            lookahead=int(lookahead),
            known=resume.hashes if resume is not None and continues else (),
            extra_key=extra_key,
        )
        return Chain(
            self,
            hashes,
            lora=lora,
            tenant=tenant,
            tokens=None if tenant or extra_key else packed,
            has_media=bool(items) or prompt_embeds is not None,
            computed_at=resume.computed_at if resume is not None else time.time_ns(),
            _hashed=_summary(extras, packed),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Namespace) and self._id == other._id

    def __hash__(self) -> int:
        return hash(self._id)

    def __repr__(self) -> str:
        return f"Namespace({self._model!r}, id={self._id[:12]})"


@dataclass(frozen=True)
class Chain:
    """A prompt's full blocks in one namespace. It holds no raw salt or extra key, and no tokens beside one."""

    namespace: Namespace
    hashes: tuple[bytes, ...] = field(repr=False)
    lora: Lora | None = None
    tenant: str | None = None
    tokens: bytes | None = field(default=None, repr=False, compare=False)  # as pack_tokens gives them
    has_media: bool = field(default=False, compare=False)  # or embeddings: the tokens alone do not give these keys
    # When the oldest of its KV was computed, in ns since the epoch. A later purge bars it from the store.
    computed_at: int = field(default_factory=time.time_ns, compare=False)
    origin: str = field(default="engine", compare=False)
    must_be_written: bool = field(
        default=False, compare=False, kw_only=True
    )  # whatever the write budget, as for `warm`
    _hashed: tuple[int, bytes] = field(default=(0, b""), repr=False, compare=False)  # what `resume` checks
    # For groups with a window that this request reads only near its own end, as a drafter's: the first block it reads.
    tails: Mapping[int, int] = field(default_factory=dict, repr=False, compare=False, kw_only=True)
    # Set for a late copy, which gives RAM back what it left to an engine and is no use itself: when it was last used.
    last_used_at: int = field(default=0, repr=False, compare=False, kw_only=True)

    @cached_property
    def keys(self) -> list[bytes]:
        prefix = bytes.fromhex(self.namespace.id)
        return [prefix + block_hash for block_hash in self.hashes]

    def head(self, blocks: int) -> Chain:
        """The chain of the first `blocks` blocks."""
        return replace(self, hashes=self.hashes[: checked_integer("blocks", blocks, 0)])

    def first_read(self, part: int, blocks: int) -> int:
        """The first block of this part that a hit of so many blocks needs."""
        spec = self.namespace.parts[part]
        return 0 if spec.window is None else min(blocks, max(blocks - spec.window, self.tails.get(spec.group, 0)))

    def block_tokens(self, start: int, stop: int) -> bytes | None:
        """The packed tokens of these blocks, where they are known."""
        step = self.namespace.block_tokens * TOKEN_BYTES
        return None if self.tokens is None else self.tokens[start * step : stop * step]

    def __len__(self) -> int:
        return len(self.hashes)


def _summary(extras: bytes, tokens: bytes) -> tuple[int, bytes]:
    return len(tokens), blake3(extras + tokens).digest(length=16)


def _checked_parts(block_shape: Any, dtype: Any, parts: Iterable[Part] | None) -> tuple[Part, ...]:
    if parts is None:
        if block_shape is None or dtype is None:
            raise InputError("a namespace needs block_shape and dtype, or else parts")
        return (Part(block_shape=block_shape, dtype=dtype),)
    if block_shape is not None or dtype is not None:
        raise InputError("give block_shape and dtype, or parts, but not both")
    checked = tuple(parts)
    if not 0 < len(checked) <= MAX_PARTS or not all(isinstance(part, Part) for part in checked):
        raise InputError(f"parts must hold from 1 to {MAX_PARTS} Part objects")
    if len({(part.rank, part.group) for part in checked}) < len(checked):
        raise InputError("two parts have the same rank and group")
    return checked


def _checked_traits(traits: object) -> object:
    if traits is not None and not isinstance(traits, Mapping):
        raise InputError(f"traits must be a mapping, not {type(traits).__name__}")
    return _json_value(traits or {}, "traits")


def _json_value(value: object, where: str) -> object:
    """Refuses what JSON would blur, such as the key 1 with the key "1", or an object with its repr."""
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise InputError(f"the keys of {where} must be text")
        return {key: _json_value(item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item, where) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(f"{where} must be a JSON value, not {type(value).__name__}")
