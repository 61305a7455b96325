"""`kvoffload warm`."""

import os
import signal
import sys
import threading
import time
from typing import Annotated

import msgspec
import typer

from kvoffload import warmup
from kvoffload.cli import common
from kvoffload.cli.prompts import FieldOption
from kvoffload.errors import InputError
from kvoffload.units import format_size
from kvoffload.warmup.api import CONCURRENCY, WAIT
from kvoffload.warmup.prompt import Problem
from kvoffload.warmup.reading.roles import parse_field_flags
from kvoffload.warmup.report import Event, Planned, Summary

_BEST_EFFORT_DEADLINE = "10m"
_EXIT_CANCELLED = 130
_SECONDS_BETWEEN_LOGGED_PROGRESS = 10.0
_PLAN_ROW = "{:>10}  {:>9}  {:>10}  {:>10}  {}"
_STOPPED = {
    "budget": "The budget is spent.",
    "deadline": "The deadline passed before the end; another run goes on from here.",
    "cancelled": "Cancelled before the end; another run goes on from here.",
}


def warm(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PROMPTS", help="Files, folders, or - for standard input. Flags after -- go to the engine."
        ),
    ] = None,
    server: Annotated[str | None, typer.Option(metavar="URL", help="A running OpenAI-compatible server.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model to start; with --server, the one to ask for.")
    ] = None,
    engine: Annotated[
        str | None, typer.Option(metavar="NAME", help="vllm (the default), sglang or transformers.")
    ] = None,
    field: FieldOption = None,
    store: common.StoreOption = None,
    from_namespace: Annotated[
        str | None, typer.Option(metavar="ID", help="Recompute the hottest prefixes of an old namespace.")
    ] = None,
    from_shared: Annotated[
        bool, typer.Option("--from-shared", help="Download the fleet's hottest prefixes, with no engine.")
    ] = False,
    shared: common.SharedOption = None,
    budget: Annotated[
        str | None,
        typer.Option(metavar="SIZE|TIME", help="Take the prompts as a log, and warm their best shared prefixes."),
    ] = None,
    salt: Annotated[str | None, typer.Option(metavar="TEXT", help="The cache salt of prompts that have none.")] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Say that anybody may hit a log's unsalted prompts, also beside tenants.")
    ] = False,
    pin: Annotated[bool, typer.Option("--pin", help="Keep the result from eviction.")] = False,
    pin_for: Annotated[
        str | None, typer.Option("--for", metavar="TIME", help="Let --pin expire after this long, such as 2h.")
    ] = None,
    concurrency: Annotated[int, typer.Option(metavar="N", help="Requests under way at once.")] = CONCURRENCY,
    wait: Annotated[str, typer.Option(metavar="TIME", help="How long the server may be down or busy.")] = WAIT,
    deadline: Annotated[str | None, typer.Option(metavar="TIME", help="Stop this long after the start.")] = None,
    best_effort: Annotated[
        bool, typer.Option("--best-effort", help="Exit with 0 whatever happens. The deadline is then 10m unless given.")
    ] = False,
    dry_run: common.DryRunOption = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON lines, of which the last is the summary.")
    ] = False,
) -> None:
    """Compute prompts ahead of traffic, so that a new replica's first request is a hit.

    A server's API key is read from VLLM_API_KEY or OPENAI_API_KEY. With a store, what it holds is skipped and the
    rest is confirmed.

    \b
    Examples:
      kvoffload warm prompts.jsonl --server http://localhost:8000 --store /var/cache/kv
      kvoffload warm requests.jsonl.gz --budget 20GiB --model /models/llama --store /var/cache/kv -- -tp 2
      kvoffload warm --from-shared --shared s3://bucket/kv --budget 20GiB --store /var/cache/kv
    """
    words = words or []
    first_flag = next((at for at, word in enumerate(words) if word.startswith("-") and word != "-"), len(words))
    display, cancel = _Display(as_json), threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
        signal.signal(number, lambda *_: cancel.set())
    try:
        summary = warmup.warm(
            words[:first_flag] or None,
            fields=parse_field_flags(field),
            server=server,
            model=model,
            engine=engine,
            engine_arguments=words[first_flag:],
            store=store,
            from_namespace=from_namespace,
            from_shared=from_shared,
            shared=shared,
            budget=budget,
            salt=salt,
            public=public,
            pin=pin,
            pin_for=pin_for,
            dry_run=dry_run,
            concurrency=concurrency,
            wait=wait,
            deadline=deadline or (_BEST_EFFORT_DEADLINE if best_effort else None),
            on_event=display.show,
            cancel=cancel,
        )
    except Exception as error:
        if not best_effort:
            raise
        summary = Summary(dry_run=dry_run, error=str(error) if isinstance(error, InputError) else repr(error))
    code = _EXIT_CANCELLED if summary.stopped == "cancelled" else 0 if summary.ok else common.EXIT_FAILED
    try:
        display.finish(summary)
    except OSError:
        if not best_effort:
            raise
        os._exit(0)
    if summary.stopped in ("deadline", "cancelled"):
        # A thread may be stuck in a read or in a model, and Python's own exit would trip over it.
        os._exit(0 if best_effort else code)
    raise typer.Exit(0 if best_effort else code)


