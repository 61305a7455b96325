"""Plans a warmup from a million-line request log: its peak memory, and its time beside merely parsing the log.

The log takes 1.3 GB of temporary space. The server is a stand-in with a byte for a token, since a dry
run only asks it for the tokens of the best prefixes.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Report, seconds
from tests.tiers.kit import BLOCK_BYTES, BLOCK_TOKENS
from tests.warmup.stand_in import StandIn

SYSTEM_PROMPTS = 2000
SYSTEM_BYTES = 1000
PLANNED_PROMPTS = 100


def log_lines(count: int) -> Iterator[str]:
    """Chats whose system prompts follow Zipf's law. One in five has a system prompt of its own."""
    generator = random.Random(0)
    systems = [generator.randbytes(SYSTEM_BYTES // 2).hex() for _ in range(SYSTEM_PROMPTS)]
    for system in generator.choices(systems, [1 / rank for rank in range(1, SYSTEM_PROMPTS + 1)], k=count):
        own = generator.randbytes(SYSTEM_BYTES // 2).hex() if generator.random() < 0.2 else system
        messages = [{"role": "system", "content": own}, {"role": "user", "content": generator.randbytes(100).hex()}]
        yield json.dumps({"model": "base", "messages": messages, "max_tokens": 256}) + "\n"


def parse(log: Path) -> None:
    with log.open("rb") as lines:
        for line in lines:
            json.loads(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=1_000_000)
    lines = parser.parse_args().lines
    with tempfile.TemporaryDirectory() as folder, StandIn(Path(folder, "store")) as server:
        log = Path(folder, "requests.jsonl")
        with log.open("w") as file:
            file.writelines(log_lines(lines))
        budget = PLANNED_PROMPTS * SYSTEM_BYTES // BLOCK_TOKENS * BLOCK_BYTES
        command = ["warm", str(log), "--server", server.url, "--budget", str(budget), "--dry-run", "--json"]
        began = time.perf_counter()
        with subprocess.Popen([sys.executable, "-m", "kvoffload", *command], stdout=subprocess.PIPE) as process:
            events = [json.loads(line) for line in process.stdout]
            _, status, usage = os.wait4(process.pid, 0)
        planning, parsing, size = time.perf_counter() - began, seconds(lambda: parse(log)), log.stat().st_size
    if status or events[-1]["log_requests"] != lines:
        sys.exit(f"the command failed: {events[-1:]}")

    # What the plan would save on this log, against what the truly most frequent system prompts would.
    saved = sum(event["requests"] * event["new_tokens"] for event in events if event["type"] == "plan")
    weights = [1 / rank for rank in range(1, SYSTEM_PROMPTS + 1)]
    best = 0.8 * lines * SYSTEM_BYTES * sum(weights[:PLANNED_PROMPTS]) / sum(weights)
    report = Report()
    report.figure("request log", [size / 1e6], "MB")
    report.figure("json.loads of every line", [parsing], "s")
    report.ratio(f"Planning from {lines:,} lines, peak memory", [usage.ru_maxrss * 1024 / 1e6], at_most=500, unit="MB")
    report.ratio(f"Planning from {lines:,} lines, time", [planning], unit="s")
    report.ratio("Planning, time against parsing alone", [planning / parsing])
    report.ratio(f"Tokens that the plan saves, against the top {PLANNED_PROMPTS} prompts", [saved / best], at_least=0.9)
    report.finish()


if __name__ == "__main__":
    main()
