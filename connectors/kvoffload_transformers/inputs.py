"""Reads the arguments of `generate()` and of its first forward pass. Whatever is not understood is bypassed."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, GenerationConfig, GenerationMixin

from kvoffload import Chain, Lora, Media, Namespace, hash_media
from kvoffload_transformers.arguments import CHECKED, HARMLESS, OTHER_DECODING
from kvoffload_transformers.bypass import Bypass
from kvoffload_transformers.layout import CACHE_ARGUMENTS

_PIXELS = {"pixel_values": "image_token_id", "pixel_values_videos": "video_token_id"}
_MEDIA = {
    *_PIXELS,
    *("pixel_attention_mask", "image_sizes", "image_grid_thw", "image_position_ids", "spatial_shapes"),
    *("image_sizes_videos", "video_grid_thw", "second_per_grid_ts"),
}
_ENCODED_MEDIA = "mm_encoder_outputs"
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_PER_TOKEN = ("input_ids", "position_ids", "cache_position", *_TOKEN_TYPES)  # tokens are their last dimension
_MODEL_INPUTS = {*_PER_TOKEN, *_MEDIA, *CACHE_ARGUMENTS, "inputs_embeds", "attention_mask", "use_cache"}
_LISTED = _MODEL_INPUTS | CHECKED | HARMLESS
# A checkpoint's generation config may hold entries of its own, which `generate()` ignores.
_UNLISTED_OPTIONS = {name: default for name, default in vars(GenerationConfig()).items() if name not in _LISTED}


@dataclass(frozen=True)
class CallMedia:
    """The media of a call, which only the caller's own arguments to `generate()` show."""

    media: dict[str, Any]
    withheld: tuple[str, ...]  # pixels kept from generate(), which would encode them even for a hit


def prompt_length(kwargs: Mapping[str, Any]) -> int:
    given = (kwargs.get(name) for name in ("inputs_embeds", "input_ids"))
    return next((value.shape[1] for value in given if isinstance(value, torch.Tensor) and value.ndim > 1), 0)


def read_request(model: Any, kwargs: Mapping[str, Any]) -> CallMedia:
    given = {name: value for name, value in kwargs.items() if value is not None}
    configs = (given.get("generation_config"), model.generation_config)

    def option(name: str) -> Any:
        values = (given.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in values if value is not None), None)

    if model.config.is_encoder_decoder:
        raise Bypass("model", "an encoder-decoder model's KV is no function of a prefix")
    for name in OTHER_DECODING:
        if option(name) not in (None, False):
            raise Bypass("decoding", f"{name} is not supported")
    if option("cache_implementation") not in (None, "dynamic", "hybrid"):
        raise Bypass("cache_kind", f"cache_implementation={option('cache_implementation')!r} is not supported")
    if option("use_cache") is False:
        raise Bypass("cache_kind", "use_cache is off")
    unlisted = {name for name, default in _UNLISTED_OPTIONS.items() if option(name) not in (None, default)}
    for name in unlisted | (given.keys() - _LISTED):
        raise Bypass("arguments", f"{name} may change the KV in a way that keys do not cover")
    if "position_ids" in given and not _counts_from_zero(given["position_ids"]):
        raise Bypass("positions", "position_ids do not count up from zero")

    media = {name: given[name] for name in _MEDIA & given.keys()}
    tokens = given.get("input_ids")
    if media and (tokens is None or len(tokens) != 1 or "inputs_embeds" in given or "position_ids" in given):
        raise Bypass("media", "images need a batch of one, given as token ids without position_ids")
    one_sequence = (option("num_beams") or 1) == (option("num_return_sequences") or 1) == 1
    stock = type(model).generate is GenerationMixin.generate
    accepted = inspect.signature(model.forward).parameters
    deferrable = one_sequence and stock and {_ENCODED_MEDIA, *media} <= accepted.keys()
    return CallMedia(media, tuple(_PIXELS.keys() & media.keys()) if deferrable else ())


