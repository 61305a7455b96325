"""Turns prompts and prefixes into requests that one engine can take."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from kvoffload.errors import InputError
from kvoffload.warmup.admission import Admission
from kvoffload.warmup.approximation import approximate_chat
from kvoffload.warmup.budget import Budget
from kvoffload.warmup.clock import Clock
from kvoffload.warmup.engines import Engine, EngineError, Keying, encode_shared
from kvoffload.warmup.prefixes import Candidate, SharedPrefixes
from kvoffload.warmup.prompt import Encoded, Problem, Prompt, Skipped
from kvoffload.warmup.report import WarmupProgress
from kvoffload.warmup.stored import Hashes

NO_RECEIPT = (
    "the engine does not say where it stores this model's KV: it runs without kvoffload's connector, has turned it "
    "off (its log says why), or stands behind a proxy that drops kv_transfer_params or custom_params"
)
_UNKNOWN_KEYING = Keying("", block_tokens=16, block_bytes=0)
_MAX_SEEN_BLOCKS = 2**20
_MAX_WARNINGS = 10
_log = logging.getLogger(__name__)


class Task(NamedTuple):
    request: Prompt  # complete, and for a served model
    keying: Keying | None
    tokens: int | None = None  # how many are wanted, where that is known beforehand
    hashes: Hashes | None = None  # of their blocks; only the engine knows those of an image
    requests: int = 1
    likely: Hashes = ()  # stand in for `hashes` in a budget, where the tokens are an estimate


class Seen:
    """The blocks that this job has dealt with. It may forget some, which at worst counts them twice."""

    def __init__(self) -> None:
        self._blocks: set[int] = set()

    def leading(self, hashes: Hashes) -> int:
        return next((at for at, block in enumerate(hashes) if hash(block) not in self._blocks), len(hashes))

    def add(self, hashes: Hashes) -> None:
        if len(self._blocks) > _MAX_SEEN_BLOCKS:
            self._blocks.clear()
        self._blocks.update(map(hash, hashes))


class _NoTokenizer(Exception):
    pass


class Tasks:
    """Makes an engine's tasks. `model`, if given, stands in for a prompt's own where that is missing or not served."""

    def __init__(
        self, engine: Engine, model: str | None, admission: Admission, report: WarmupProgress, clock: Clock
    ) -> None:
        if model is not None and model not in engine.served:
            raise InputError(f"the server has no model {model!r}, only {engine.served}")
        self._engine, self._model, self._report, self._clock = engine, model, report, clock
        self.default_model = model or engine.served.bases[0]
        self.keying = functools.cache(engine.keying)
        self._admission = admission
        self._strangers: set[str] = set()

    def of_prompts(self, prompts: Iterable[Prompt | Problem], with_keys: bool) -> Iterator[Task]:
        for prompt in self._served(prompts):
            with self._reporting(prompt):
                task = self._task(prompt, with_keys)
                if task.tokens is None and prompt.dialect and (prompt.awaits_turn or self._report.summary.dry_run):
                    task = self._estimated(task, prompt)
                self._report.add(prompts=1)
                yield task

    def shared_prefixes(self, log: Iterable[Prompt | Problem]) -> Iterator[Candidate | str]:
        prefixes = SharedPrefixes()
        for prompt in self._served(log):
            try:
                prefixes.add(prompt)
                self._report.summary.log_requests += 1
            except (TypeError, UnicodeError) as error:  # only a Python caller's record can hold such a value
                self._fail(prompt.where, InputError(f"it cannot be sent as JSON: {type(error).__name__}"))
        return self._unless_purged_since(prefixes.ranked())

    def within(self, budget: Budget, candidates: Iterable[Candidate | str]) -> Iterator[Task]:
        """Yield tasks until the budget is spent. Stored blocks count too, so that a second run chooses the same."""
        chosen, room, ends_at = Seen(), budget.bytes, time.monotonic() + budget.seconds
        for candidate in candidates:
            self._clock.left(0)
            if time.monotonic() >= ends_at:
                self._report.summary.stopped = "budget"
                return
            if isinstance(candidate, str) or candidate.prompt.adapter not in (None, *self._engine.served.adapters):
                self._skip(candidate if isinstance(candidate, str) else "adapter_not_served")
                continue
            with self._reporting(candidate.prompt):
                task = self._task(self._resolved(candidate.prompt), with_keys=True)
                if task.tokens is None and task.request.dialect:
                    task = self._estimated(task, self._resolved(candidate.prompt))
                if (task.keying is None or task.tokens is None) and room < math.inf:
                    raise EngineError(f"a budget in bytes needs the size of a block, but {NO_RECEIPT}")
                keying = task.keying or _UNKNOWN_KEYING
                blocks = len(task.hashes) if task.hashes is not None else (task.tokens or 0) // keying.block_tokens
                known = chosen.leading(task.hashes or task.likely)
                if task.tokens is not None and known == blocks:
                    continue
                if (blocks - known) * keying.block_bytes > room:
                    self._report.summary.stopped = "budget"
                    if room < keying.block_bytes:
                        return
                    if task.hashes is None:
                        continue
                    blocks = known + int(room // keying.block_bytes)
                    task = self._cut(task, keying, blocks)
                room -= (blocks - known) * keying.block_bytes
                chosen.add(task.hashes or task.likely)
                self._report.add(prompts=1)
                yield task._replace(requests=candidate.requests)

    def _served(self, prompts: Iterable[Prompt | Problem]) -> Iterator[Prompt]:
        for prompt in prompts:
            self._clock.left(0)
            if isinstance(prompt, Skipped):
                self._skip(prompt.reason)
            elif isinstance(prompt, Problem):
                self._fail(prompt.where, InputError(prompt.cause))
            elif not prompt.may_save:
                self._skip("opted_out")
            else:
                self._admission.check_log(prompt, lambda: self.keying(self.default_model))
                with self._reporting(prompt):
                    if self._is_purged(resolved := self._resolved(prompt)):
                        self._skip("purged")
                    else:
                        yield resolved

    def _unless_purged_since(self, candidates: Iterable[Candidate]) -> Iterator[Candidate | str]:
        """A purge may come while a log's prefixes are being warmed."""
        for candidate in candidates:
            with self._reporting(candidate.prompt):
                prompt = replace(self._resolved(candidate.prompt), sent_at=self._admission.began_at)
                yield "purged" if self._is_purged(prompt) else candidate

    def _is_purged(self, prompt: Prompt) -> bool:
        def root() -> bytes | None:
            task = self._task(prompt, with_keys=True)
            if task.tokens is None and prompt.dialect:
                task = self._estimated(task, prompt)
            return next(iter(task.hashes or task.likely), None)

        return self._admission.is_purged(prompt, lambda: self.keying(str(prompt.model)), root)

    def _skip(self, reason: str) -> None:
        self._report.add(prompts=1)
        self._report.skip(reason)

    def _resolved(self, prompt: Prompt) -> Prompt:
        name, served = prompt.adapter or prompt.model or self.default_model, self._engine.served
        if served.is_sglang and name not in served:  # whose requests name an adapter as base:adapter
            name = next((it for it in served.adapters if name.endswith(f":{it}")), name)
        if name not in served:
            if prompt.adapter or self._model is None:
                remedy = "" if prompt.adapter else "; --model names the one to use instead"
                raise InputError(f"the engine serves no {name[:200]!r}, only {served}{remedy}")
            if name not in self._strangers and len(self._strangers) < _MAX_WARNINGS:
                self._strangers.add(name)
                _log.warning("the engine serves no %r, so its prompts are warmed for %s", name[:200], self._model)
            name = self._model
        return replace(prompt, model=name, adapter=None)

    def _task(self, prompt: Prompt, with_keys: bool) -> Task:
        keying = self.keying(str(prompt.model)) if with_keys else None
        request, *others = prompt.examples()
        try:
            tokens = encode_shared(self._encode, prompt).tokens if with_keys or others else None
        except _NoTokenizer:
            tokens = None
        if tokens is None or prompt.has_media:
            return Task(request, keying, None if tokens is None else len(tokens))
        if others and tokens:
            request = _as_tokens(prompt, tokens)
        hashes = (keying or _UNKNOWN_KEYING).hashes(tokens, prompt.cache_salt, prompt.extra_key) if with_keys else None
        return Task(request, keying, len(tokens), hashes)

    def _estimated(self, task: Task, prompt: Prompt) -> Task:
        """Size a Messages or Responses prefix by its translation to a chat, for a server that has no /render routes."""
        chat = self._task(approximate_chat(prompt), with_keys=True)
        return task._replace(tokens=chat.tokens, likely=chat.hashes or ())

    def _cut(self, task: Task, keying: Keying, blocks: int) -> Task:
        tokens = self._encode(task.request).tokens[: blocks * keying.block_tokens + keying.lookahead]
        return Task(_as_tokens(task.request, tokens), keying, len(tokens), (task.hashes or ())[:blocks])

    def _encode(self, prompt: Prompt) -> Encoded:
        if (tokens := self._engine.tokenize(prompt)) is None:
            raise _NoTokenizer
        return Encoded(tokens)

    @contextlib.contextmanager
    def _reporting(self, prompt: Prompt) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._fail(prompt.where, error)

    def _fail(self, where: str, error: InputError) -> None:
        self._report.add(prompts=1)
        self._report.fail(Problem(where, str(error)))


def _as_tokens(prompt: Prompt, tokens: list[int]) -> Prompt:
    return Prompt(
        where=prompt.where,
        token_ids=tokens,
        model=prompt.model,
        cache_salt=prompt.cache_salt,
        extra_key=prompt.extra_key,
    )
