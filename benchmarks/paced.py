"""The connector at a GPU's pace, on the CPU: `python -m benchmarks.paced`. `gpu_pace.py` says what is simulated.

With no reuse, the target is 0.99x of the throughput without a connector.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.gpu_pace import paced_engine
from benchmarks.measure import Report
from benchmarks.traffic import GPU_NO_REUSE_TARGET, OURS, PLAIN, Traffic, compare_conversations, compare_without_reuse

NO_REUSE = Traffic(count=32, turns=[1024], answer_tokens=128, clients=16)
AGENTS = Traffic(count=24, turns=[6000, 400, 400, 400], answer_tokens=8, clients=8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    arguments, report = parser.parse_args(), Report()
    with tempfile.TemporaryDirectory() as folder, paced_engine() as plain, paced_engine(Path(folder)) as ours:
        engines = {PLAIN: plain, OURS: ours}
        compare_without_reuse(report, engines, NO_REUSE, arguments.rounds, {PLAIN: GPU_NO_REUSE_TARGET})
        compare_conversations(report, "Agents", engines, AGENTS, rounds=2)
    report.finish()


if __name__ == "__main__":
    main()
