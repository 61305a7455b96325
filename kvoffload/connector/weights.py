"""Which weights a rank loaded, and whether it still has them."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from blake3 import blake3

from kvoffload.connector.files import Checkpoint, Reading
from kvoffload.connector.refusals import Refusal
from kvoffload.connector.sample import sample_digest
from kvoffload.errors import InputError
from kvoffload.keys.encoding import field

_FINGERPRINT_SECONDS = 600


class LoadedWeights(ABC):
    """Fingerprints a model's weights as they load, and notices later changes.

    `refusal` is set once they are unknown or changed, and is never cleared: the engine's own prefix cache may hold KV
    from either side of the change.
    """

    def __init__(self, weights_id: str | None, memo_dir: Path | None) -> None:
        self.refusal: Refusal | None = None
        self.checkpoints: dict[str, Checkpoint] = {}  # by their digests
        self.own_sample: str | None = None  # of this rank alone
        self._weights_id = weights_id
        self._memo_dir = memo_dir
        self._readings: list[Reading] = []
        self._digests: set[str] = set()
        self._packed: list[bytes] = []
        self._asleep = False
        self._doubt: tuple[str, str] | None = None  # the call that may have changed them, and their sample before it

    @abstractmethod
    def models(self) -> list[Any]:
        """The modules whose KV is stored."""

    def describe(self) -> dict[str, Any]:
        """The `weights` of the namespace, and the traits that go with them. Sets `refusal` if there are none."""
        if self._weights_id:
            with self._or_refuse("weights_unknown"):
                self.own_sample = sample_digest(self.models(), self._packed)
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

    def changed(self, call: str) -> None:
        self._refuse("weights_changed", f"{call} changed the weights of the running engine")

    def suspect(self, call: str) -> None:
        """Sample the weights before `call` runs, so that the next `check` can tell whether it changed them."""
        if not (self.refusal or self._doubt or self._asleep):
            with self._or_refuse("weights_changed"):
                self._doubt = (call, sample_digest(self.models()))

    def fall_asleep(self) -> None:
        self.suspect("sleep")
        self._asleep = True  # their memory may be unmapped, and reading it would kill the process

    def wake(self) -> None:
        self._asleep = False

    def check(self) -> Refusal | None:
        """Finish any pending comparison of the weights, and return the refusal if there is one."""
        if self._doubt and not self._asleep:
            (call, before), self._doubt = self._doubt, None
            with self._or_refuse("weights_changed"):
                if sample_digest(self.models()) != before:
                    self.changed(call)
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
        self.refusal = self.refusal or Refusal(reason, cause)


def _as_digest(weights_id: str) -> str:
    """A fingerprint stands as it is, so that commands which take a model's folder find the namespace."""
    return weights_id if re.fullmatch("[0-9a-f]{64}", weights_id) else blake3(field("id", weights_id)).hexdigest()
