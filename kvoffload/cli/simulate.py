"""`kvoffload simulate`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

import msgspec
import typer

from kvoffload.cli import common
from kvoffload.errors import InputError
from kvoffload.inspection.models import token_size
from kvoffload.inspection.plot import hit_rate_svg
from kvoffload.inspection.simulation import Recording, recorded
from kvoffload.inspection.traces import Request, open_traffic
from kvoffload.settings import parse_share
from kvoffload.units import format_size, parse_size
from kvoffload.warmup.prompt import Problem

_CAPACITIES = ("1%", "2%", "5%", "10%", "25%", "50%", "100%")
_MOST_PROBLEMS_SHOWN = 20
_BAR_CELLS = 40


class _Point(msgspec.Struct):
    blocks: int
    tokens: int
    bytes: int | None
    hit_tokens: int
    hit_rate: float


def simulate(
    trace: Annotated[str, typer.Argument(help="A trace with hash_ids, or a request log; - is standard input.")],
    capacity: Annotated[
        list[str] | None,
        typer.Option(metavar="SIZE", help="A size, or a share of all distinct blocks such as 10%. May be repeated."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="A model's folder or id, for its bytes per token and its tokenizer.")
    ] = None,
    bytes_per_token: Annotated[str | None, typer.Option(metavar="SIZE", help="In place of the model's.")] = None,
    block_tokens: Annotated[
        int | None, typer.Option(min=1, max=2**31, metavar="N", help="By default 512 for a trace and 16 for a log.")
    ] = None,
    plot: Annotated[str | None, typer.Option(metavar="FILE", help="Also write the curve as SVG.")] = None,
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
    if plot is not None:
        common.check_output(plot)
    problems: list[Problem] = []
    with open_traffic(trace, block_tokens, model) as traffic, recorded(_valid(traffic.requests, problems)) as recording:
        if not recording.requests:
            raise InputError(str(problems[0]) if problems else f"{trace} holds no requests")
        size = traffic.block_tokens
        distinct, hits = _replay(recording, wanted, size)
    points = [
        _Point(blocks, blocks * size, token_bytes and blocks * size * token_bytes, hit * size, hit * size / total)
        for blocks, hit in sorted(hits.items())
        for total in [max(1, recording.tokens)]
    ]
    if plot is not None:
        labelled = [(point.blocks, _label(point), point.hit_rate) for point in points]
        common.write_output(plot, hit_rate_svg(labelled, "" if token_bytes else " in tokens"))
    if as_json:
        totals = {"requests": recording.requests, "prompt_tokens": recording.tokens, "bad_lines": len(problems)}
        common.print_json(totals | {"block_tokens": size, "distinct_blocks": distinct, "capacities": points})
    else:
        print(f"{recording.requests:,} requests, {recording.tokens:,} tokens, {distinct:,} distinct blocks of {size}\n")
        _print_points(points, distinct)
    for problem in problems[:_MOST_PROBLEMS_SHOWN]:
        common.print_error(str(problem))
    if problems:
        common.print_error(f"bad lines that were left out: {len(problems):,}")
        raise typer.Exit(common.EXIT_FAILED)


def _capacity(word: str, token_bytes: int | None) -> float | int:
    """A share of the distinct blocks, or a whole number of tokens."""
    if word.strip().endswith("%"):
        return parse_share(word)
    size = parse_size(word)
    if token_bytes is None:
        raise InputError(f"a capacity of {word} needs --model or --bytes-per-token; a share such as 10% does not")
    return size // token_bytes


def _valid(items: Iterable[Request | Problem], problems: list[Problem]) -> Iterator[Request]:
    with common.progress("Reading"):
        for item in items:
            if isinstance(item, Problem):
                problems.append(item)
            else:
                yield item


def _replay(recording: Recording, wanted: Sequence[float | int], block_tokens: int) -> tuple[int, dict[int, int]]:
    """The number of distinct blocks, and the blocks that hit at each capacity."""
    done = 0
    with common.progress("Replaying") as progress:

        def advance(requests: int) -> None:
            nonlocal done
            done += requests
            progress(done, recording.requests * (len(wanted) + 1))

        most_hits, distinct = recording.replay(None, advance)
        capacities = {round(it * distinct) if isinstance(it, float) else it // block_tokens for it in wanted}
        hits = {it: recording.replay(it, advance).hit_blocks if it < distinct else most_hits for it in capacities}
    return distinct, hits


def _label(point: _Point) -> str:
    return f"{point.tokens:,}" if point.bytes is None else format_size(point.bytes)


def _print_points(points: Sequence[_Point], distinct: int) -> None:
    best = max(point.hit_rate for point in points) or 1
    rows = [
        (
            *([] if point.bytes is None else [format_size(point.bytes)]),
            point.tokens,
            f"{point.blocks / max(1, distinct):.0%}",
            f"{point.hit_rate:.1%}",
            "#" * round(_BAR_CELLS * point.hit_rate / best),
        )
        for point in points
    ]
    common.print_table((*([] if points[0].bytes is None else ["capacity"]), "tokens", "of all", "hit rate", ""), rows)
