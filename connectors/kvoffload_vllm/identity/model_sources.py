"""What a model is built from besides vLLM, its checkpoint and its config: Transformers' code, and the tokenizer."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from torch import nn

from kvoffload.connector.traits import digest_of
from kvoffload_vllm import hooks
from kvoffload_vllm.hooks import Around

_BACKEND = "vllm.model_executor.models.transformers"
# What a processor makes of the tokenizer reaches the model as tokens and tensors, which are in each block's key.
_PROCESSORS = ("vllm.multimodal", "vllm.transformers_utils.processor", "transformers.processing_utils")


class ModelSources:
    def __init__(self) -> None:
        self._tokenizers: dict[int, Any] = {}

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Note the tokenizers that the model reads as it is built. Many only keep one, for their processors."""
        with hooks.wrapped("PreTrainedTokenizerBase.__getattribute__", self._note_use):
            yield

    def traits(self, vllm_config: Any, models: Sequence[nn.Module]) -> dict[str, Any]:
        import transformers

        modules, traits = [module for model in models for module in model.modules()], {}
        if any(cls.__module__.startswith(_BACKEND) for module in modules for cls in type(module).__mro__):
            traits["transformers"] = ".".join(transformers.__version__.split(".")[:2])
        tokenizers = list(self._tokenizers.values())
        # To prune a video, a model tokenizes its timestamps in the forward pass.
        if getattr(vllm_config.model_config.multimodal_config, "video_pruning_rate", None):
            held = (value for module in modules for value in vars(module).values())
            tokenizers += [it for it in held if isinstance(it, transformers.PreTrainedTokenizerBase)]
        if tokenizers:
            traits["tokenizer"] = digest_of(sorted({_digest(tokenizer) for tokenizer in tokenizers}))
        return traits

    def _note_use(self, read: Around, tokenizer: Any, name: str) -> Any:
        if id(tokenizer) not in self._tokenizers and not name.startswith("__") and _is_in_a_model(sys._getframe()):
            self._tokenizers[id(tokenizer)] = tokenizer
        return read(tokenizer, name)


def _is_in_a_model(frame: FrameType | None) -> bool:
    """Whether a module's method is among the callers, and has not merely asked for a tokenizer or a processor."""
    while frame:
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if module.startswith(_PROCESSORS) or (module.startswith("vllm.") and code.co_name == "get_tokenizer"):
            return False
        if code.co_argcount and issubclass(type(frame.f_locals.get(code.co_varnames[0])), nn.Module):
            return True
        frame = frame.f_back
    return False


def _digest(tokenizer: Any) -> str:
    """Of its vocabulary and rules, wherever it lies. Padding and truncation are set anew for each call."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) | {"padding": None, "truncation": None} if backend else None
    described = [rules or tokenizer.get_vocab(), len(tokenizer), tokenizer.all_special_ids]
    return digest_of(json.dumps(described, sort_keys=True))
