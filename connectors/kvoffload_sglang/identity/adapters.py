"""Which weights stand behind each of SGLang's adapter ids."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvoffload.connector.files import Reading
from kvoffload.connector.refusals import Refusal
from kvoffload.keys import Lora


class Adapters:
    """An id that ever stands for two sets of weights is refused, since SGLang's own cache may hold KV of either."""

    def __init__(self, memo_dir: Path | None) -> None:
        self.found: dict[str, Lora | Refusal] = {}
        self.loads = 0  # the same on all ranks
        self.is_loading = False
        self._memo_dir = memo_dir
        self._reading: Reading | None = None

    def load(self, load: Callable[[Any, Any], Any], manager: Any, adapter: Any) -> Any:
        """Have SGLang's `LoRAManager` load an adapter, while its files are fingerprinted."""
        self.is_loading, self._reading = True, None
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
        """An id of the hub has a folder only once SGLang has downloaded it."""
        if self._reading is None and (folder := Path(path)).is_dir():
            with contextlib.suppress(OSError):
                files = (file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
                self._reading = Reading(folder, files, self._memo_dir)

    def note_tensors(self, adapter: Any) -> None:
        self._bind(adapter, Refusal("adapter_unknown", f"adapter {adapter.lora_name!r} was not loaded from files"))

    def _bind(self, adapter: Any, found: Lora | Refusal) -> None:
        self.loads += 1
        if self.found.setdefault(adapter.lora_id, found) != found:
            cause = f"adapter {adapter.lora_name!r} has stood for two sets of weights in this engine"
            self.found[adapter.lora_id] = Refusal("adapter_changed", cause)


def _detach_from_files(adapter: Any) -> None:
    """The tensors may still map the file, and would follow it if it were overwritten."""
    layers = (layer.weights for layer in adapter.layers)
    for tensors in (*layers, adapter.embedding_layers, adapter.added_tokens_embeddings):
        tensors.update({name: tensor.clone() for name, tensor in tensors.items()})
