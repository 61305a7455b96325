"""Which weights a worker loaded, and whether it still has them."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from blake3 import blake3

from kvoffload.errors import InputError
from kvoffload.keys.encoding import field
from kvoffload_vllm.identity.files import Checkpoint, Reading
from kvoffload_vllm.identity.refusals import Refusal
from kvoffload_vllm.identity.sample import sample_digest, sample_parameters, shared_sample

# Formats whose loaders read the files that they name and nothing else. Others stream, invent or keep copies.
_FILE_FORMATS = {
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt"),
    *("runai_streamer", "runai_streamer_sharded", "sharded_state"),
}
_FINGERPRINT_SECONDS = 600


class Weights:
    """`refusal` is set once the weights are unknown or changed, and is never cleared: the engine's own prefix cache
    may hold KV from either side of the change."""

    def __init__(self, worker: Any, weights_id: str | None, memo_dir: Path | None) -> None:
        self.refusal: Refusal | None = None
        self.checkpoints: dict[str, Checkpoint] = {}  # by their digests
        self.own_sample: str | None = None  # of this rank alone
        self._worker = worker
        self._weights_id = weights_id
        self._memo_dir = memo_dir
        self._readings: list[Reading] = []
        self._digests: set[str] = set()
        self._packed: list[bytes] = []
        self._asleep = False
        self._doubt: tuple[str, str] | None = None  # the call that may have changed them, and their sample before it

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

    def describe(self) -> dict[str, Any]:
        """The `weights` of the namespace, and the traits that go with them. Sets `refusal` if there are none."""
        if self._weights_id:
            with self._or_refuse("weights_unknown"):
                self.own_sample = sample_digest(self.models(), self._packed)
                sample = shared_sample(self.own_sample, self._worker.parallel_config)
                return {"weights": _as_digest(self._weights_id), "weights_sample": sample}
            return {}
        sources = [(reading.names, self._finish(reading, "weights_unknown")) for reading in self._readings]
        self._digests = {digest for _, digests in sources for digest in digests}
        if not sources:
            self._refuse("weights_unknown", "the model's loader named no files")
        if self.refusal:
            return {}
        self.checkpoints = {digests[0]: it.checkpoint for it, (_, digests) in zip(self._readings, sources, strict=True)}
        first = sources[0][1][0]
        return {
            "weights": first,
            "other_weights": [digest for _, digests in sources for digest in digests if digest != first],
            # One folder may hold several checkpoints, and the load format picks among them.
            "weight_files": blake3(ascii([names for names, _ in sources]).encode()).hexdigest(16),
        }

    def changed(self, call: str) -> None:
        self._refuse("weights_changed", f"{call} changed the weights of the running engine")

    def suspect(self, call: str) -> None:
        """`call` is about to run and may leave other weights behind. The next `check` finds out."""
        if not (self.refusal or self._doubt or self._asleep):
            with self._or_refuse("weights_changed"):
                self._doubt = (call, sample_digest(self.models()))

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

    def fall_asleep(self) -> None:
        self.suspect("sleep")
        self._asleep = True  # their memory may be unmapped, and reading it would kill the process

    def wake(self) -> None:
        self._asleep = False

    def check(self) -> Refusal | None:
        """Call it whenever the engine has taken a step."""
        if self._doubt and not self._asleep:
            (call, before), self._doubt = self._doubt, None
            with self._or_refuse("weights_changed"):
                if sample_digest(self.models()) != before:
                    self.changed(call)
        return self.refusal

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

    def _begin_reading(self, folder: str, files: list[str]) -> None:
        if self.refusal:
            return
        with self._or_refuse("weights_unknown"):
            if "://" in folder:
                raise InputError("the weights are streamed from object storage")
            # Of a loader that names no files, the whole folder counts.
            paths = [Path(name) for name in files] or Path(folder).glob("*.safetensors")
            self._readings.append(
                Reading(Path(folder), paths, self._memo_dir, _FINGERPRINT_SECONDS, only_checkpoint=bool(files))
            )

    def _finish(self, reading: Reading, reason: str) -> list[str]:
        with self._or_refuse(reason):
            return reading.finish()
        return []

    @contextlib.contextmanager
    def _or_refuse(self, reason: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the engine must go on without us
            self._refuse(reason, str(error) or type(error).__name__)

    def _refuse(self, reason: str, cause: str) -> None:
        self.refusal = self.refusal or Refusal(reason, cause)


def _as_digest(weights_id: str) -> str:
    """A fingerprint stands as it is, so that commands which take a model's folder find the namespace."""
    return weights_id if re.fullmatch("[0-9a-f]{64}", weights_id) else blake3(field("id", weights_id)).hexdigest()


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
