"""Re-keys a folder of vLLM's filesystem tier, by hashing the original requests as the old engine did."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvoffload.errors import InputError
from kvoffload.format.comparison import TOLERANCES
from kvoffload.keys import KEY_SCHEMA, Namespace
from kvoffload.maintenance.bundling import written_whole
from kvoffload.maintenance.copy.block_table import COPIED, PRESENT, BlockTable, CopySide
from kvoffload.maintenance.copy.ends import Progress
from kvoffload.maintenance.copy.job import CopyJob
from kvoffload.maintenance.copy.local import LocalTier
from kvoffload.maintenance.copy.proof import Prover
from kvoffload.maintenance.copy.report import CopyReport, Proof
from kvoffload.maintenance.migrations import Assessment
from kvoffload.maintenance.selection import by_short_id
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.warmup.chains import Chains
from kvoffload.warmup.reading import read_prompts
from kvoffload.warmup.reading.roles import NO_ROLES, FieldRoles
from kvoffload_migrations.attribution import ORIGIN, Attribution
from kvoffload_migrations.scan import scan
from kvoffload_migrations.vllm_folder import find_folders
from kvoffload_migrations.vllm_rows import ORDERS, Rows

_WARM_A_SAMPLE = (
    "send the new engine some of the log's requests, as with `shuf -n 20 LOG | kvoffload warm - --server URL`"
)
# Tighter than an audit's, since nothing else tells these files from those of a light fine-tune.
_TOLERANCES = TOLERANCES | {"float64": 0.002, "float32": 0.002, "float16": 0.02, "bfloat16": 0.05}
_BLOCKS_TO_FIND_THE_ORDER = 3


def assess(catalog: Catalog) -> Iterator[Assessment]:
    if targets := _targets(catalog):
        why = f"a folder of vLLM's filesystem tier can go into {', '.join(name[:12] for name in targets)}"
        yield Assessment(ORIGIN, True, why, "kvoffload migrate import DIR --requests LOG --trust-source")
    else:
        yield Assessment(ORIGIN, False, f"no vLLM engine has used this store yet: {_WARM_A_SAMPLE}")


@contextlib.contextmanager
def plan(
    catalog: Catalog,
    path: Path,
    logs: Sequence[str],
    *,
    warm_file: Path,
    roles: FieldRoles = NO_ROLES,
    namespace_id: str | None = None,
    seeds: Sequence[str] = (),
    tokenizer: str | None = None,
    engine_arguments: Sequence[str] = (),
    delete_source: bool = False,
) -> Iterator["Import"]:
    if warm_file.exists() and any(os.path.exists(log) and warm_file.samefile(log) for log in logs):
        raise InputError(f"{warm_file} would be overwritten, but it is a log: name another with --warm-file")
    tier, rows = LocalTier(catalog), _choose(catalog, path, namespace_id)
    chains = Chains(catalog, tokenizer=tokenizer, arguments=engine_arguments)
    with (
        contextlib.closing(BlockTable()) as table,
        Attribution(table, rows, chains, seeds, keep_tokens=tier.keeps_tokens()) as attribution,
    ):
        attribution.read(read_prompts(list(logs), roles))
        yield Import(table, tier, rows, attribution, warm_file, delete_source)


class Import:
    def __init__(
        self, table: BlockTable, tier: LocalTier, rows: Rows, found: Attribution, warm_file: Path, delete_source: bool
    ) -> None:
        self._table, self._tier, self._found, self._warm_file = table, tier, found, warm_file
        self._deletes = delete_source
        self._deleted_bytes: int | None = None
        target, imported_before = rows.route.target, False
        for segment in tier.segments(target.id):
            table.add(0, CopySide.TARGET, segment)
            imported_before |= ORIGIN in segment.header.origin.split("+")
        if not found.requests:
            raise InputError(f"the log gave no request: {'; '.join(found.problems[:3]) or 'it is empty'}")
        # After a run that deleted its source, finding nothing is no fault.
        if not (found.first_file or imported_before or found.warm_requests == found.requests):
            raise InputError(
                f"none of the {found.requests:,} requests leads to a file in {rows.folder.base}. If the old engine had "
                "a PYTHONHASHSEED, pass it as --seed. Without one, xxhash and releases before 0.29 seed at random, and "
                "such files cannot be attributed: compute them again with `kvoffload warm`"
            )
        self._rows, self._proof = self._prove(rows)
        self._carriage = CopyJob(table, [self._rows.route], self._rows, tier, origin=ORIGIN)
        if not self._proof.blocks and self._carriage.report().blocks:
            raise InputError(
                "there is no proof, since the engine has computed no block that the folder holds too: "
                f"{_WARM_A_SAMPLE}, and run this again"
            )
        attributed = max(found.files_by_group.values(), default=0) * rows.config.blocks_per_file
        self._unattributed = rows.folder.count()[0] - attributed

    def report(self) -> CopyReport:
        report = self._carriage.report()
        if self._unattributed > 0:
            report.dropped["unattributed"] = self._unattributed
        report.proof = self._proof if self._proof.blocks else None
        report.problems, report.warm_requests = self._found.problems, self._found.warm_requests
        report.warm_file = str(self._warm_file) if report.warm_requests else None
        if self._deletes:
            report.deleted_bytes = self._delete(dry_run=True) if self._deleted_bytes is None else self._deleted_bytes
        return report

    def apply(self, progress: Progress) -> None:
        if self._found.warm_requests:
            self._found.to_warm.seek(0)
            with written_whole(self._warm_file) as stream:
                shutil.copyfileobj(self._found.to_warm, stream)
        self._tier.sweep()
        self._carriage.apply(progress)
        if self._deletes:
            self._tier.sync()
            self._deleted_bytes = self._delete(dry_run=False)

    def _prove(self, rows: Rows) -> tuple[Rows, Proof]:
        prover = Prover(self._table, self._tier, _TOLERANCES)
        readers = (Rows(rows.folder, rows.route.target, order) for order in ORDERS)
        best = min(readers, key=lambda rows: prover.prove(0, rows.route, rows, _BLOCKS_TO_FIND_THE_ORDER).error)
        proof = prover.prove(0, best.route, best)
        if proof.blocks and not proof.holds:
            raise InputError(
                f"{rows.folder.base} does not hold what this engine computes ({proof}). It was written with other "
                "weights, config or backend, or mixes several: compute it again with `kvoffload warm`"
            )
        example = self._found.first_file
        if not proof.blocks and example and not 0 <= (size := os.path.getsize(example)) - rows.file_bytes < 4096:
            raise InputError(
                f"{example} has {size:,} bytes where this engine's KV would take {rows.file_bytes:,}, "
                "so it is of another model or dtype"
            )
        return best, proof

    def _delete(self, *, dry_run: bool) -> int:
        """Delete the files whose blocks are in the store, the deepest first, so what a kill leaves can be found."""
        per_file, total = self._rows.config.blocks_per_file, 0
        for segment in map(self._table.segment, self._table.source_segments()):
            for number, path in reversed(list(enumerate(self._rows.paths(segment), 1))):
                fate = self._table.decision(0, segment.header.hash_at(number * per_file - 1))
                if fate and fate.name in (COPIED, PRESENT):
                    with contextlib.suppress(FileNotFoundError):
                        total += os.path.getsize(path)
                        if not dry_run:
                            os.unlink(path)
        return total


def _targets(catalog: Catalog) -> dict[str, Namespace]:
    described = catalog.records.namespaces().values()
    return {ns.id: ns for ns in described if ns.key_schema == KEY_SCHEMA and "geometry" in ns.traits}


def _choose(catalog: Catalog, path: Path, namespace_id: str | None) -> Rows:
    """Return the one pair of a folder and a namespace that fit each other."""
    if not (folders := find_folders(path)):
        raise InputError(f"{path} is not a folder of vLLM's filesystem tier. {scan(path).advice}")
    if not (targets := _targets(catalog)):
        raise InputError(f"no vLLM engine has used this store yet, so there is nothing to compare: {_WARM_A_SAMPLE}")
    if namespace_id is not None:
        targets = {(chosen := by_short_id(namespace_id, targets, "vLLM namespace")): targets[chosen]}
    fitting, refusals = [], []
    for folder in folders:
        for target in targets.values():
            try:
                fitting.append(Rows(folder, target))
            except InputError as error:
                refusals.append(f"cannot import {folder.base} into {target.id[:12]}: {error}")
    fitting = [rows for rows in fitting if rows.folder.model == rows.route.target.model] or fitting
    if not fitting:
        raise InputError("; ".join(refusals[:3]))
    if len(fitting) > 1:
        pairs = ", ".join(f"{rows.folder.base} --namespace {rows.route.target.id[:12]}" for rows in fitting[:6])
        raise InputError(f"say which folder goes into which namespace: {pairs}")
    return fitting[0]
