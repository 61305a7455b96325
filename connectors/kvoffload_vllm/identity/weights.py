"""How a vLLM worker loads and reloads its weights."""

import contextlib
import datetime
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from blake3 import blake3

from kvoffload.connector.refusals import Refusal
from kvoffload.connector.sample import sample_parameters
from kvoffload.connector.weights import LoadedWeights

# Formats whose loaders read the files that they name and nothing else. Others stream, invent or keep copies.
_FILE_FORMATS = {
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt"),
    *("runai_streamer", "runai_streamer_sharded", "sharded_state"),
}
_OTHER_RANKS_TIMEOUT = datetime.timedelta(seconds=60)


class Weights(LoadedWeights):
    def __init__(self, worker: Any, weights_id: str | None, memo_dir: Path | None) -> None:
        super().__init__(weights_id, memo_dir)
        self._worker = worker

    def check(self) -> Refusal | None:
        super().check()
        if not self.is_as_loaded:
            self.changed("an update")
        return self.refusal

    def models(self) -> list[Any]:
        draft = self._worker.get_draft_model()
        return [self._worker.get_model(), *([] if draft is None else [draft])]

    @contextlib.contextmanager
    def loading(self, dummy: bool) -> Iterator[None]:
        """Surrounds the first load. The fingerprint starts when a loader knows its files, and runs beside it."""
        if self._weights_id:
            on_cpu = self._worker.device.type == "cpu"
            with self._sampling_before_packing() if on_cpu else contextlib.nullcontext():
                yield
            return
        config = self._worker.vllm_config
        draft_load_config = getattr(config.speculative_config, "draft_load_config", None)
        for load_config in (config.load_config, draft_load_config or config.load_config):
            load_format = "dummy" if dummy else load_config.load_format
            if load_format not in _FILE_FORMATS:
                self._refuse("weights_unknown", f"load format {load_format!r} does not read the model's own files")
        with _noticing_files(self._begin_reading):
            yield

    @contextlib.contextmanager
    def reloading(self) -> Iterator[None]:
        """Surrounds a reload from files, as after a deep sleep. The same files bring back the same identity."""
        self.suspect("reload_weights")
        self._readings = []
        with self.loading(dummy=False):
            yield
        digests = {digest for reading in self._readings for digest in self._finish(reading, "weights_changed")}
        # Under an id only the sample can tell, and it cannot see packed weights.
        if self._packed or not (self._weights_id or (digests and digests <= self._digests)):
            self.changed("reload_weights")

    @contextlib.contextmanager
    def _sampling_before_packing(self) -> Iterator[None]:
        """CPU kernels move linear weights into handles of their own, and leave the parameters empty."""
        from vllm.model_executor.model_loader import base_loader

        process = base_loader.process_weights_after_loading

        def sample_and_process(model: Any, *args: Any, **kwargs: Any) -> None:
            before = {}
            with self._or_refuse("weights_unknown"):
                before = sample_parameters(model)
            process(model, *args, **kwargs)
            emptied = (name for name, parameter in model.named_parameters() if not parameter.numel())
            self._packed.extend(filter(None, map(before.get, emptied)))

        base_loader.process_weights_after_loading = sample_and_process
        try:
            yield
        finally:
            base_loader.process_weights_after_loading = process

    def _shared_sample(self, own: str) -> str:
        return _shared_sample(own, self._worker.parallel_config)


def _shared_sample(own: str, parallel: Any) -> str:
    """Data-parallel ranks of a mixture of experts hold other experts each, so they go by the samples of them all.

    They meet in torch's key-value store. A collective would hang on a rank that has no connector.
    """
    from vllm.distributed import get_dp_group

    if parallel.data_parallel_size == 1 or parallel.enable_elastic_ep or (group := get_dp_group()).world_size == 1:
        return own
    board = torch.distributed.distributed_c10d._get_default_store()
    names = [f"kvoffload/sample/{rank}" for rank in group.ranks]
    board.set(names[group.rank_in_group], own)
    try:
        board.wait(names, _OTHER_RANKS_TIMEOUT)
    except torch.distributed.DistError:
        return own
    samples = [board.get(name) for name in names]
    return own if len(set(samples)) == 1 else blake3(b"".join(samples)).hexdigest()


@contextlib.contextmanager
def _noticing_files(notice: Callable[[str, list[str]], None]) -> Iterator[None]:
    """Hear from vLLM's loaders which files they will read, once downloads, revisions and overrides are settled."""
    from vllm.model_executor import model_loader

    def noticing(prepare: Callable[..., Any]) -> Callable[..., Any]:
        def prepare_and_notice(*args: Any, **kwargs: Any) -> Any:
            found = prepare(*args, **kwargs)
            if isinstance(found, tuple):
                notice(found[0], found[1])
            elif isinstance(found, list):
                notice(found[0].rpartition("/")[0], found)
            else:
                notice(found, [])
            return found

        return prepare_and_notice

    loaders = model_loader.DefaultModelLoader, model_loader.RunaiModelStreamerLoader, model_loader.ShardedStateLoader
    originals = {loader: loader._prepare_weights for loader in loaders if hasattr(loader, "_prepare_weights")}
    for loader, prepare in originals.items():
        loader._prepare_weights = noticing(prepare)
    try:
        yield
    finally:
        for loader, prepare in originals.items():
            loader._prepare_weights = prepare
