"""Which weights stand behind each adapter in a worker.

A worker knows an adapter by id and reads its path again after an eviction, while the engine's own prefix cache knows
it by name and path. So a name and path is bound to the first weights used for it, and if other weights ever are, it
is refused for the rest of the engine's life: that cache may then hold KV from either.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from blake3 import blake3

from kvoffload.connector.files import Reading, in_background
from kvoffload.connector.refusals import Refusal
from kvoffload.keys.encoding import field
from kvoffload.keys.fingerprint import fingerprint
from kvoffload_vllm import hooks
from kvoffload_vllm.hooks import Around


class AdapterName(NamedTuple):
    name: str
    path: str

    @classmethod
    def of(cls, lora_request: Any) -> "AdapterName":
        return cls(lora_request.lora_name, lora_request.lora_path)

    def refusal(self, reason: str, cause: str) -> Refusal:
        return Refusal(reason, f"adapter {self.name!r} at {self.path!r} {cause}")


class Claim(NamedTuple):
    """The adapter that the scheduler keyed a request by, for each worker to hold against its own."""

    adapter: AdapterName
    lora_id: int
    fused_experts: bool
    digest: str


def digest_on_disk(path: str, fused_experts: bool, memo_dir: Path | None) -> str:
    """The digest that a worker would find if it loaded the adapter now."""
    return _as_read(fingerprint(path, memo_dir=memo_dir), fused_experts)


def reads_fused_experts(lora_request: Any) -> bool:
    return bool(getattr(lora_request, "is_3d_lora_weight", False))


def _as_read(digest: str, fused_experts: bool) -> str:
    return blake3(field("fused_experts", digest)).hexdigest() if fused_experts else digest


class Adapters:
    def __init__(self, memo_dir: Path | None) -> None:
        self._memo_dir = memo_dir
        self._on_disk: dict[AdapterName, Future[str]] = {}
        self._list_loaded: Callable[[], set[int]] = set
        self._loaded: dict[int, str | Refusal] = {}
        self._readings: dict[int, Reading] = {}
        self._bound: dict[AdapterName, str | Refusal] = {}
        self._news: dict[AdapterName, str | Refusal] = {}

    def watch(self, manager: Any) -> None:
        """Hook vLLM's `WorkerLoRAManager`."""

        def activate_and_bind(activate: Around, requests: Iterable[Any], *args: Any, **kwargs: Any) -> None:
            activate(requests, *args, **kwargs)
            for request in filter(None, requests):
                self._bind_loaded(AdapterName.of(request), request.lora_int_id)

        hooks.wrap("WorkerLoRAManager._load_adapter", self._load, manager)
        hooks.wrap("WorkerLoRAManager.set_active_adapters", activate_and_bind, manager)
        self._list_loaded = lambda: manager.list_adapters()

    def is_pending(self, claim: Claim) -> bool:
        """Whether `check` must wait for a digest. The first request's KV is loaded before its adapter is."""
        if claim.adapter in self._bound or claim.lora_id in self._list_loaded():
            return False
        if claim.adapter not in self._on_disk:
            read = functools.partial(digest_on_disk, claim.adapter.path, claim.fused_experts, self._memo_dir)
            self._on_disk[claim.adapter] = in_background(read)
        return not self._on_disk[claim.adapter].done()

    def check(self, claim: Claim, saving: bool) -> Refusal | None:
        """Return why KV may not be loaded or saved under this claim of an adapter, or None. It does no I/O."""
        if saving or claim.lora_id in self._list_loaded():
            self._bind_loaded(claim.adapter, claim.lora_id)
        elif claim.adapter not in self._bound:
            if self.is_pending(claim):
                return claim.adapter.refusal("adapter_unknown", "has no fingerprint yet")
            if error := (digest := self._on_disk.pop(claim.adapter)).exception():
                return claim.adapter.refusal("adapter_unknown", f"cannot be read: {error}")
            self._bind(claim.adapter, digest.result())
        bound = self._bound[claim.adapter]
        if isinstance(bound, Refusal):
            return bound
        return None if bound == claim.digest else _differs(claim)

    def is_bound_to(self, claim: Claim) -> bool:
        """Whether the adapter has only ever stood for the claimed weights, even if it is no longer loaded."""
        return self._bound.get(claim.adapter) == claim.digest

    def files_check(self, claim: Claim) -> Callable[[], Refusal | None]:
        """Return a check for a save, to run on another thread after the step.

        Ranks evict on their own, so another may just have read new files, and this rank's KV depends on it.
        """
        reading = self._readings[claim.lora_id]

        def check() -> Refusal | None:
            with contextlib.suppress(OSError):  # gone, so that no rank can have read them
                return _differs(claim) if reading.changed() else None
            return None

        return check

    def take_updates(self) -> dict[AdapterName, str | Refusal]:
        news, self._news = self._news, {}
        return news

    def _load(self, load: Callable[[Any], Any], request: Any) -> Any:
        from vllm.lora.utils import get_adapter_absolute_path

        name, reading = AdapterName.of(request), None
        found: str | Refusal = name.refusal("adapter_unknown", "was not loaded from files")
        if getattr(request, "_lora_tensors", None) is None:
            # Resolved once for both of us, since a hub id may name another commit a moment later.
            folder = Path(get_adapter_absolute_path(request.lora_path))
            if folder.is_dir():
                request = msgspec.structs.replace(request, lora_path=str(folder))
                with contextlib.suppress(OSError):
                    reading = Reading(folder, folder.glob("adapter_*.*"), self._memo_dir)
        adapter = load(request)
        self._readings.pop(request.lora_int_id, None)
        if reading:
            try:
                _detach_from_files(adapter)
                found = _as_read(reading.finish()[0], reads_fused_experts(request))
                self._readings[request.lora_int_id] = reading
            except Exception as error:
                found = name.refusal("adapter_unknown", f"has no fingerprint: {error}")
        self._loaded[request.lora_int_id] = found
        self._bind(name, found)
        return adapter

    def _bind_loaded(self, name: AdapterName, lora_id: int) -> None:
        self._bind(name, self._loaded.get(lora_id) or name.refusal("adapter_unknown", "was not seen being loaded"))

    def _bind(self, name: AdapterName, found: str | Refusal) -> None:
        bound = self._bound.get(name)
        if bound == found or isinstance(bound, Refusal):
            return
        if bound is not None:
            found = name.refusal("adapter_changed", "has stood for two sets of weights in this engine")
        self._bound[name] = self._news[name] = found


def _differs(claim: Claim) -> Refusal:
    return claim.adapter.refusal("adapter_changed", "is not on disk what it is in the engine")


def _detach_from_files(adapter: Any) -> None:
    """Unless they were pinned, the tensors may still map the file, and would follow it if it were overwritten."""
    for layer in adapter.loras.values():
        for name, value in vars(layer).items():
            if hasattr(value, "is_pinned") and not value.is_pinned():
                setattr(layer, name, value.clone())
