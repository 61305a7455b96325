"""Lossless compression of real KV: `python -m benchmarks.compression`.

Targets: bf16 KV of SmolLM2-135M is at least 1.43x smaller on disk, headers included, and on a disk of 200 MB/s
`auto` loads 1.3x faster than `off`. The slow disk is simulated, by pacing the store's own reads and writes.
"""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvoffload as kv
from benchmarks.measure import Report, interleaved, ratios, seconds
from benchmarks.slow_disk import set_disk_rate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, BLOCK_TOKENS, COPIES = 2048, 16, 4
DISK_BYTES_PER_SECOND = 200e6


def real_blocks() -> torch.Tensor:
    """[blocks, layers, K and V, heads, tokens, head size], for a stretch of Python's own reference manual."""
    tokens = AutoTokenizer.from_pretrained(MODEL)(topics["execmodel"] + topics["import"] + topics["types"][:8000])
    with torch.inference_mode():
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
        cache = model(torch.tensor([tokens.input_ids[:TOKENS]]), logits_to_keep=1, use_cache=True)
    cache = cache.get("past_key_values") or cache.get("cache")
    pages = torch.stack([torch.cat((layer.keys, layer.values)) for layer in cache.layers])
    return pages.unflatten(3, (-1, BLOCK_TOKENS)).movedim(3, 0).contiguous()


@contextlib.contextmanager
def slow_disk() -> Iterator[None]:
    set_disk_rate(DISK_BYTES_PER_SECOND)
    try:
        yield
    finally:
        set_disk_rate(None)


def main() -> None:
    report, blocks = Report(), real_blocks().repeat(COPIES, 1, 1, 1, 1, 1)
    namespace = kv.Namespace(MODEL, "c0dec", BLOCK_TOKENS, blocks.shape[1:], blocks.dtype)
    earlier, chain = (namespace.chain([token] * BLOCK_TOKENS * len(blocks)) for token in (0, 1))
    out = torch.zeros_like(blocks)

    def timed_load(store: kv.Store) -> float:
        elapsed = seconds(functools.partial(store.load, chain, out.zero_()))
        if not torch.equal(out, blocks):
            raise RuntimeError("the load did not give what was saved")
        return elapsed

    def compare(disk: str, settings: tuple[str, ...]) -> dict[str, list[float]]:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            opened = {s: stack.enter_context(kv.Store(Path(folder) / s, ram_size=0, compression=s)) for s in settings}
            for setting, store in opened.items():
                for prompt in (earlier, chain):  # `auto` learns the disk's speed from the first
                    before = store.counters.snapshot()["bytes.written"]
                    store.save(prompt, blocks)
                    store.flush()
                shrink = [blocks.nbytes / (store.counters.snapshot()["bytes.written"] - before)]
                if setting == "zstd":
                    report.ratio("Lossless size of real bf16 KV, raw over stored", shrink, at_least=1.43)
                else:
                    report.figure(f"{disk}, {setting}: raw over stored", shrink, "x")
            times = interleaved({s: functools.partial(timed_load, store) for s, store in opened.items()}, rounds=5)
        for setting, values in times.items():
            report.figure(f"{disk}, {setting}: load", [blocks.nbytes / 2**20 / value for value in values], "MiB/s")
        return times

    compare("this disk", ("off", "auto", "zstd"))
    with slow_disk():
        times = compare("200 MB/s", ("off", "auto"))
    report.ratio("Load at 200 MB/s, auto beside uncompressed", ratios(times["off"], times["auto"]), at_least=1.3)
    report.finish()


if __name__ == "__main__":
    main()
