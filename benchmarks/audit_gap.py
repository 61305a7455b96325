"""How far valid KV and wrong KV lie from a block that is computed again: `python -m benchmarks.audit_gap`.

A writer computes a whole prompt. A reader computes single blocks on top of that KV, as in an audit. Valid writers
differ from the reader as far as kernels can: in their attention, in the batch's shape, and in computing in float32.
"""

import argparse
import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from benchmarks.measure import Report
from kvoffload.format.comparison import TOLERANCES, BlockLayout, Layers, compare
from kvoffload.keys.part import dtype_name

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
# What the model computes in, and what its KV is kept in.
DTYPES = ((torch.bfloat16,) * 2, (torch.float16,) * 2, (torch.bfloat16, torch.float8_e4m3fn))
TOKENS, BLOCK_TOKENS, AUDITED = 384, 16, (0, 1, 3, 6, 10, 14, 18, 23)

States = list[tuple[torch.Tensor, torch.Tensor]]


class RoundingCache(DynamicCache):
    """Attention reads KV as it is kept."""

    def __init__(self, kept: torch.dtype) -> None:
        super().__init__()
        self.kept = kept

    def update(self, keys: torch.Tensor, values: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        return super().update(*(it.to(self.kept).to(it.dtype) for it in (keys, values)), *arguments, **options)


def states(model: Any, tokens: torch.Tensor, kept: torch.dtype, prefix: States = ()) -> States:
    cache = RoundingCache(kept)
    for layer, pair in enumerate(prefix):
        cache.update(*(state.to(model.dtype) for state in pair), layer)
    model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
    return [(layer.keys[:1].to(kept), layer.values[:1].to(kept)) for layer in cache.layers]


def errors(reader: Any, tokens: torch.Tensor, stored: States) -> list[float]:
    kept, found = stored[0][0].dtype, []
    for start in (block * BLOCK_TOKENS for block in AUDITED):
        prefix = [(keys[:, :, :start], values[:, :, :start]) for keys, values in stored] if start else []
        computed = states(reader, tokens[:, start : start + BLOCK_TOKENS], kept, prefix)
        old, new = (
            torch.stack([it[:, :, start : start + BLOCK_TOKENS].contiguous().view(torch.uint8) for it in flat]).numpy()
            for flat in map(itertools.chain.from_iterable, (stored, computed))
        )
        layout = BlockLayout(old.size, (Layers(dtype_name(kept), len(stored), old.size // len(stored)),))
        found.append(compare(old, new, layout).error)
    return found


@contextlib.contextmanager
def hooked(model: Any, suffixes: tuple[str, ...], hook: Callable[..., torch.Tensor]) -> Iterator[Any]:
    handles = [it.register_forward_hook(hook) for name, it in model.named_modules() if name.endswith(suffixes)]
    yield model
    for handle in handles:
        handle.remove()


def with_adapter(module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    """A random one of rank 8 that changes the projection's output by a tenth."""
    generator = torch.Generator().manual_seed(output.shape[-1])
    down, up = (torch.randn(size, 8, generator=generator) for size in (inputs[0].shape[-1], output.shape[-1]))
    change = inputs[0].float() @ down @ up.T
    return (output + change * (0.1 * output.float().norm(dim=-1) / change.norm(dim=-1))[..., None]).to(output.dtype)


def wrong_writers(name: str, exact: Any) -> Iterator[tuple[str, Any]]:
    with hooked(exact, (".mlp",), lambda module, inputs, output: 0.8 * output) as writer:
        yield "an MLP scaled by 0.8", writer
    with hooked(exact, (".q_proj", ".v_proj", ".c_attn"), with_adapter) as writer:
        yield "an adapter", writer
    other, generator = copy.deepcopy(exact), torch.Generator().manual_seed(0)
    for weight in other.parameters():
        weight += 0.05 * weight.std() * torch.randn(weight.shape, generator=generator) * (weight.ndim > 1)
    yield "weights that differ by 5%", other
    if rope := getattr(exact.config, "rope_parameters", None):
        scaled = rope | {"rope_type": "linear", "factor": 2.0}
        yield (
            "another RoPE factor",
            AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, rope_parameters=scaled),
        )


def loaded(name: str, dtype: torch.dtype, **options: Any) -> Any:
    """GPT-2 keeps its matrices transposed, which makes float16 many times slower on a CPU."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **options)
    for module in (it for it in model.modules() if type(it).__name__ == "Conv1D"):
        module.weight.data = module.weight.data.T.contiguous().T
    return model


@torch.inference_mode()
def measure(name: str, valid: dict, wrong: dict) -> None:
    text = AutoTokenizer.from_pretrained(name)(topics["execmodel"][:6000]).input_ids
    tokens, beside = torch.tensor([text[:TOKENS]]), torch.tensor([text[:TOKENS], text[TOKENS : 2 * TOKENS]])
    exact = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    readers = {dtype: loaded(name, dtype, attn_implementation="eager") for dtype in (torch.bfloat16, torch.float16)}
    for dtype, kept in DTYPES:
        for writer, batch in ((loaded(name, dtype), beside), (exact, tokens)):
            valid.setdefault((name, kept), []).extend(errors(readers[dtype], tokens, states(writer, batch, kept)))
    for fault, writer in wrong_writers(name, exact):
        for dtype, kept in DTYPES:
            wrong.setdefault((fault, kept), []).extend(errors(readers[dtype], tokens, states(writer, tokens, kept)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    report, valid, wrong = Report(), {}, {}
    for name in parser.parse_args().models:
        measure(name, valid, wrong)
    for _, kept in DTYPES:
        tolerance, label = round(100 * TOLERANCES[dtype_name(kept)], 1), dtype_name(kept)
        worst = max(max(found) for (_, dtype), found in valid.items() if dtype == kept)
        report.ratio(f"{label}: largest error of valid KV", [100 * worst], at_most=tolerance, unit="%")
        for fault, found in ((fault, found) for (fault, dtype), found in wrong.items() if dtype == kept):
            report.figure(f"{label}: error with {fault}", [100 * it for it in found], "%")
        least = min(min(found) for (_, dtype), found in wrong.items() if dtype == kept)
        report.ratio(f"{label}: smallest error of wrong KV", [100 * least], at_least=tolerance, unit="%")
    for (name, kept), found in valid.items():
        report.figure(f"valid, {name.partition('/')[2]}, {dtype_name(kept)}", [100 * it for it in found], "%")
    report.finish()


if __name__ == "__main__":
    main()
