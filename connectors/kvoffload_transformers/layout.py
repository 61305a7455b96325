"""How a model's KV cache maps to bytes: a token is one row, holding the keys and then the values of each layer."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from kvoffload_transformers.bypass import Bypass

BLOCK_TOKENS = 16
LAYOUT_VERSION = 1  # in every namespace: raise it when the order of bytes changes
CACHE_ARGUMENTS = ("cache", "past_key_values")  # the second is the older name


@dataclass(frozen=True)
class Slot:
    """The keys or the values of one layer, a tensor `[batch, heads, tokens, width]`."""

    heads: int
    width: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Slot":
        if tensor.ndim != 4:
            raise Bypass("cache_kind", f"the model caches tensors of {tensor.ndim} dimensions")
        return cls(tensor.shape[1], tensor.shape[3], tensor.dtype, tensor.device)

    @property
    def token_bytes(self) -> int:
        return self.heads * self.width * self.dtype.itemsize


@dataclass(frozen=True)
class Layout:
    slots: tuple[Slot, ...]
    windows: tuple[int | None, ...]  # of each layer

    @property
    def token_bytes(self) -> int:
        return sum(slot.token_bytes for slot in self.slots)

    @property
    def dtype(self) -> torch.dtype:
        """The type of a block's values, or bytes if keys and values differ in type, as under autocast."""
        dtypes = {slot.dtype for slot in self.slots}
        return dtypes.pop() if len(dtypes) == 1 else torch.uint8

    def check_cache(self, cache: Any) -> None:
        if _windows_of(cache) != self.windows:
            raise Bypass("cache_kind", "the cache was not made from the model's config")

    def check_states(self, states: Sequence[torch.Tensor], batch: int, tokens: int) -> None:
        if tuple(map(Slot.of, states)) != self.slots or any((len(s), s.shape[2]) != (batch, tokens) for s in states):
            raise Bypass("cache_kind", "the model cached something other than a key and a value for each token")

    def pack(self, states: Sequence[torch.Tensor], row: int, first_token: int, out: torch.Tensor) -> None:
        """Copy one sequence's tokens into `out`, which is host bytes `[tokens, token_bytes]`."""
        device = self.slots[0].device
        staging = out if device.type == "cpu" else torch.empty_like(out, device=device)
        for view, state in zip(self._views(staging), states, strict=True):
            view.copy_(state[row, :, first_token : first_token + len(out)])
        if staging is not out:
            out.copy_(staging)

    def fill(self, cache: Any, rows: torch.Tensor) -> None:
        """Give an empty cache the host bytes `[batch, tokens, token_bytes]`."""
        views = self._views(rows.to(self.slots[0].device))
        states = [view.to(slot.device) for view, slot in zip(views, self.slots, strict=True)]
        for layer, keys, values in zip(_layers(cache), states[::2], states[1::2], strict=True):
            layer.update(keys, values)

    def _views(self, rows: torch.Tensor) -> list[torch.Tensor]:
        pieces = rows.split([slot.token_bytes for slot in self.slots], dim=-1)
        return [
            piece.view(slot.dtype).unflatten(-1, (slot.heads, slot.width)).transpose(-3, -2)
            for piece, slot in zip(pieces, self.slots, strict=True)
        ]


def _windows_of(cache: Any) -> tuple[int | None, ...]:
    """Return each layer's sliding window. Subclasses raise `Bypass`, since they may keep more than keys and values."""
    if type(cache) is not DynamicCache or cache.offloading:
        kind = "an offloaded cache" if type(cache) is DynamicCache else type(cache).__name__
        raise Bypass("cache_kind", "use_cache is off" if cache is None else f"{kind} is not supported")
    for layer in _layers(cache):
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise Bypass("cache_kind", f"layers of kind {type(layer).__name__} are not supported")
    return tuple(getattr(layer, "sliding_window", None) for layer in _layers(cache))


def states_of(cache: Any) -> list[torch.Tensor]:
    return [state for layer in _layers(cache) for state in (layer.keys, layer.values)]


def _layers(cache: Any) -> list[Any]:
    """Return a cache's layers, less the stand-ins for those that read another layer's KV or have none."""
    return [layer for layer in cache.layers if type(layer) is not DummyLayer]


@contextmanager
def whole_history(cache: Any) -> Iterator[None]:
    """Within this, sliding layers keep every token, and only the model's mask limits what a token sees.

    So all of a prompt can be saved, and a pass that follows a hit sees just what a pass over the whole prompt does.
    """
    sliding = {at: layer for at, layer in enumerate(cache.layers) if type(layer) is DynamicSlidingWindowLayer}
    for at in sliding:
        cache.layers[at] = DynamicLayer()
    try:
        yield
    finally:
        for at, layer in sliding.items():
            whole, cache.layers[at] = cache.layers[at], layer
            if whole.is_initialized:
                layer.update(whole.keys, whole.values)


@torch.no_grad()
def measure(model: Any) -> Layout:
    """Learn the layout from a few tokens, and make sure that the model's KV is a function of the prefix alone."""
    windows = _windows_of(_empty_cache(model))
    prompts = torch.tensor([[11, 12, 13, 14, 15, 16], [11, 12, 13, 21, 22, 23]], device=model.device)
    shared = 3
    whole = _run(model, prompts, 0, lambda cache: None)
    layout = Layout(tuple(map(Slot.of, whole)), windows)
    if not _close([state[0, :, :shared] for state in whole], [state[1, :, :shared] for state in whole]):
        raise Bypass("model", "its attention is not causal")

    rows = torch.empty(len(prompts), shared, layout.token_bytes, dtype=torch.uint8)
    for row, out in enumerate(rows):
        layout.pack(whole, row, 0, out)
    if not _close(_run(model, prompts, shared, lambda cache: layout.fill(cache, rows)), whole):
        raise Bypass("model", "it computes other KV when it goes on from a cache")
    return layout


def _empty_cache(model: Any) -> Any:
    return DynamicCache(config=model.config.get_text_config(decoder=True))


def _run(model: Any, prompts: torch.Tensor, start: int, fill: Callable[[Any], None]) -> list[torch.Tensor]:
    cache = _empty_cache(model)
    accepted = inspect.signature(model.forward).parameters
    tokens = prompts[:, start:]
    optional = {
        "position_ids": torch.arange(start, prompts.shape[1], device=prompts.device).expand_as(tokens),
        "token_type_ids": torch.zeros_like(tokens),  # some models attend both ways among tokens of one type
        "logits_to_keep": 1,
        next((name for name in CACHE_ARGUMENTS if name in accepted), CACHE_ARGUMENTS[0]): cache,
    }
    with whole_history(cache):
        fill(cache)
        model(input_ids=tokens, use_cache=True, **{name: value for name, value in optional.items() if name in accepted})
        states = states_of(cache)
    if not states or any(state is None or state.shape[-2] != prompts.shape[1] for state in states):
        raise Bypass("cache_kind", "the model does not cache one key and one value for each token and layer")
    return states


def _close(ones: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> bool:
    tolerance = 0.01 if all(one.dtype.itemsize >= 4 for one in ones) else 0.1
    return all(
        torch.dist(one.float(), other.float()) <= tolerance * one.float().norm()
        for one, other in zip(ones, others, strict=True)
    )
