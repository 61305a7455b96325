"""Which weights stand behind each of SGLang's adapter ids."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvoffload.connector.files import Reading
from kvoffload.connector.refusals import Refusal
from kvoffload.keys import Lora


class Adapters:
    """The adapters' digests. An id that has stood for two is refused, since the tree may hold KV of either."""

    def __init__(self, memo_dir: Path | None) -> None:
        self._found: dict[str, Lora | Refusal] = {}
        self.loads = 0  # the same on all ranks
        self.is_loading = False
        self._memo_dir = memo_dir
        self._reading: Reading | None = None
        self._manager: Any = None

    def identities(self) -> dict[str, Lora | Refusal]:
        """Return each adapter's name and digest by its id, or why it has none. Call it once the engine has started."""
        return {
            lora_id: self._refusal_if_partial(lora_id, found) or found if isinstance(found, Lora) else found
            for lora_id, found in self._found.items()
        }

    def load(self, load: Callable[[Any, Any], Any], manager: Any, adapter: Any) -> Any:
        """Have SGLang's `LoRAManager` load an adapter, while its files are fingerprinted."""
        self.is_loading, self._reading, self._manager = True, None, manager
        self.note_folder(adapter.lora_path)
        try:
            result = load(manager, adapter)
        finally:
            self.is_loading = False
        try:
            if self._reading is None:
                raise FileNotFoundError("it is in no local folder")
            _detach_from_files(manager.loras[adapter.lora_id])
            self._bind(adapter, Lora(adapter.lora_name, self._reading.finish()[0]))
        except Exception as error:
            self._bind(
                adapter, Refusal("adapter_unknown", f"adapter {adapter.lora_name!r} has no fingerprint: {error}")
            )
        return result

    def note_folder(self, path: str) -> None:
        """Start fingerprinting the adapter's folder. An id of the hub has one only once SGLang has downloaded it."""
        if self._reading is None and (folder := Path(path)).is_dir():
            with contextlib.suppress(OSError):
                files = (file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
                self._reading = Reading(folder, files, self._memo_dir)

    def note_tensors(self, adapter: Any) -> None:
        self._bind(adapter, Refusal("adapter_unknown", f"adapter {adapter.lora_name!r} was not loaded from files"))

    def _refusal_if_partial(self, lora_id: str, lora: Lora) -> Refusal | None:
        """SGLang skips weights outside its target modules, so the same files would give other KV in another engine."""
        if (adapter := self._manager.loras.get(lora_id)) is None:
            return None
        names = [*adapter.embedding_layers, *(name for layer in adapter.layers for name in layer.weights)]
        if all(any(module in name for module in self._manager.target_modules) for name in names):
            return None
        return Refusal("adapter_unknown", f"adapter {lora.name!r} has weights outside --lora-target-modules")

    def _bind(self, adapter: Any, found: Lora | Refusal) -> None:
        self.loads += 1
        if self._found.setdefault(adapter.lora_id, found) != found:
            cause = f"adapter {adapter.lora_name!r} has stood for two sets of weights in this engine"
            self._found[adapter.lora_id] = Refusal("adapter_changed", cause)


def _detach_from_files(adapter: Any) -> None:
    """Copy the adapter's tensors, which may still map its file and would change if that were overwritten."""
    layers = (layer.weights for layer in adapter.layers)
    for tensors in (*layers, adapter.embedding_layers, adapter.added_tokens_embeddings):
        tensors.update({name: tensor.clone() for name, tensor in tensors.items()})
