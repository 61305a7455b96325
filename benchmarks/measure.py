"""Timing side by side: contenders take turns within one run, and results are medians with their spread."""

import contextlib
import json
import os
import statistics
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def interleaved(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each contender returns its own time. The first round warms up and is left out, and the order rotates."""
    names, times = list(contenders), defaultdict(list)
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            times[name].append(contenders[name]())
    return {name: times[name][1:] for name in names}


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, with the lowest and highest."""
    if len(values) == 1:
        return f"{values[0]:.{digits}f}"
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def digits_for(values: Sequence[float]) -> int:
    return 0 if statistics.median(values) >= 100 else 2


def verdict(values: Sequence[float], at_least: float | None, at_most: float | None) -> tuple[bool, str]:
    """Whether the median meets its target, and the same in words."""
    if at_least is None and at_most is None:
        return True, ""
    median = statistics.median(values)
    is_met = median >= at_least if at_least is not None else median <= at_most
    target = f"at least {at_least}" if at_least is not None else f"at most {at_most}"
    return is_met, f"{target}: {'met' if is_met else 'MISSED'}"


def ratios(numerators: list[float], denominators: list[float]) -> list[float]:
    return [a / b for a, b in zip(numerators, denominators, strict=True)]


def drop_from_page_cache(folder: Path, *, with_index: bool = False) -> None:
    os.sync()
    for parent, _, names in os.walk(folder):
        for name in (it for it in names if with_index or not it.endswith(".mdb")):
            # An open store renames files of its own meanwhile.
            with contextlib.suppress(FileNotFoundError), Path(parent, name).open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds_beside_a_busy_thread(work: Callable[[], object]) -> float:
    """The thread stands for an engine's loop, which holds the GIL whenever it can."""
    running = True

    def spin() -> None:
        while running:
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        return seconds(work)
    finally:
        running = False
        thread.join()


class Report:
    """Prints results as they come. With $BENCHMARK_RESULTS set, it also appends them to that file as JSON Lines."""

    def __init__(self) -> None:
        self._has_missed = False

    def figure(self, name: str, values: Sequence[float], unit: str) -> None:
        """A measurement that explains a ratio."""
        print(f"  {name}: {spread(values, digits_for(values))} {unit}", flush=True)
        self._keep({"name": name, "values": list(values), "unit": unit})

    def ratio(
        self,
        name: str,
        values: Sequence[float],
        *,
        at_least: float | None = None,
        at_most: float | None = None,
        unit: str = "x",
    ) -> None:
        """A result, whose median is held against its target if it has one."""
        is_met, words = verdict(values, at_least, at_most)
        print(f"{name}: {spread(values)} {unit}{f'; target {words}' if words else ''}", flush=True)
        self._has_missed |= not is_met
        self._keep({"name": name, "values": list(values), "unit": unit, "at_least": at_least, "at_most": at_most})

    def finish(self, *, counts_targets: bool = True) -> None:
        """Exits with 1 if a target was missed."""
        sys.exit(int(self._has_missed and counts_targets))

    def _keep(self, result: dict[str, object]) -> None:
        if path := os.environ.get("BENCHMARK_RESULTS"):
            with open(path, "a") as file:
                print(json.dumps(result), file=file)
