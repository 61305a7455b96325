"""`kvoffload simulate`."""

import enum
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from kvoffload.tiers.simulated import NodeSizes
from kvoffload.units import format_size, parse_size
from kvoffload.warmup.prompt import Problem, Skipped

_CAPACITIES = ("1%", "2%", "5%", "10%", "25%", "50%", "100%")
_RAM_IN_POOLS = (0, 0.5, 1, 2, 4)
_MOST_ENGINES = 1024
_MOST_PROBLEMS_SHOWN = 20
_BAR_CELLS = 40


class _Routing(enum.StrEnum):
    PREFIX = "prefix"
    ROUND_ROBIN = "round-robin"


class _Point(msgspec.Struct):
    blocks: int  # of the disk
    tokens: int
    bytes: int | None
    hit_tokens: int
    hit_rate: float
    lru_hit_rate: float
    optimal_hit_rate: float  # of one tier as large as the pools, RAM and disk together, with no budget
    written_tokens: int
    ram_tokens: int
    ram_bytes: int | None
    engine_hit_rate: float  # the part of `hit_rate` that the engines' own caches serve
    ram_hit_rate: float  # and the part that RAM adds to it


def simulate(
    trace: Annotated[str, typer.Argument(help="A trace or a request log, as a file or a folder; - is standard input.")],
    capacity: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SIZE", help="Of the disk: a size, or a share of all distinct blocks such as 10%. May be repeated."
        ),
    ] = None,
    ram_size: Annotated[
        list[str] | None, typer.Option(metavar="SIZE", help="The node's RAM tier, given likewise. May be repeated.")
    ] = None,
    pool_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Each engine's own KV cache. The node then has no disk without --capacity."),
    ] = None,
    engines: Annotated[
        int | None, typer.Option(min=1, max=_MOST_ENGINES, metavar="N", help="That share the node's RAM; 1 by default.")
    ] = None,
    routing: Annotated[
        _Routing | None, typer.Option(help="Among the engines: by default to the one with the longest prefix.")
    ] = None,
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
      kvoffload simulate requests.jsonl --model /models/llama-8b --pool-size 110GiB --engines 8
    """
    token_bytes = parse_size(bytes_per_token) if bytes_per_token else token_size(model).bytes if model else None
    if token_bytes == 0:
        raise InputError("--bytes-per-token must be at least 1")
    if pool_size is None and (engines or routing):
        raise InputError("--engines and --routing need --pool-size, the size of each engine's own KV cache")
    pool = None if pool_size is None else _capacity(pool_size, token_bytes)
    disks = _capacities(capacity or (_CAPACITIES if pool is None else ()), token_bytes)
    rams = _capacities(ram_size or (), token_bytes)
    if disk_writes_per_day is not None and not disks:
        raise InputError("--disk-writes-per-day needs a disk: give its --capacity")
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
        node = NodeSizes(0, 0, _blocks(pool or 0, distinct, size), engines or 1, (routing or _Routing.PREFIX).value)
        if pool is not None and not node.pool:
            raise InputError(f"a --pool-size of {pool_size} does not hold one block of {size} tokens")
        nodes = _nodes(node, *([_blocks(it, distinct, size) for it in sizes] for sizes in (disks, rams)))
        if plot is not None and len({it.disk for it in nodes}) > 1 and len({it.ram for it in nodes}) > 1:
            raise InputError("--plot draws one curve: give either one --capacity or one --ram-size")
        with common.progress("Replaying") as progress:
            done, total = itertools.count(1), recording.requests * len(nodes) * (3 + isinstance(budget, float))
            recording.on_request = lambda: progress(next(done), total)
            points = [_point(recording, it, budget, size, token_bytes) for it in nodes]
    if plot is not None:
        common.write_output(plot, _plot(points, token_bytes))
    if as_json:
        totals = {"requests": recording.requests, "prompt_tokens": recording.tokens, "bad_lines": len(problems)}
        common.print_json(totals | {"block_tokens": size, "distinct_blocks": distinct, "capacities": points})
    else:
        print(f"{recording.requests:,} requests, {recording.tokens:,} tokens, {distinct:,} distinct blocks of {size}\n")
        _print_points(points, distinct, token_bytes, has_engines=pool is not None)
    if skipped:
        common.print_error(f"skipped: {', '.join(f'{count:,} {reason}' for reason, count in skipped.items())}")
    for problem in problems[:_MOST_PROBLEMS_SHOWN]:
        common.print_error(str(problem))
    if problems:
        common.print_error(f"bad lines that were left out: {len(problems):,}")
        raise typer.Exit(common.EXIT_FAILED)


def _capacities(given: Iterable[str], token_bytes: int | None) -> list[float | int]:
    return [_capacity(word, token_bytes) for words in given for word in words.split(",")]


def _capacity(word: str, token_bytes: int | None) -> float | int:
    """Parse a capacity to a share of the distinct blocks, or a whole number of tokens."""
    if word.strip().endswith("%"):
        return parse_share(word)
    size = parse_size(word)
    if size and token_bytes is None:
        raise InputError(f"a size of {word} needs --model or --bytes-per-token; a share such as 10% does not")
    return size // (token_bytes or 1)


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


def _nodes(node: NodeSizes, disks: Sequence[int], rams: Sequence[int]) -> list[NodeSizes]:
    """Return the node with each pair of sizes. Engines' pools suggest sizes of RAM, if none is given."""
    rams = rams or [int(it * node.pool * node.engines) for it in _RAM_IN_POOLS]
    return [node._replace(disk=disk, ram=ram) for disk in sorted({*disks} or {0}) for ram in sorted({*rams})]


