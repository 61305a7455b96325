"""What sparse sliding-window checkpoints cost in hits: `python -m benchmarks.checkpoints TRACE`.

It replays a trace in Mooncake's format with no limit on size, through the connector's own choice of checkpoints, for a
model with Gemma 3 27B's layers. Generated tokens are not in the trace.
"""

import argparse
import json
from pathlib import Path

from benchmarks.measure import Report
from kvoffload_vllm.scheduler.checkpoints import checkpoint_runs

BLOCK_TOKENS, WINDOW = 512, 2
FULL_LAYERS, SLIDING_LAYERS = 10, 52


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    full, windows, dense_hits, sparse_hits = set(), set(), 0, 0
    with parser.parse_args().trace.open() as lines:
        for request in map(json.loads, lines):
            blocks = request["hash_ids"][: request["input_length"] // BLOCK_TOKENS]
            branch = next((at for at, block in enumerate(blocks) if block not in full), len(blocks))
            hit = next(end for end in range(branch, -1, -1) if windows.issuperset(blocks[max(0, end - WINDOW) : end]))
            dense_hits, sparse_hits = dense_hits + branch, sparse_hits + hit
            full.update(blocks)
            for start, stop in checkpoint_runs(WINDOW, BLOCK_TOKENS, request["input_length"], [branch]):
                windows.update(blocks[max(start, hit) : stop])
    report = Report()
    written = (FULL_LAYERS * len(full) + SLIDING_LAYERS * len(windows)) / ((FULL_LAYERS + SLIDING_LAYERS) * len(full))
    report.ratio("Tokens hit, beside saving every window", [sparse_hits / dense_hits])
    report.ratio("Bytes written, beside saving every window", [written])
    report.finish()


if __name__ == "__main__":
    main()
