"""How a vLLM worker loads its weights."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvoffload.connector.sample import digest_parameters, sample_parameters
from kvoffload.connector.weights import LoadedWeights
from kvoffload_vllm import hooks
from kvoffload_vllm.hooks import Around
from kvoffload_vllm.identity.expert_peers import ExpertPeers
from kvoffload_vllm.identity.model_sources import ModelSources

# Formats whose loaders read the files that they name and nothing else. Others stream, invent or keep copies.
_FILE_FORMATS = {
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt"),
    *("runai_streamer", "runai_streamer_sharded", "sharded_state"),
}
_LOADERS = ("DefaultModelLoader", "RunaiModelStreamerLoader", "ShardedStateLoader")


class Weights(LoadedWeights):
    def __init__(self, worker: Any, weights_id: str | None, memo_dir: Path | None) -> None:
        super().__init__(weights_id, memo_dir)
        self.sources = ModelSources()
        self.peers: ExpertPeers | None = None
        self._worker = worker

    def models(self) -> list[Any]:
        draft = self._worker.get_draft_model()
        return [self._worker.get_model(), *([] if draft is None else [draft])]

    @contextlib.contextmanager
    def loading(self, dummy: bool) -> Iterator[None]:
        """Surrounds the first load. The fingerprint starts when a loader knows its files, and runs beside it."""
        with contextlib.ExitStack() as watches:
            watches.enter_context(self.sources.loading())
            if not self._weights_id:
                with self._or_refuse("weights_unknown"):
                    self._check_formats(dummy)
                for loader in _LOADERS:
                    watches.enter_context(hooks.wrapped(f"{loader}._prepare_weights", self._notice_files))
            elif self._worker.device.type == "cpu":
                watches.enter_context(hooks.wrapped("process_weights_after_loading", self._digest_before_packing))
            yield

    def traits(self) -> dict[str, Any]:
        """As `describe`, and under a `weights_id` with the digest of every value too."""
        self.peers = ExpertPeers.of(self._worker.parallel_config)
        traits = self.describe()
        if self.own_digest:
            traits["weights_digest"] = self.peers.agree("digest", self.own_digest) if self.peers else self.own_digest
        return traits

    def _shared_sample(self, own: str) -> str:
        return self.peers.agree("sample", own) if self.peers else own

    def _check_formats(self, dummy: bool) -> None:
        config = self._worker.vllm_config
        draft_load_config = getattr(config.speculative_config, "draft_load_config", None)
        for load_config in (config.load_config, draft_load_config or config.load_config):
            load_format = "dummy" if dummy else load_config.load_format
            if load_format not in _FILE_FORMATS:
                self._refuse("weights_unknown", f"load format {load_format!r} does not read the model's own files")

    def _notice_files(self, prepare: Around, *args: Any, **kwargs: Any) -> Any:
        """Hear from a loader which files it will read, once downloads, revisions and overrides are settled."""
        found = prepare(*args, **kwargs)
        with self._or_refuse("weights_unknown"):
            if isinstance(found, tuple):
                self._begin_reading(found[0], found[1])
            elif isinstance(found, list):
                self._begin_reading(found[0].rpartition("/")[0], found)
            else:
                self._begin_reading(found, [])
        return found

    def _digest_before_packing(self, process: Around, model: Any, *args: Any, **kwargs: Any) -> None:
        """CPU kernels move linear weights into handles of their own, and leave the parameters empty."""
        samples, digests = {}, {}
        with self._or_refuse("weights_unknown"):
            samples, digests = sample_parameters(model), digest_parameters(model)
        process(model, *args, **kwargs)
        emptied = [name for name, parameter in model.named_parameters() if not parameter.numel()]
        self._packed.extend(filter(None, map(samples.get, emptied)))
        self._packed_digests.extend(filter(None, map(digests.get, emptied)))
