"""`warm`, the Python call behind `kvoffload warm`."""

import contextlib
import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from kvoffload.errors import InputError, KVOffloadError
from kvoffload.settings import resolve
from kvoffload.tiers.opening import open_existing, required_path
from kvoffload.tiers.records import pin_seconds
from kvoffload.units import parse_duration
from kvoffload.warmup.admission import Admission
from kvoffload.warmup.budget import Budget, parse_budget
from kvoffload.warmup.clock import Clock, OutOfTime
from kvoffload.warmup.engines import Engine, EngineError, Keying, connector
from kvoffload.warmup.hottest import Hottest
from kvoffload.warmup.job import Job
from kvoffload.warmup.prompt import FileProblem, Problem, Prompt
from kvoffload.warmup.reading import FieldRoles, Source, read_prompts
from kvoffload.warmup.report import Listener, Summary, WarmupProgress
from kvoffload.warmup.stored import Stored
from kvoffload.warmup.tasks import NO_RECEIPT, Tasks

if TYPE_CHECKING:
    from kvoffload.warmup.server import Server

CONCURRENCY = 4
WAIT = "10m"

_MAX_CONCURRENCY = 1024
_GRACE_SECONDS = 3.0  # for the job to stop its engine, once time is up
_SECONDS_BETWEEN_PROGRESS = 1.0
_log = logging.getLogger(__name__)


def warm(
    prompts: Source | Iterable[Source] | None = None,
    *,
    fields: Mapping[str, str] | None = None,
    server: str | None = None,
    model: str | os.PathLike[str] | None = None,
    engine: str | None = None,
    engine_arguments: Sequence[str] = (),
    store: str | os.PathLike[str] | None = None,
    from_namespace: str | None = None,
    from_shared: bool = False,
    shared: str | None = None,
    budget: int | str | None = None,
    salt: str | None = None,
    public: bool = False,
    pin: bool = False,
    pin_for: float | str | None = None,
    dry_run: bool = False,
    concurrency: int = CONCURRENCY,
    wait: float | str = WAIT,
    deadline: float | str | None = None,
    on_event: Listener | None = None,
    cancel: threading.Event | None = None,
) -> Summary:
    """Has a running `server`, or else an `engine` that is started for `model`, compute and store prompts.

    `prompts` are paths or request bodies. With a `budget` they are a log, and only what they share is warmed.
    `fields` says which field of a record is which, as in `{"question": "user"}`.
    Where there are tenants, a log that may have lost its salts needs a `salt` for them, or to be called `public`.
    With `from_shared` nothing is computed: the fleet's hottest prefixes, perhaps of one `model`, are downloaded.
    `on_event` gets each `Problem`, each `Planned` item of a dry run, and every second the `Summary` so far.
    Bad arguments raise `InputError`. All else that goes wrong is in the summary, whose `ok` is then false.
    """
    if not from_shared:
        if shared is not None and not server:
            raise InputError("--shared goes with --from-shared or --server; an engine takes it from its own settings")
        _check_source(prompts, from_namespace)
        _check_engine(server, model, engine, engine_arguments)
    elif prompts is not None or any((from_namespace, server, engine, engine_arguments, pin)):
        raise InputError("--from-shared takes no prompts, engine, --server, --from-namespace or --pin")
    if (salt is not None or public) and prompts is None:
        raise InputError("--salt and --public go with prompts")
    if salt is not None and (public or not salt):
        raise InputError("give --salt or --public, but not both" if public else "--salt is empty")
    if (pinned_seconds := pin_seconds(pin_for)) and not pin:
        raise InputError("--for goes with --pin")
    if not isinstance(concurrency, int) or not 1 <= concurrency <= _MAX_CONCURRENCY:
        raise InputError(f"concurrency must be from 1 to {_MAX_CONCURRENCY}, not {concurrency!r}")
    limit, timeout = None if budget is None else parse_budget(budget), parse_duration(wait)
    roles = FieldRoles(fields)
    clock = Clock(None if deadline is None else parse_duration(deadline))
    name, report = None if model is None else os.fspath(model), WarmupProgress(on_event, dry_run)

    def work() -> None:
        settings = resolve({"store": store, "shared": shared})
        if from_shared:
            from kvoffload.warmup.from_shared import warm_from_shared

            warm_from_shared(settings, name, limit or Budget(), report, clock)
            return
        if server and pin:
            required_path(settings.store)
        read = _readable(read_prompts(() if prompts is None else prompts, roles))
        read = (_salted(prompt, salt) for prompt in read) if salt else read
        with contextlib.ExitStack() as stack:
            hottest = None
            if from_namespace is not None:
                catalog = open_existing(required_path(settings.store), writable=False)
                hottest = Hottest(stack.enter_context(contextlib.closing(catalog)), from_namespace, settings.ttl)
            if server:
                running: Engine = stack.enter_context(connect(server, name, clock, timeout))
            else:
                running = stack.enter_context(
                    connector(engine or "vllm").start(str(name), engine_arguments, settings.store, clock)
                )
            stored, path = None, running.store or settings.store
            admission = Admission(settings, path, is_log=limit is not None, public=public, dry_run=dry_run)
            stack.callback(admission.close)
            tasks = Tasks(running, name if server else running.served.bases[0], admission, report, clock)
            keying = (
                tasks.keying(tasks.default_model)
                if path or running.served.is_vllm or running.served.is_sglang
                else None
            )
            is_ram_only = bool(keying and not keying.has_disk)
            if is_ram_only and not server:
                raise InputError("with disk_size=0 the KV would end with the engine: warm a running one, with --server")
            if path or is_ram_only:
                _expect_saves(keying, path, report)
            if path and (pin or not is_ram_only):
                # Only once the engine is up, since it may be the one to create the store.
                stored = stack.enter_context(
                    contextlib.closing(Stored(path, writable=pin and not dry_run, pin_seconds=pinned_seconds))
                )
            if hottest:
                if hottest.namespace_id == report.summary.namespace:
                    raise InputError(f"the engine already uses namespace {from_namespace}")
                chosen = tasks.within(limit or Budget(), hottest.ranked())
            elif limit is not None:
                chosen = tasks.within(limit, tasks.shared_prefixes(read))
            else:
                chosen = tasks.of_prompts(read, with_keys=bool(stored or is_ram_only or dry_run))
            Job(running, stored, report, clock, concurrency=concurrency, pin=pin).run(chosen)
            if limit is not None and not hottest and not report.summary.prompts and not report.summary.stopped:
                _log.warning("the requests share no block, so nothing was warmed: without a budget, each one is")

    return _supervised(work, report, clock, cancel or threading.Event())