def _point(
    recording: Recording, node: NodeSizes, budget: float | int | None, block_tokens: int, token_bytes: int | None
) -> _Point:
    def rate(blocks: int) -> float:
        return blocks * block_tokens / max(1, recording.tokens)

    writes = None
    if isinstance(budget, float):
        writes = budget * recording.replay(node).written_blocks
    elif budget is not None:
        writes = budget / block_tokens * recording.seconds / 86400
    ours, lru = (recording.replay(node, eviction, writes) for eviction in ("auto", "lru"))
    return _Point(
        blocks=node.disk,
        tokens=node.disk * block_tokens,
        bytes=token_bytes and node.disk * block_tokens * token_bytes,
        hit_tokens=ours.hit_blocks * block_tokens,
        hit_rate=rate(ours.hit_blocks),
        lru_hit_rate=rate(lru.hit_blocks),
        optimal_hit_rate=rate(recording.best_hits(node.total)),
        written_tokens=ours.written_blocks * block_tokens,
        ram_tokens=node.ram * block_tokens,
        ram_bytes=token_bytes and node.ram * block_tokens * token_bytes,
        engine_hit_rate=rate(ours.engine_hits),
        ram_hit_rate=rate(ours.ram_hits),
    )


def _amount(tokens: int, token_bytes: int | None) -> str:
    return format_size(tokens * token_bytes) if token_bytes else f"{tokens:,}"


def _plot(points: Sequence[_Point], token_bytes: int | None) -> str:
    """Draw the hit rate against the size that varies. Its axis is logarithmic, and so has no place for 0."""
    by_ram = len({it.ram_tokens for it in points}) > 1
    sized = [(it.ram_tokens if by_ram else it.tokens, it) for it in points]
    labelled = [
        (tokens, _amount(tokens, token_bytes), it.hit_rate, it.lru_hit_rate, it.optimal_hit_rate)
        for tokens, it in [it for it in sized if it[0]] or sized
    ]
    return hit_rate_svg(labelled, (" of RAM" if by_ram else "") + ("" if token_bytes else " in tokens"))


def _print_points(points: Sequence[_Point], distinct: int, token_bytes: int | None, *, has_engines: bool) -> None:
    best = max(point.hit_rate for point in points) or 1
    has_ram = any(point.ram_tokens for point in points)
    has_disk = any(point.blocks for point in points) or not (has_ram or has_engines)
    columns: list[tuple[object, str, Callable[[_Point], object]]] = [
        (has_disk and token_bytes, "capacity", lambda it: _amount(it.tokens, token_bytes)),
        (has_disk, "tokens", lambda it: it.tokens),
        (has_disk, "of all", lambda it: f"{it.blocks / max(1, distinct):.0%}"),
        (has_disk, "written", lambda it: _amount(it.written_tokens, token_bytes)),
        (has_ram, "RAM" if token_bytes else "RAM tokens", lambda it: _amount(it.ram_tokens, token_bytes)),
        (has_engines, "in engines", lambda it: f"{it.engine_hit_rate:.1%}"),
        (has_ram, "from RAM", lambda it: f"{it.ram_hit_rate:.1%}"),
        (True, "LRU", lambda it: f"{it.lru_hit_rate:.1%}"),
        (True, "optimum", lambda it: f"{it.optimal_hit_rate:.1%}"),
        (True, "hit rate", lambda it: f"{it.hit_rate:.1%}"),
        (True, "", lambda it: "#" * round(_BAR_CELLS * it.hit_rate / best)),
    ]
    shown = [(name, cell) for is_shown, name, cell in columns if is_shown]
    common.print_table([name for name, _ in shown], [[cell(point) for _, cell in shown] for point in points])
