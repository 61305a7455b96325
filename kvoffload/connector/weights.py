"""Which weights a rank loaded, and whether it still has them."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from blake3 import blake3

from kvoffload.connector.files import Checkpoint, Reading
from kvoffload.connector.model_code import foreign_code
from kvoffload.connector.model_watch import IsScratch, ModelWatch
from kvoffload.connector.refusals import Refusal
from kvoffload.connector.sample import sample_digest, whole_digest
from kvoffload.errors import InputError
from kvoffload.keys.encoding import field

_FINGERPRINT_SECONDS = 600


class LoadedWeights(ABC):
    """Fingerprints a model's weights as they load, and follows their later versions."""

    def __init__(self, weights_id: str | None, memo_dir: Path | None) -> None:
        self.checkpoints: dict[str, Checkpoint] = {}  # by their digests
        self.own_sample: str | None = None  # under a `weights_id`, of this rank alone
        self.own_digest: str | None = None  # likewise, of every value
        self.unknown: Refusal | None = None  # why the loaded weights have no fingerprint
        self.stop: Refusal | None = None  # why no later weights can be told apart either; never cleared
        self._weights_id = weights_id
        self._memo_dir = memo_dir
        self._readings: list[Reading] = []
        self._digests: set[str] = set()
        self._packed: list[bytes] = []
        self._packed_digests: list[bytes] = []
        self._watch: ModelWatch | None = None
        self._own_code = ""

    @property
    def refusal(self) -> Refusal | None:
        """Why the weights have no namespace, as of the last `check`."""
        return self.stop or (self.unknown if self.is_as_loaded or self._own_code else None)

    @property
    def is_as_loaded(self) -> bool:
        return self._watch is None or self._watch.version is None

    @property
    def version(self) -> str:
        """The digest of all that this rank held at the last `check`, for `version_namespace`."""
        return (self._watch.version or self._watch.first_version) + self._own_code if self._watch else ""

    @property
    def is_in_doubt(self) -> bool:
        """Whether `check` has yet to run, or could not because the weights are asleep."""
        return bool(self._watch and self._watch.is_in_doubt and not self.stop)

    @abstractmethod
    def models(self) -> list[Any]:
        """The modules whose KV is stored."""

    def describe(self) -> dict[str, Any]:
        """The `weights` of the namespace, and the traits that go with them. Sets `refusal` if there are none."""
        if self._weights_id:
            with self._or_refuse("weights_unknown"):
                self.own_sample = sample_digest(self.models(), self._packed)
                self.own_digest = whole_digest(self.models(), self._packed_digests)
                sample = self._shared_sample(self.own_sample)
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

    def start_watch(self, packages: Iterable[str], is_scratch: IsScratch = lambda *_: False) -> None:
        """Call it after `describe` and the engine's warm-up. Hooks from these `packages` are the engine's own."""
        with self._or_refuse("weights_changed"):
            if foreign := foreign_code(self.models(), packages):
                self._refuse("code_changed", f"{foreign} is neither the engine's nor the model's own")
            self._watch = ModelWatch(self.models, is_scratch)
            # Code that came with a checkpoint is known by that checkpoint's fingerprint alone.
            modules = (module for model in self.models() for module in model.modules())
            if any(type(module).__module__.startswith("transformers_modules.") for module in modules):
                self._own_code = ascii([self._weights_id, sorted(self._digests)])

    def suspect(self, call: str) -> None:
        """Call it before anything that could change the model, and `check` before the next step, load or save."""
        if self._watch is None:
            self.changed(call)
        elif not self.stop:
            with self._or_refuse("weights_changed"):
                self._watch.suspect(call)

    def doubt(self, sign: str) -> None:
        """As `suspect`, after a sign that something outside the engine may have changed the model."""
        if self._watch:
            self._watch.doubt(sign)

    def note_write(self, call: str) -> None:
        """As `suspect`, for a call that surely writes weights, perhaps those that no digest can read."""
        self.suspect(call)
        if self._watch and not self._watch.is_whole:
            self.changed(call)

    def changed(self, call: str) -> None:
        """Stop for good, after a change that no digest shows."""
        self._refuse("weights_changed", f"{call} changed the running engine in a way that cannot be digested")

    def fall_asleep(self) -> None:
        if self._watch and not self.stop:
            with self._or_refuse("weights_changed"):
                self._watch.fall_asleep()

    def wake(self) -> None:
        if self._watch:
            self._watch.wake()

    def check(self) -> Refusal | None:
        """Digest the model if it is in doubt and awake. Return the refusal if there is one."""
        if (watch := self._watch) and self.is_in_doubt:
            with self._or_refuse("weights_changed"):
                watch.check()
            if watch.code_change:
                self._refuse("code_changed", watch.code_change)
            if watch.version and not watch.is_whole:
                self._refuse("weights_changed", "the weights changed, and some are packed or offloaded past reading")
        return self.refusal

    def _shared_sample(self, own: str) -> str:
        """The sample that goes into the namespace, given this rank's."""
        return own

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
        if reason == "weights_unknown":
            self.unknown = self.unknown or Refusal(reason, cause)
        else:
            self.stop = self.stop or Refusal(reason, cause)


def _as_digest(weights_id: str) -> str:
    """A fingerprint stands as it is, so that commands which take a model's folder find the namespace."""
    return weights_id if re.fullmatch("[0-9a-f]{64}", weights_id) else blake3(field("id", weights_id)).hexdigest()