def _check_source(prompts: object, from_namespace: str | None) -> None:
    if (prompts is None) == (from_namespace is None):
        raise InputError("give either prompts (a file, a folder, or - for standard input) or --from-namespace")


def _check_engine(server: str | None, model: object, engine: str | None, arguments: Sequence[str]) -> None:
    if server and (engine or arguments):
        raise InputError("--server uses a running engine, so it takes neither --engine nor engine arguments")
    if not (server or model):
        raise InputError("give --server URL to use a running engine, or --model to start one")
    if isinstance(arguments, str) or not all(isinstance(argument, str) for argument in arguments):
        raise InputError('engine_arguments must be a list of flags, such as ["--dtype", "bfloat16"]')


def _readable(read: Iterator[Prompt | Problem]) -> Iterator[Prompt | Problem]:
    """Pass prompts on, but refuse a lone file that cannot be read at all, before any engine is waited for."""
    first = list(itertools.islice(read, 1))
    if first and isinstance(first[0], FileProblem):
        first += itertools.islice(read, 1)
        if len(first) == 1:
            raise InputError(str(first[0]))
    return itertools.chain(first, read)


def _salted(prompt: Prompt | Problem, salt: str) -> Prompt | Problem:
    return replace(prompt, cache_salt=salt) if isinstance(prompt, Prompt) and not prompt.cache_salt else prompt


def connect(url: str, model: str | None, clock: Clock, timeout: float) -> "contextlib.AbstractContextManager[Server]":
    try:
        from kvoffload.warmup.server import connected
    except ModuleNotFoundError as error:
        raise InputError(f"--server needs {error.name}: pip install 'kvoffload[warm]'") from None
    return connected(url, model, clock, timeout)


def _expect_saves(keying: Keying | None, path: Path | None, report: WarmupProgress) -> None:
    summary = report.summary
    if keying is None:
        raise EngineError(f"nothing can be confirmed in {path}, since {NO_RECEIPT}")
    if not keying.saves and not summary.dry_run:
        raise EngineError("the engine saves nothing, since its mode is not on")
    summary.namespace, summary.confirmed = keying.namespace, not summary.dry_run


def _supervised(work: Callable[[], None], report: WarmupProgress, clock: Clock, cancel: threading.Event) -> Summary:
    """Run the work on a thread of its own, so that the deadline holds while a pipe, a mount or a model hangs."""
    failures: list[BaseException] = []
    finished = threading.Event()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            failures.append(error)
        finished.set()

    threading.Thread(target=run, name="kvoffload-warm", daemon=True).start()
    try:
        ticks = 0
        while not (finished.wait(_SECONDS_BETWEEN_PROGRESS / 10) or clock.is_up or cancel.is_set()):
            if (ticks := ticks + 1) % 10 == 0:
                report.tell(report.snapshot())
    finally:
        clock.stop()
        finished.wait(_GRACE_SECONDS)
    summary = report.close()
    failure = failures[0] if failures else None if finished.is_set() else OutOfTime()
    if isinstance(failure, OutOfTime):
        summary.stopped = "cancelled" if cancel.is_set() else "deadline"
    elif isinstance(failure, KVOffloadError | OSError) and not isinstance(failure, InputError | BrokenPipeError):
        summary.error = str(failure)
    elif failure is not None:
        raise failure
    return summary
