"""The system calls that it takes to save nine packs and flush, in a full store: `python -m benchmarks.system_calls`.

The target is at most 200, futex aside. Each is a hand-over of the GIL unless C makes it. It needs strace.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import kvoffload as kv
from benchmarks.measure import Report

PACKS, BLOCK_BYTES, PACK_BLOCKS = 9, 2 << 20, 8
FILLING, ROUNDS = 32, 9
MARK = "/kvoffload-mark"


def save_in_rounds(folder: str) -> None:
    namespace = kv.Namespace("benchmark", "00", 16, (BLOCK_BYTES,), "uint8")
    blocks = np.ones((PACKS * PACK_BLOCKS, BLOCK_BYTES), np.uint8)
    with kv.Store(folder, disk_size="4GiB", compression="off") as store:
        for number in range(FILLING + ROUNDS):
            chain = namespace.chain([number] * 16 * len(blocks))
            os.access(f"{MARK}-begin", os.F_OK)
            store.save(chain, blocks)
            is_saved = store.flush()
            os.access(f"{MARK}-end", os.F_OK)
            if not is_saved or (number >= FILLING and not store.counters.snapshot()["evicted_blocks.size"]):
                sys.exit("a save was dropped, or the store was not full")


def main() -> None:
    if len(sys.argv) > 1:
        save_in_rounds(sys.argv[1])
        return
    if not shutil.which("strace"):
        print("Not measured: it needs strace.")
        return
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        log, child = Path(folder, "log"), [sys.executable, "-m", "benchmarks.system_calls", f"{folder}/store"]
        subprocess.run(["strace", "-f", "--seccomp-bpf", "-e", "trace=!futex", "-o", log, *child], check=True)
        rounds = re.findall(rf"{MARK}-begin.*?\n(.*?)\n[^\n]*{MARK}-end", log.read_text(), re.DOTALL)[FILLING:]
    counts = [Counter(re.findall(r"^\d+ +(\w+)\(", lines, re.MULTILINE)) for lines in rounds]
    report.ratio("System calls to save nine packs and flush", [it.total() for it in counts], at_most=200, unit="calls")
    print("  in the median round:", dict(sorted(counts, key=Counter.total)[ROUNDS // 2].most_common()))
    report.finish()


if __name__ == "__main__":
    main()
