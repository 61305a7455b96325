"""The namespaces of weights that were written into a running engine."""

from collections.abc import Mapping, Sequence
from typing import Any

from blake3 import blake3

from kvoffload.keys.encoding import field
from kvoffload.keys.namespace import VERSION_TRAIT, Namespace

_OF_THE_CHECKPOINT = ("weights", "other_weights", "weight_files", "weights_sample", "weights_digest")


def version_namespace(loaded: Namespace, digests: Sequence[str], *, persist: bool) -> Namespace:
    """Return the namespace of an engine that started in `loaded`, and whose ranks now hold weights with these digests.

    It leaves the first checkpoint out, so that replicas share it whatever they started from.
    """
    traits = _without_checkpoint(loaded.traits)
    others = [_without_checkpoint(it) for it in traits.pop("other_ranks", ())]
    described = loaded.to_dict() | {"traits": traits | ({"other_ranks": others} if any(others) else {})}
    lineage = Namespace.from_dict(described | {"weights": "00"}).id
    described["traits"][VERSION_TRAIT] = {"lineage": lineage, "persist": persist}
    return Namespace.from_dict(described | {"weights": blake3(field("version", *digests)).hexdigest()})


def _without_checkpoint(traits: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in traits.items() if name not in _OF_THE_CHECKPOINT}
