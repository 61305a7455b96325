"""`kvoffload simulate`."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from kvoffload.cli import common
from kvoffload.cli.prompts import FieldOption, field_roles
from kvoffload.errors import InputError
from kvoffload.inspection.models import token_size
from kvoffload.inspection.plot import hit_rate_svg
from kvoffload.inspection.simulation import Recording, recorded
from kvoffload.inspection.traces import open_traffic
from kvoffload.inspection.traffic import TracedRequest
from kvoffload.settings import parse_share
from kvoffload.units import format_size, parse_size
from kvoffload.warmup.prompt import Problem, Skipped

_CAPACITIES = ("1%", "2%", "5%", "10%", "25%", "50%", "100%")
_MOST_PROBLEMS_SHOWN = 20
_BAR_CELLS = 40


class _Point(msgspec.Struct):
    blocks: int
    tokens: int
    bytes: int | None
    hit_tokens: int
    hit_rate: float
    lru_hit_rate: float
    optimal_hit_rate: float  # of one tier as large as both, with no budget
    written_tokens: int


def simulate(
    trace: Annotated[str, typer.Argument(help="A trace or a request log, as a file or a folder; - is standard input.")],
    capacity: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SIZE", help="Of the disk: a size, or a share of all distinct blocks such as 10%. May be repeated."
        ),
    ] = None,
    ram_size: Annotated[str | None, typer.Option(metavar="SIZE", help="A RAM tier in front, given likewise.")] = None,
    disk_writes_per_day: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="A write budget, or a share such as 33% of what is written without one."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="A model's folder or id, for its bytes per token and its tokenizer.")
    ] = None,
    chat_template: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The server's chat template, if it is not the model's.")
    ] = None,
    bytes_per_token: Annotated[str | None, typer.Option(metavar="SIZE", help="In place of the model's.")] = None,
    block_tokens: Annotated[
        int | None,
        typer.Option(min=1, max=2**31, metavar="N", help="By default a trace's own or 512, and 16 for a log."),
    ] = None,
    field: FieldOption = None,
    plot: Annotated[str | None, typer.Option(metavar="FILE", help="Also write the curves as SVG.")] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Replay traffic through the store's eviction, and show the hit rate at each capacity. It needs no store.

    \b
    Example:
      kvoffload simulate requests.jsonl --model /models/llama-8b --plot curve.svg
    """
    token_bytes = parse_size(bytes_per_token) if bytes_per_token else token_size(model).bytes if model else None
    if token_bytes == 0:
        raise InputError("--bytes-per-token must be at least 1")
    wanted = [_capacity(word, token_bytes) for given in capacity or _CAPACITIES for word in given.split(",")]
    ram = 0 if ram_size is None else _capacity(ram_size, token_bytes)
    budget = None if disk_writes_per_day is None else _capacity(disk_writes_per_day, token_bytes)
    if plot is not None:
        common.check_output(plot)
    problems: list[Problem] = []
    skipped = Counter[str]()
    with (
        open_traffic(
            trace, block_tokens, model, chat_template, field_roles(field), needs_times=isinstance(budget, int)
        ) as traffic,
        recorded(_valid(traffic.requests, problems, skipped), traffic.block_tokens) as recording,
    ):
        if not recording.requests:
            raise InputError(str(problems[0]) if problems else f"{trace} holds no requests")
        if isinstance(budget, int) and not recording.seconds:
            raise InputError("a budget in bytes needs a trace with timestamps: give a share such as 33% instead")
        size, distinct = traffic.block_tokens, recording.distinct_blocks
        disks = sorted({_blocks(it, distinct, size) for it in wanted})
        with common.progress("Replaying") as progress:
            done, total = itertools.count(1), recording.requests * len(disks) * (3 + isinstance(budget, float))
            recording.on_request = lambda: progress(next(done), total)
            points = [_point(recording, it, _blocks(ram, distinct, size), budget, size, token_bytes) for it in disks]
    if plot is not None:
        labelled = [(it.blocks, _label(it), it.hit_rate, it.lru_hit_rate, it.optimal_hit_rate) for it in points]
        common.write_output(plot, hit_rate_svg(labelled, "" if token_bytes else " in tokens"))
    if as_json:
        totals = {"requests": recording.requests, "prompt_tokens": recording.tokens, "bad_lines": len(problems)}
        common.print_json(totals | {"block_tokens": size, "distinct_blocks": distinct, "capacities": points})
    else:
        print(f"{recording.requests:,} requests, {recording.tokens:,} tokens, {distinct:,} distinct blocks of {size}\n")
        _print_points(points, distinct, token_bytes)
    if skipped:
        common.print_error(f"skipped: {', '.join(f'{count:,} {reason}' for reason, count in skipped.items())}")
    for problem in problems[:_MOST_PROBLEMS_SHOWN]:
        common.print_error(str(problem))
    if problems:
        common.print_error(f"bad lines that were left out: {len(problems):,}")
        raise typer.Exit(common.EXIT_FAILED)


