"""Finds out whether a running model is still the one that was loaded, by a digest of all of it."""

import re
from collections.abc import Callable, Iterable, Sequence

import torch
from blake3 import blake3
from torch import nn

from kvoffload.connector.model_code import ModelCode, helpers_of, named_modules
from kvoffload.connector.tensor_digests import digest_tensors

# Tensors that a module holds besides its parameters and buffers, and that a step writes before it reads them.
_SCRATCH = re.compile(r"(^|_)(kv_caches?|buf|buffers?|workspace|scratch)($|_)")
_SCALARS = frozenset({type(None), bool, int, float, str})

IsScratch = Callable[[nn.Module, str], bool]


class ModelWatch:
    """Compares the models with what they were when the watch began, which must be after the engine's warm-up.

    Call `suspect` before anything that could change them, and `check` before the next step, load or save.

    Parameters, buffers and code count whoever changed them. A module's other attributes count if they changed between
    `suspect` and `check`, since a forward pass keeps its running state in them too.
    """

    def __init__(self, models: Callable[[], Sequence[nn.Module]], is_scratch: IsScratch = lambda *_: False) -> None:
        """`is_scratch(module, name)` leaves out the buffers and other tensors that every step writes anew."""
        self.version: str | None = None  # the digest of the weights, if they are not those that the watch began with
        self.code_change: str | None = None  # what changed and after which call; never cleared
        self.is_asleep = False
        self._models, self._is_scratch = models, is_scratch
        self._code = ModelCode(models())
        weights = _weights(models(), is_scratch)
        # Whether the latest digest covers all weights. Some kernels move a weight into a handle of their own.
        self.is_whole = _is_whole(weights, models())
        self._first_values, self._first_settings = _values(models(), is_scratch), _settings(models())
        self._changed_values: dict[str, object] = {}
        self._changed_settings: dict[str, object] = {}
        self._before: dict[str, object] | None = None  # the attributes, since a call that may change them
        self._call: str | None = None
        self.first_version = self._digest(weights)

    @property
    def is_in_doubt(self) -> bool:
        return self._call is not None

    def suspect(self, call: str) -> None:
        """Note that `call` is about to run."""
        if self._before is None:
            self._before = _settings(self._models()) | _values(self._models(), self._is_scratch)
        self._call = call

    def doubt(self, sign: str) -> None:
        """Note a sign that the model may have been changed from outside."""
        self._call = self._call or sign

    def fall_asleep(self) -> None:
        """Call it before the weights' memory may be unmapped, when reading it would kill the process."""
        if not self.is_asleep:
            self.suspect("sleep")
            self._note_changed_attributes()
            self.is_asleep = True

    def wake(self) -> None:
        self.is_asleep = False

    def check(self) -> None:
        """Bring `version` and `code_change` up to date. It does nothing unless there is a doubt, or during sleep."""
        if self._call is None or self.is_asleep:
            return
        if change := ModelCode(self._models()).change_since(self._code):
            self.code_change = self.code_change or f"{change} changed in the running engine, by {self._call} or before"
        self._note_changed_attributes()
        weights = _weights(self._models(), self._is_scratch)
        digest, self.is_whole = self._digest(weights), _is_whole(weights, self._models())
        self.version = None if digest == self.first_version else digest
        self._call = self._before = None

    def _note_changed_attributes(self) -> None:
        if self._before is None:
            return
        values, settings = _values(self._models(), self._is_scratch), _settings(self._models())
        self._changed_values |= {name: it for name, it in values.items() if it != self._before.get(name)}
        self._changed_settings |= {name: it for name, it in settings.items() if it != self._before.get(name)}
        self._before = settings | values

    def _digest(self, weights: dict[str, bytes | None]) -> str:
        # Settings such as paths differ between replicas, so only their changes count. New ones are a trainer's notes.
        first = self._first_settings
        settings = {name: it for name, it in self._changed_settings.items() if it != first.get(name, it)}
        values = {name: self._changed_values.get(name, it) for name, it in self._first_values.items()}
        described = [sorted(it.items()) for it in (weights, values, settings)]
        return blake3(ascii(described).encode(), derive_key_context="kvoffload model digest 1").hexdigest()


def _weights(models: Sequence[nn.Module], is_scratch: IsScratch) -> dict[str, bytes | None]:
    return _digest_once(
        (f"{path}.{name}", tensor)
        for path, module in named_modules(models)
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and (name in module._parameters or not is_scratch(module, name))
    )


def _values(models: Sequence[nn.Module], is_scratch: IsScratch) -> dict[str, object]:
    """Tensors and floats that are plain attributes. Engines derive some from the weights, as for MLA and FP8 scales."""
    tensors: list[tuple[str, torch.Tensor]] = []
    floats: dict[str, object] = {}
    for path, module in named_modules(models):
        for name, value in vars(module).items():
            if (kind := type(value)) in _SCALARS and kind is not float:
                continue
            if kind is float:
                floats[f"{path}.{name}"] = repr(value)
            elif isinstance(value, torch.Tensor | list | tuple) and not (
                _SCRATCH.search(name) or is_scratch(module, name)
            ):
                items = enumerate([value] if isinstance(value, torch.Tensor) else value)
                tensors += [(f"{path}.{name}[{at}]", it) for at, it in items if isinstance(it, torch.Tensor)]
    # An elastic KV cache has unmapped pages, and some layers keep views of it under other names.
    caches = (vars(module).get("kv_cache") for _, module in named_modules(models))
    views = (it for cache in caches for it in (cache if isinstance(cache, list | tuple) else [cache]))
    of_kv = {_storage_of(it) for it in views if isinstance(it, torch.Tensor)} - {0}
    return floats | _digest_once((name, it) for name, it in tensors if _storage_of(it) not in of_kv)


def _storage_of(tensor: torch.Tensor) -> int:
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else 0


def _settings(models: Sequence[nn.Module]) -> dict[str, object]:
    """The numbers, flags and texts of the modules and of their helpers."""
    owners: dict[int, tuple[str, object]] = {}
    for path, module in named_modules(models):
        for label, owner in ((path, module), *((f"{path}.{name}", it) for name, it in helpers_of(module))):
            owners.setdefault(id(owner), (label, owner))
    return {
        f"setting {label}.{name}": repr(value)
        for label, owner in owners.values()
        for name, value in vars(owner).items()
        if type(value) in _SCALARS or (type(value) is tuple and _SCALARS.issuperset(map(type, value)))
    }


def _digest_once(named: Iterable[tuple[str, torch.Tensor]]) -> dict[str, bytes | None]:
    """Digest a tensor once, however many modules share it."""
    tensors = dict(named)
    digests = digest_tensors({str(id(tensor)): tensor for tensor in tensors.values()})
    return {name: digests[str(id(tensor))] for name, tensor in tensors.items()}


def _is_whole(weights: dict[str, bytes | None], models: Sequence[nn.Module]) -> bool:
    parameters = (it for model in models for it in model.named_parameters())
    return None not in weights.values() and all(it.numel() for name, it in parameters if name.endswith("weight"))
