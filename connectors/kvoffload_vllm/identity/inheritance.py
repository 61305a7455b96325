"""Finds the namespace that release a5c7182 gave an engine, so that it goes on hitting unless that KV is in doubt.

The release took a model's whole folder, variables by a pattern, no copies of configs, and each rank's own sample.
For most engines it came to the same namespace as today's rules do.

Under a `weights_id`, no release before 0.2.0 digested every value. Such a namespace goes to the weights of the first
engine that finds it in a store.
"""

import contextlib
import json
import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from kvoffload.connector.notes import Notes
from kvoffload.connector.traits import digest_of
from kvoffload.errors import KVOffloadError
from kvoffload.keys import Namespace
from kvoffload.keys.fingerprint import fingerprint_checkpoint, fingerprint_since, model_label
from kvoffload_vllm.identity import loaded_configs
from kvoffload_vllm.identity.variables import by_todays_lists
from kvoffload_vllm.identity.worker import IdentityReport

_Traits = dict[str, Any]
_RELEASES_VARIABLES = re.compile("VLLM_.*(LAYOUT|PARTITION|INVARIANT|AITER|FP4|FP8|QUANT|ROPE|ATTN|ATTENTION|MLA).*")


class Inheritance:
    def __init__(self, reports: Sequence[IdentityReport], *, may_remember: bool) -> None:
        self._reports, self._memo_dir = reports, reports[0].memo_dir
        self._notes = Notes(self._memo_dir, may_write=may_remember)
        self._checkpoints = {digest: it for report in reports for digest, it in report.checkpoints.items()}
        self._whole: dict[str, str | None] = {}

    def find(self, namespace: Namespace, stored: Collection[Namespace]) -> Namespace | None:
        """The stored namespace that this engine's KV belongs in, under the engine's own label."""
        ranks = len(self._reports)
        ours = traits_by_rank(namespace, ranks)
        values = digest_of([it.get("weights_digest") for it in ours])

        def fits(other: Namespace) -> bool:
            theirs = traits_by_rank(other, ranks)
            is_alike = _shape(other) == _shape(namespace) and len(theirs) == ranks
            is_free = self._notes.recall(f"weights-{other.id}") in ("", values)
            return is_alike and is_free and all(map(self.is_same_rank, ours, theirs, self._reports))

        def preference(other: Namespace) -> tuple[object, ...]:
            has_these_variables = other.traits.get("variables", {}) == _variables_of_the_release()
            return other.id == chosen, has_these_variables, other != namespace, other.id

        chosen = self._notes.recall(f"namespace-{namespace.id}")
        if not (found := max(filter(fits, stored), key=preference, default=None)):
            return None
        if found.id not in (chosen, namespace.id):
            self._notes.remember(f"namespace-{namespace.id}", found.id)
        if "weights_digest" in namespace.traits.keys() - found.traits.keys():
            self._notes.remember(f"weights-{found.id}", values)
        return Namespace.from_dict(found.to_dict() | {"model": namespace.model})

    def with_stored_weights(self, namespace: Namespace, stored: Collection[Namespace]) -> Namespace:
        """A new namespace calls its weights as stored ones do, so that KV can be rehomed from them."""
        known = {other.weights for other in stored if model_label(other.model) == namespace.model}
        if known and namespace.weights not in known and (whole := self._among(namespace.weights, known)) in known:
            return Namespace.from_dict(namespace.to_dict() | {"weights": whole})
        return namespace

    def is_same_rank(self, ours: _Traits, theirs: _Traits, report: IdentityReport) -> bool:
        """Whether one rank's stored traits are its own, by today's rules or by the release's."""
        ours, theirs = dict(ours), dict(theirs)
        if theirs.get("variables") != ours.get("variables"):
            theirs["variables"] = by_todays_lists(theirs.get("variables") or {}, ours.get("variables") or {})
        copies = ours.get(loaded_configs.TRAIT)
        if copies and not theirs.get(loaded_configs.TRAIT) and not loaded_configs.depends_on_the_engine(copies):
            del ours[loaded_configs.TRAIT]
        if not theirs.get("weights_digest"):
            ours.pop("weights_digest", None)
        if report.own_sample and theirs.get("weights_sample") == report.own_sample:
            ours["weights_sample"] = report.own_sample
        digests, stored = ([it.pop("weights"), *(it.pop("other_weights", None) or ())] for it in (ours, theirs))
        if _as_json(ours) != _as_json(theirs):
            return False
        first, *others = (self._among(digest, stored) for digest in digests)
        return stored == [first, *(digest for digest in others if digest != first)]

    def _among(self, digest: str, stored: Collection[str]) -> str:
        """The digest of this checkpoint's whole folder if that is the one stored, and otherwise its own."""
        if digest in stored or digest not in self._checkpoints:
            return digest
        if (whole := self._notes.recall(f"folder-{digest}")) in stored:
            return whole
        if (found := self._whole_folder(digest)) is None or found not in stored:
            return digest
        self._notes.remember(f"folder-{digest}", found)  # since the folder's other files may change
        return found

    def _whole_folder(self, digest: str) -> str | None:
        if digest not in self._whole:
            checkpoint, self._whole[digest] = self._checkpoints[digest], None
            with contextlib.suppress(KVOffloadError):
                # A memo of any age will do, since the weights' digests are held against what the workers loaded.
                whole = fingerprint_since(checkpoint.folder, self._memo_dir, 0)
                if fingerprint_checkpoint(*checkpoint, self._memo_dir, 0) == digest:
                    self._whole[digest] = whole
        return self._whole[digest]


def traits_by_rank(namespace: Namespace, ranks: int) -> list[_Traits]:
    first: _Traits = namespace.traits | {"weights": namespace.weights}
    others: list[_Traits] = first.pop("other_ranks", [{}] * (ranks - 1))
    return [first, *(first | difference for difference in others)]


def _variables_of_the_release() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _RELEASES_VARIABLES.fullmatch(name)}


def _shape(namespace: Namespace) -> tuple[object, ...]:
    return namespace.key_schema, namespace.block_tokens, namespace.parts


def _as_json(traits: _Traits) -> str:
    return json.dumps({name: value for name, value in traits.items() if value}, sort_keys=True)