def _capacity(word: str, token_bytes: int | None) -> float | int:
    """Parse a capacity to a share of the distinct blocks, or a whole number of tokens."""
    if word.strip().endswith("%"):
        return parse_share(word)
    size = parse_size(word)
    if token_bytes is None:
        raise InputError(f"a size of {word} needs --model or --bytes-per-token; a share such as 10% does not")
    return size // token_bytes


def _valid(
    items: Iterable[TracedRequest | Problem], problems: list[Problem], skipped: Counter[str]
) -> Iterator[TracedRequest]:
    with common.progress("Reading"):
        for item in items:
            if isinstance(item, Skipped):
                skipped[item.reason] += 1
            elif isinstance(item, Problem):
                problems.append(item)
            else:
                yield item


def _blocks(size: float | int, distinct: int, block_tokens: int) -> int:
    return round(size * distinct) if isinstance(size, float) else size // block_tokens


def _point(
    recording: Recording, disk: int, ram: int, budget: float | int | None, block_tokens: int, token_bytes: int | None
) -> _Point:
    writes = None
    if isinstance(budget, float):
        writes = budget * recording.replay(disk, ram).written_blocks
    elif budget is not None:
        writes = budget / block_tokens * recording.seconds / 86400
    ours, lru = (recording.replay(disk, ram, eviction, writes) for eviction in ("auto", "lru"))
    hits = (ours.hit_blocks, lru.hit_blocks, recording.best_hits(disk + ram))
    hit_rate, lru_rate, best_rate = (it * block_tokens / max(1, recording.tokens) for it in hits)
    tokens, written = disk * block_tokens, ours.written_blocks * block_tokens
    size = token_bytes and tokens * token_bytes
    return _Point(disk, tokens, size, ours.hit_blocks * block_tokens, hit_rate, lru_rate, best_rate, written)


def _label(point: _Point) -> str:
    return f"{point.tokens:,}" if point.bytes is None else format_size(point.bytes)


def _print_points(points: Sequence[_Point], distinct: int, token_bytes: int | None) -> None:
    best = max(point.hit_rate for point in points) or 1
    rows = [
        (
            *([] if point.bytes is None else [format_size(point.bytes)]),
            point.tokens,
            f"{point.blocks / max(1, distinct):.0%}",
            format_size(point.written_tokens * token_bytes) if token_bytes else point.written_tokens,
            f"{point.lru_hit_rate:.1%}",
            f"{point.optimal_hit_rate:.1%}",
            f"{point.hit_rate:.1%}",
            "#" * round(_BAR_CELLS * point.hit_rate / best),
        )
        for point in points
    ]
    common.print_table(
        (
            *([] if points[0].bytes is None else ["capacity"]),
            "tokens",
            "of all",
            "written",
            "LRU",
            "optimum",
            "hit rate",
            "",
        ),
        rows,
    )
