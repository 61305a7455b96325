"""Settles, among an engine's ranks, whether it can be served, in which namespace, and which rank keeps what."""

import contextlib
import hashlib
import logging
import secrets
import socket
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from sglang.srt.mem_cache.cpp_utils.native_hash import ensure_native_hash
from sglang.srt.runtime_context import get_disagg, get_exec, get_memory, get_parallel, get_serving, get_spec

from kvoffload.client.engine import EngineId, WorkerStore
from kvoffload.connector.auditor import PASSES_TO_SETTLE
from kvoffload.connector.notes import Notes
from kvoffload.connector.refusals import Refusal, UnsupportedError
from kvoffload.connector.startup import check_memory, engine_settings, fingerprint_memos, log_namespace, memory_limit
from kvoffload.connector.traits import digest_of, merged_traits
from kvoffload.errors import InputError, KVOffloadError, StoreError
from kvoffload.inspection.cold_start import explain_cold_start
from kvoffload.keys import Namespace
from kvoffload.keys.fingerprint import model_label
from kvoffload.tiers.disk.index import read_boot_id
from kvoffload.tiers.ram.tier import warn_of_small_ram
from kvoffload_sglang import versions
from kvoffload_sglang.identity.causality import check_causal
from kvoffload_sglang.identity.model import Model
from kvoffload_sglang.partitions import Partitions
from kvoffload_sglang.peers import Peers
from kvoffload_sglang.pools import Pools
from kvoffload_sglang.rank import Rank, Role
from kvoffload_sglang.telemetry import Telemetry

logger = logging.getLogger("kvoffload.sglang")

_Result = TypeVar("_Result")


class _Report(NamedTuple):
    host: str
    traits: dict[str, Any]
    refusal: Refusal | None
    secret: str


