"""What the scheduler knows of adapters.

A lookup comes before any worker has loaded the adapter, so the scheduler fingerprints the files to predict the digest.
Workers check that prediction at every load and save, and what they report replaces it.
"""

from concurrent.futures import Future
from pathlib import Path
from typing import Any

from kvoffload.connector.files import in_background
from kvoffload.connector.refusals import Refusal
from kvoffload_vllm.identity.adapters import AdapterName, digest_on_disk, reads_fused_experts


class AdapterDigests:
    def __init__(self, ranks: int) -> None:
        self.memo_dir: Path | None = None
        self._ranks = ranks
        self._predictions: dict[AdapterName, Future[str]] = {}
        self._reports: dict[AdapterName, dict[int, str]] = {}
        self._refused: dict[AdapterName, Refusal] = {}
        self._first_with_id: dict[tuple[str, int], AdapterName] = {}

    def note(self, lora_request: Any) -> AdapterName:
        adapter = AdapterName.of(lora_request)
        # vLLM takes requests with one name and id for the same adapter, so a worker may never see the second path.
        first = self._first_with_id.setdefault((adapter.name, lora_request.lora_int_id), adapter)
        if first != adapter:
            for each in (first, adapter):
                self._refused.setdefault(each, each.refusal("adapter_changed", "shares its id with another path"))
        if adapter not in self._predictions and adapter not in self._reports:
            fused = reads_fused_experts(lora_request)
            self._predictions[adapter] = in_background(lambda: digest_on_disk(adapter.path, fused, self.memo_dir))
        return adapter

    def apply_updates(self, rank: int, adapter: AdapterName, found: str | Refusal) -> None:
        if isinstance(found, Refusal):
            self._refused.setdefault(adapter, found)
            return
        reports = self._reports.setdefault(adapter, {})
        reports[rank] = found
        if len(set(reports.values())) > 1:
            self._refused.setdefault(adapter, adapter.refusal("adapter_changed", "differs between ranks"))

    def digest(self, adapter: AdapterName) -> str | Refusal | None:
        """Return an adapter's digest or why it has none, or None while its files are being read."""
        if adapter in self._refused:
            return self._refused[adapter]
        if adapter in self._reports:
            return next(iter(self._reports[adapter].values()))
        prediction = self._predictions[adapter]
        if not prediction.done():
            return None
        error = prediction.exception()
        return adapter.refusal("adapter_unknown", f"has no fingerprint yet: {error}") if error else prediction.result()

    def is_agreed(self, adapter: AdapterName) -> bool:
        """One rank's KV depends on the others' weights, so none of several may save on its own word."""
        return self._ranks == 1 or len(self._reports.get(adapter, ())) == self._ranks
