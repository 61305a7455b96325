"""The main plot: disk speed beside the peers, and the time to first token."""

import re
import statistics
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.disk import LMCACHE, OURS, VLLM, VLLM_SPREAD

COLOURS = {OURS: "#1f6fb2", VLLM: "#e08a1e", VLLM_SPREAD: "#f3c98b", LMCACHE: "#7a7a7a"}


def bars(axes: Axes, places: list[float], samples: list[list[float]], **style: object) -> None:
    medians = [statistics.median(values) for values in samples]
    below = [median - min(values) for median, values in zip(medians, samples, strict=True)]
    above = [max(values) - median for median, values in zip(medians, samples, strict=True)]
    axes.bar(places, medians, yerr=[below, above], error_kw={"linewidth": 0.8}, **style)


def disk_speeds(axes: Axes, results: list[dict], work: str) -> None:
    found = {
        (match[2], int(match[1])): result["values"]
        for result in results
        if (match := re.fullmatch(rf"(\d+) KiB {work}, (.+)", result["name"]))
    }
    sizes = sorted({size for _, size in found})
    for number, (name, colour) in enumerate(COLOURS.items()):
        places = [place + 0.2 * number - 0.3 for place in range(len(sizes))]
        bars(axes, places, [found[name, size] for size in sizes], width=0.2, color=colour, label=name)
    axes.set_xticks(range(len(sizes)), [f"{size} KiB" for size in sizes])
    axes.set(title=f"Disk {work} (higher is better)", xlabel="block size", ylabel="MiB/s")


def first_tokens(axes: Axes, results: list[dict]) -> None:
    start = "first token from "
    found = {it["name"].removeprefix(start): it["values"] for it in results if it["name"].startswith(start)}
    colours = [COLOURS.get(name.partition("'")[0], COLOURS[VLLM]) for name in found]
    bars(axes, list(range(len(found))), list(found.values()), width=0.6, color=colours)
    axes.set_xticks(range(len(found)), ["\n".join(name.rsplit(" ", 1)) for name in found])
    axes.set(title="Time to first token (lower is better)", ylabel="ms")


def draw(disk: list[dict], ttft: list[dict], path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    load, save, first = figure.subplots(1, 3)
    disk_speeds(load, disk, "load")
    disk_speeds(save, disk, "save")
    first_tokens(first, ttft)
    for axes in (load, save, first):
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*load.get_legend_handles_labels(), loc="outside lower center", ncols=len(COLOURS), frameon=False)
    figure.savefig(path, dpi=100)