def start_rank(
    tree: Any, params: Any, forward_stream: Any, arguments: Mapping[str, Any], model: Model, telemetry: Telemetry
) -> Rank:
    """Open this rank's cache. Wrong settings stop the engine; otherwise all ranks raise `UnsupportedError` or none."""
    settings, peers = engine_settings(arguments, "linker_extra_config"), Peers(params.tp_cache_group)
    _on_all_ranks(peers, lambda: _check_engine(tree, params))
    _on_all_ranks(peers, lambda: check_causal(model.runner))
    _on_all_ranks(peers, ensure_native_hash)  # SGLang would compile it within the first request, and might fail there
    pools = _on_all_ranks(peers, lambda: Pools(tree, params, forward_stream))
    geometry = {f"group{index}": group.describe() for index, group in enumerate(pools.groups)}
    traits = model.traits | {"geometry": geometry, "page_tokens": pools.page_tokens}
    own = _Report(read_boot_id() or socket.gethostname(), traits, model.stop or model.unknown, secrets.token_hex(8))
    reports = peers.gather(own)
    if refusal := next((report.refusal for report in reports if report.refusal), None):
        raise UnsupportedError(f"{refusal.cause}. {Rank.REMEDIES[refusal.reason]}")
    if any(report.traits["geometry"] != geometry for report in reports):
        raise UnsupportedError("the tensor-parallel ranks lay out their KV differently")
    namespace = _namespace([report.traits for report in reports], pools, 1 if pools.is_replicated else peers.size)

    neighbours = [rank for rank, report in enumerate(reports) if report.host == own.host]
    is_first_here, stored_rank = peers.rank == neighbours[0], 0 if pools.is_replicated else peers.rank
    engines = max(1, get_parallel().num_dp_ranks // get_parallel().nnodes)
    check_memory(settings.ram_size * engines, settings.staging_size * len(neighbours) * engines, memory_limit())
    follows = pools.is_replicated and not is_first_here  # of ranks that hold the same KV, each host's first saves it
    ram_size = 0 if follows else settings.ram_size // (1 if pools.is_replicated else len(neighbours))
    engine = EngineId(hashlib.sha256(reports[0].secret.encode()).hexdigest()[:32])
    store = _on_all_ranks(
        peers, lambda: WorkerStore(arguments, engine, stored_rank, ram_size, saves=not follows), WorkerStore.close
    )
    store.ranks = frozenset({stored_rank})  # each rank answers for itself, and SGLang takes the shortest hit

    if model.own_digest:
        values = digest_of(peers.gather(model.own_digest))
        chosen = _with_values(namespace, values, store) if peers.rank == 0 else namespace
        namespace = Namespace.from_dict(peers.gather(chosen.to_dict())[0])
    parts = [index for index, part in enumerate(namespace.parts) if part.rank == stored_rank]
    store.attach(namespace)
    if not follows:
        store.preload(namespace, store.ranks)
    if peers.rank == 0:
        _announce(store, namespace)
    partitions = Partitions(reports[0].secret, is_tree_empty=not model.was_attached)
    role = Role(parts, not follows, is_first_here)
    rank = Rank(tree, params, store, namespace, pools, peers, role, model, partitions, telemetry)
    model.was_attached = True
    return rank


def _check_engine(tree: Any, params: Any) -> None:
    parallel, features = get_parallel(), get_exec().features
    for is_used, what in (
        (tree.disable, "KV for a model whose radix cache SGLang turns off"),
        (get_exec().moe.elastic_ep_backend, "KV under elastic expert parallelism, which may run with experts missing"),
        (get_spec().speculative_algorithm not in (None, "NGRAM"), "the KV of a draft model"),
        (get_disagg().disaggregation_mode == "decode" or get_disagg().enable_pd_role_switch, "another engine's KV"),
        (parallel.attn_cp_size > 1 or parallel.dcp_size > 1, "KV under context parallelism"),
        (get_memory().enable_unified_memory or get_memory().enable_hisparse, "pages that SGLang moves"),
        (get_exec().dllm.dllm_algorithm, "a diffusion model's KV"),
        (features.enable_encoder_swa_bounded_replay or params.decoder_swa_bounded_replay, "replayed windows"),
    ):
        if is_used:
            raise UnsupportedError(f"kvoffload cannot keep {what}")


def _on_all_ranks(
    peers: Peers, make: Callable[[], _Result], undo: Callable[[_Result], object] = lambda made: None
) -> _Result:
    """Return the result of `make`. If it fails on any rank, undo it and raise `UnsupportedError` on all."""
    made, problem = [], None
    try:
        made.append(make())
    except (UnsupportedError, StoreError, OSError, EOFError) as error:
        problem = str(error)
    except (InputError, LookupError, AttributeError, RuntimeError) as error:
        problem = f"this engine is not as kvoffload expects: {error!r}"
    if problem := next(filter(None, peers.gather(problem)), None):
        for each in made:
            undo(each)
        raise UnsupportedError(problem)
    return made[0]


def _namespace(by_rank: list[dict[str, Any]], pools: Pools, ranks: int) -> Namespace:
    """Build the namespace, with full attention first, since the first part says which tiers a hit came from."""
    parts = [group.part(rank, index) for index, group in enumerate(pools.groups) for rank in range(ranks)]
    traits = merged_traits(by_rank)
    label = model_label(str(get_serving().served_model_name))
    return Namespace(label, traits.pop("weights"), pools.block_tokens, traits=traits, parts=parts)


def _with_values(sampled: Namespace, values: str, store: WorkerStore) -> Namespace:
    """Add the digest of every value to the namespace of a `weights_id`, which has only a sample.

    An earlier release stored KV under the sample alone. The first weights that find such a namespace keep it.
    """
    whole = Namespace.from_dict(sampled.to_dict() | {"traits": sampled.traits | {"weights_digest": values}})
    notes = Notes(fingerprint_memos(store.settings), may_write=store.mode == "on")
    with contextlib.suppress(KVOffloadError, OSError):
        is_free = notes.recall(f"weights-{sampled.id}") in ("", values)
        if is_free and any(sampled in inventory.namespaces for inventory in store.inventories()):
            notes.remember(f"weights-{sampled.id}", values)
            return sampled
    return whole


def _announce(store: WorkerStore, namespace: Namespace) -> None:
    log_namespace(store, namespace)
    if versions.is_untested(version := versions.installed()) and store.settings.audit:
        logger.warning(
            "kvoffload has not been tested on SGLang %s, and audits every hit until %d have passed.",
            version,
            PASSES_TO_SETTLE,
        )
    if store.ram_size and store.rank_ram_size(namespace) < max(part.block_bytes for part in namespace.parts):
        warn_of_small_ram(store.ram_size, sum(part.block_bytes for part in namespace.parts))
    try:
        inventories = list(store.inventories())
        is_new = not any(namespace in inventory.namespaces for inventory in inventories)
        if is_new and (message := explain_cold_start(namespace, inventories)):
            logger.warning("%s", message)
    except Exception as error:
        store.counters.warn("errors.namespaces", f"the stored namespaces could not be compared: {error!r}")