class _Display:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._is_terminal = sys.stderr.isatty()
        self._logged_at = time.monotonic()
        self._has_plan = False

    def show(self, event: Event) -> None:
        self._erase_progress()
        if isinstance(event, Problem):
            common.print_error(str(event))
        if self._as_json:
            kind = "problem" if isinstance(event, Problem) else "plan" if isinstance(event, Planned) else "progress"
            self._print_json(kind, event)
        elif isinstance(event, Planned):
            if not self._has_plan:
                self._has_plan = True
                print(_PLAN_ROW.format("requests", "tokens", "new tokens", "size", "where"))
            counts = (f"{count:,}" for count in (event.requests, event.tokens, event.new_tokens))
            print(_PLAN_ROW.format(*counts, format_size(event.bytes), common.plain(event.where)))
        elif isinstance(event, Summary) and self._is_terminal:
            print(f"{event.seconds:.0f} s: {_progress(event)}", end="\r", file=sys.stderr, flush=True)
        elif isinstance(event, Summary) and time.monotonic() > self._logged_at + _SECONDS_BETWEEN_LOGGED_PROGRESS:
            self._logged_at = time.monotonic()
            common.print_error(f"after {event.seconds:.0f} s: {_progress(event)}")

    def finish(self, summary: Summary) -> None:
        self._erase_progress()
        if summary.error:
            common.print_error(summary.error)
        if self._as_json:
            self._print_json("summary", summary)
            return
        lines = [f"{_counts(summary)}, in {summary.seconds:.1f} s."]
        if summary.skipped:
            lines.append(f"Skipped: {', '.join(f'{count:,} {reason}' for reason, count in summary.skipped.items())}.")
        if summary.dry_run:
            lines.append(f"Would store {format_size(summary.bytes)} of KV. Nothing was computed.")
        elif summary.confirmed and summary.warmed + summary.cached:
            pinned = f", {summary.pinned:,} pinned" if summary.pinned else ""
            place = f"namespace {common.short(summary.namespace)}" if summary.namespace else "the store"
            lines.append(f"Confirmed in {place}: {format_size(summary.bytes)} new{pinned}.")
        elif summary.warmed:
            lines.append("With --store, what is cached is skipped and the rest is confirmed.")
        if summary.stopped:
            lines.append(_STOPPED[summary.stopped])
        print(*lines, sep="\n", flush=True)

    def _print_json(self, kind: str, event: Event) -> None:
        fields = msgspec.structs.asdict(event)
        fields.pop("problems", None)  # each had a line of its own
        print(common.to_json({"type": kind, **fields}), flush=True)

    def _erase_progress(self) -> None:
        if self._is_terminal and not self._as_json:
            print("\x1b[K", end="", file=sys.stderr, flush=True)


def _progress(summary: Summary) -> str:
    return _counts(summary) if summary.prompts or summary.log_requests else "waiting for the engine"


def _counts(summary: Summary) -> str:
    subject = common.counted(summary.prompts, "prompt")
    if summary.log_requests:
        subject = common.counted(summary.prompts, "prefix", "prefixes") + f" from {summary.log_requests:,} requests"
    return (
        f"{subject}, {summary.tokens:,} tokens: {summary.warmed:,} {'to warm' if summary.dry_run else 'warmed'}, "
        f"{summary.cached:,} already cached, {summary.failed:,} failed"
    )
