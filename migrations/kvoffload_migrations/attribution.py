"""Finds the files of vLLM's filesystem tier that a log of requests leads to."""

import contextlib
import itertools
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from kvoffload.errors import InputError
from kvoffload.format.header import PACK_BLOCKS, Header
from kvoffload.keys import KEY_SCHEMA, Chain
from kvoffload.maintenance.copy.block_table import BlockTable, ChainEnd, CopySide
from kvoffload.maintenance.copy.ends import Segment
from kvoffload.warmup.apis import ROUTES
from kvoffload.warmup.chains import Chains
from kvoffload.warmup.prompt import Problem, Prompt
from kvoffload_migrations.old_hash import OldHash, candidates
from kvoffload_migrations.vllm_rows import Rows

ORIGIN = "import"

_MAX_PROBLEMS = 100


class _File(NamedTuple):
    start: int  # its first block's depth
    old_hash: bytes
    written_at: int


class Attribution(contextlib.AbstractContextManager["Attribution"]):
    """Finds the files that requests lead to, and enters them as the source of route 0. Later ones are more recent."""

    def __init__(
        self, table: BlockTable, rows: Rows, chains: Chains, seeds: Iterable[str], *, keep_tokens: bool
    ) -> None:
        self._table, self._rows, self._chains, self._keep_tokens = table, rows, chains, keep_tokens
        self._target, self._old_hashes = rows.route.target, candidates(seeds)
        labels = (self._target.model.rstrip("/"), rows.folder.model.rstrip("/"))
        self._base_names = {None, *labels, *(label.rpartition("/")[2] for label in labels)}
        self.to_warm = tempfile.TemporaryFile()  # noqa: SIM115
        self.requests = self.warm_requests = self._problem_count = 0
        self.first_file: str | None = None
        self.files_by_group = Counter[int]()
        self._problems: list[str] = []

    def __exit__(self, *_: object) -> None:
        self.to_warm.close()

    @property
    def problems(self) -> list[str]:
        more = self._problem_count - len(self._problems)
        return self._problems + ([f"and {more:,} more"] if more else [])

    def read(self, prompts: Iterable[Prompt | Problem]) -> None:
        for prompt in prompts:
            if isinstance(prompt, Problem):
                self._note(prompt)
                continue
            try:
                self._attribute(prompt)
                self.requests += 1
            except InputError as error:
                self._note(Problem(prompt.where, str(error)))

    def _note(self, problem: Problem) -> None:
        self._problem_count += 1
        if len(self._problems) < _MAX_PROBLEMS:
            self._problems.append(str(problem))

    def _attribute(self, prompt: Prompt) -> None:
        if not prompt.may_save:
            return
        has_extra_keys = self._chains.adapter(prompt) or prompt.cache_salt or prompt.has_media
        # An unknown model is an adapter or an alias. Taking it for plain is safe: only plain requests make such names.
        if has_extra_keys or (prompt.model and prompt.model.rstrip("/")) not in self._base_names:
            named = {"model": prompt.model, "adapter": prompt.adapter, "cache_salt": prompt.cache_salt}
            body = {name: value for name, value in named.items() if value} | prompt.body()
            # By its time, `warm` keeps it out after a purge.
            record: dict[str, object] = (
                {} if prompt.sent_at is None else {"time": datetime.fromtimestamp(prompt.sent_at, UTC)}
            )
            is_routed = prompt.dialect or prompt.salt_is_known
            record = record | ({"url": f"/{ROUTES[prompt.api]}", "body": body} if is_routed else body)
            self.to_warm.write(msgspec.json.encode(record) + b"\n")
            self.warm_requests += 1
        if has_extra_keys:
            return
        tokens = self._chains.encode(prompt, self._target).tokens
        chain = self._target.chain(tokens)
        for old_hash, group in itertools.product(self._old_hashes, self._rows.groups):
            self._enter(chain, group, self._new_files(chain, tokens, old_hash, group))
        for depth in reversed(range(len(chain))):
            holders = self._table.holders(0, chain.hashes[depth])
            if place := next((place for (side, _), place in holders.items() if side == CopySide.SOURCE), None):
                self._table.use(ChainEnd(0, place.segment, place.position + 1), depth + 1, self.requests)
                break

    def _new_files(self, chain: Chain, tokens: Sequence[int], old_hash: OldHash, group: int) -> Iterator[_File]:
        config, folder = self._rows.config, self._rows.folder
        hashes_per_file = config.blocks_per_file * self._target.block_tokens // config.tokens_per_hash
        # A file is named after the last hash that it covers.
        names = itertools.islice(
            old_hash.chain(tokens, config.tokens_per_hash), hashes_per_file - 1, None, hashes_per_file
        )
        chained = [other for other in self._rows.groups if self._rows.is_chained(other)]
        for start, name in zip(itertools.count(0, config.blocks_per_file), names):
            if not start and chained and not os.path.exists(folder.path(chained[0], name)):
                return
            if (CopySide.SOURCE, group) in self._table.holders(0, chain.hashes[start + config.blocks_per_file - 1]):
                continue
            try:
                yield _File(start, name, max(0, os.stat(folder.path(group, name)).st_mtime_ns))
            except (FileNotFoundError, NotADirectoryError):
                if group in chained:
                    return

    def _enter(self, chain: Chain, group: int, files: Iterable[_File]) -> None:
        per_file = self._rows.config.blocks_per_file
        for _, numbered in itertools.groupby(enumerate(files), lambda item: item[1].start - item[0] * per_file):
            run = [file for _, file in numbered]
            self.files_by_group[group] += len(run)
            for first in range(0, len(run), PACK_BLOCKS // per_file):
                self._table.add(
                    0, CopySide.SOURCE, self._segment(chain, group, run[first : first + PACK_BLOCKS // per_file])
                )
            self.first_file = self.first_file or self._rows.folder.path(group, run[0].old_hash)

    def _segment(self, chain: Chain, group: int, files: Sequence[_File]) -> Segment:
        start, stop = files[0].start, files[-1].start + self._rows.config.blocks_per_file
        # A purge since the file was written bars it, as it would bar the KV of an engine.
        written_at = min(file.written_at for file in files)
        header = Header(
            id="0" * 32,
            key_schema=KEY_SCHEMA,
            namespace=self._target.id,
            part=group,
            dtype="uint8",
            block_bytes=1,  # the files have neither this nor checksums
            block_tokens=self._target.block_tokens,
            depth=start,
            root=chain.hashes[0],
            parent=chain.hashes[start - 1] if start else None,
            hashes=b"".join(chain.hashes[start:stop]),
            checksums=bytes(8 * (stop - start)),
            payload_checksum=b"",
            has_tokens=self._keep_tokens,
            origin=ORIGIN,
            computed_at=written_at,
            created_at=written_at,
        )
        tokens = (chain.block_tokens(start, stop) if self._keep_tokens else None) or b""
        name = b"".join(file.old_hash for file in files)
        return Segment(header, stop - start, ((stop - start, -1),), name=name, tokens=tokens)