def with_withheld_media(request: CallMedia, inputs: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """The inputs of a forward pass that encodes the images itself."""
    if not request.withheld:
        return dict(inputs)
    media = {name: value.to(device) if torch.is_tensor(value) else value for name, value in request.media.items()}
    return {name: value for name, value in inputs.items() if name != _ENCODED_MEDIA} | media


def after_hit(prompt: "Prompt", inputs: Mapping[str, Any], cached_tokens: int) -> dict[str, Any]:
    """The inputs of a forward pass over the rest of the prompt. The mask goes on covering all of it."""
    rest = dict(inputs)
    for name in _PER_TOKEN:
        if rest.get(name) is not None:
            rest[name] = rest[name][..., cached_tokens:].contiguous()
    if rest.get("inputs_embeds") is not None:
        rest["inputs_embeds"] = rest["inputs_embeds"][:, cached_tokens:].contiguous()
    if prompt.media and cached_tokens > prompt.media.offset:
        return {name: value for name, value in rest.items() if name not in _MEDIA and name != _ENCODED_MEDIA}
    return rest


@dataclass(frozen=True)
class Prompt:
    """A forward pass's prompt, which PEFT, token healing or a beam search may have made of the arguments."""

    values: torch.Tensor  # token ids [batch, tokens] or embeddings [batch, tokens, width], on the host
    media: Media | None  # all images and clips as one item, since only the model knows which pixels go where
    typed: bool  # token types mark the images

    @property
    def length(self) -> int:
        return self.values.shape[1]

    def chains(self, namespace: Namespace, lora: Lora | None, cache_salt: str | None) -> list[Chain]:
        embedded = self.values.ndim == 3
        return [
            namespace.chain(
                None if embedded else row,
                lora=lora,
                cache_salt=cache_salt,
                media=[self.media] if self.media else None,
                prompt_embeds=row if embedded else None,
            )
            for row in self.values
        ]

    def usable_blocks(self, present: int, block_tokens: int) -> int:
        """Return how many of the `present` blocks may be loaded: never the last token's, nor part of an image."""
        blocks = min(present, (self.length - 1) // block_tokens)
        if self.media and blocks * block_tokens < self.media.offset + self.media.length:
            # Behind a cache, models disagree on which tokens the types stand for, and a wrong guess is a wrong mask.
            return 0 if self.typed else min(blocks, self.media.offset // block_tokens)
        return blocks


def read_prompt(model: Any, request: CallMedia, inputs: Mapping[str, Any]) -> Prompt:
    given = {name: value for name, value in inputs.items() if value is not None and value is not False}
    for name in given.keys() - _MODEL_INPUTS - {_ENCODED_MEDIA, "return_dict", "logits_to_keep"}:
        raise Bypass("arguments", f"{name} may change the KV in a way that keys do not cover")
    if ("input_ids" in given) == ("inputs_embeds" in given):
        raise Bypass("arguments", "the model is not given either token ids or embeddings")
    values = given["input_ids" if "input_ids" in given else "inputs_embeds"].detach().cpu()
    if values.ndim != (2 if "input_ids" in given else 3):
        raise Bypass("arguments", f"the prompt has the shape {tuple(values.shape)}")
    if any(given[name].get_seq_length() for name in CACHE_ARGUMENTS if isinstance(given.get(name), Cache)):
        raise Bypass("cache_kind", "the cache already holds KV of unknown origin")
    mask = given.get("attention_mask")
    if mask is not None and not (torch.is_tensor(mask) and mask.shape == values.shape[:2] and (mask == 1).all()):
        raise Bypass("padding", "the prompt has padding or a mask of its own")

    prompt = Prompt(values, _read_media(model, request, given, values), any(name in given for name in _TOKEN_TYPES))
    positions = given.get("position_ids")
    if positions is not None:
        # Around images, a model may count in several dimensions, by the tokens and the sizes that keys cover.
        derived = prompt.media is not None and positions.ndim == 3
        if positions.shape[-1] != prompt.length or not (derived or _counts_from_zero(positions)):
            raise Bypass("positions", "position_ids do not count up from zero")
    return prompt


def _read_media(model: Any, request: CallMedia, given: Mapping[str, Any], values: torch.Tensor) -> Media | None:
    placeholders = torch.zeros(values.shape[:2], dtype=torch.bool)
    multimodal = False
    for pixels, token_name in _PIXELS.items():
        token = getattr(model.config, token_name, None)
        multimodal |= token is not None
        found = values == token if token is not None and values.ndim == 2 else torch.zeros_like(placeholders)
        if pixels in request.media and not found.any():
            raise Bypass("media", f"no placeholder token shows where {pixels} goes")
        placeholders |= found
    types = {name: given[name].cpu() for name in _TOKEN_TYPES if name in given}
    for name, kinds in types.items():
        if not multimodal or not torch.equal(kinds != 0, placeholders):
            raise Bypass("arguments", f"{name} marks something other than images")
    if not placeholders.any():
        if request.media:
            raise Bypass("media", f"no placeholder token shows where {min(request.media)} goes")
        return None
    if not (placeholders == placeholders[0]).all():
        raise Bypass("media", "images need a batch of one")
    first, last = placeholders[0].nonzero()[[0, -1], 0].tolist()
    content = request.media | {name: kinds[0, first : last + 1] for name, kinds in types.items()}
    return Media(hash_media(content), first, last + 1 - first)


def _counts_from_zero(positions: torch.Tensor) -> bool:
    return bool((positions == torch.arange(positions.shape[-1], device=positions.device)).all())
