"""Puts a request's hit to the cost model: load all of it, a part or nothing."""

from collections.abc import Callable
from typing import NamedTuple

from kvoffload.client.engine import LookupStore
from kvoffload.connector.cost_model import Budget, CostModel, LoadPlan
from kvoffload.connector.loading import LoadResult
from kvoffload.keys import Chain, Namespace
from kvoffload.policy.speeds import PrefillSpeed

_TRIAL_TOKENS = 1024  # of a hit, that are computed to learn how fast the engine is
_LONGEST_WHOLE_TRIAL = 8192  # a hit cannot be cut between checkpoints


class Hit(NamedTuple):
    chain: Chain  # as far as it is stored
    local: int  # the leading blocks that the engine has itself
    on_node: int  # and those that need no shared tier

    @property
    def start(self) -> int:
        """The first token to load."""
        return self.local * self.chain.namespace.block_tokens

    @property
    def has_checkpoints(self) -> bool:
        return any(part.window for part in self.chain.namespace.parts)

    def way(self, store: LookupStore, stop: int) -> LoadPlan:
        """Describe the load of this hit's blocks up to `stop`."""
        nbytes = store.bytes_by_tier(self.chain, self.local, stop, self.on_node)
        return LoadPlan(stop * self.chain.namespace.block_tokens, nbytes)


class Choice(NamedTuple):
    way: LoadPlan | None  # None to compute everything
    declined: str | None = None  # the tier of blocks that are computed because that is sooner
    measures_prefill: bool = False  # by computing blocks that could be loaded


def new_cost_model(store: LookupStore, namespace: Namespace, batch_tokens: int) -> CostModel:
    """Make a cost model that starts from what the last engine of this namespace measured."""
    speeds = store.measured_speeds(namespace)
    return CostModel(store.trial_bytes(namespace), batch_tokens, PrefillSpeed(speeds.steps if speeds else ()))


def choose_load(
    store: LookupStore,
    model: CostModel,
    hit: Hit,
    slack: Callable[[], float],
    *,
    is_stepping: bool,
    job: object,
    only_ram: bool = False,
) -> Choice:
    """Choose how much of a hit to load. `slack`, `is_stepping` and `job` are as in `CostModel.choose`."""
    in_ram = store.hit_in_ram(hit.chain, hit.local)
    ways = [hit.way(store, stop) for stop in sorted({in_ram, hit.on_node, len(hit.chain)}) if stop > hit.local]
    whole = ways[-1]
    if store.settings.load == "always":
        return Choice(whole)
    ways = [way for way in ways if way.tier == "ram" or not only_ram]
    way = model.choose(hit.start, ways, slack, is_stepping=is_stepping, job=job) if ways else None
    declined = None if way == whole else whole.tier
    may_cut = way and not (hit.has_checkpoints and way.stop - hit.start > _LONGEST_WHOLE_TRIAL)
    if not (way and may_cut and model.wants_prefill_trial(hit.start, way)):
        return Choice(way, declined)
    stop = hit.local if hit.has_checkpoints else (way.stop - _TRIAL_TOKENS) // hit.chain.namespace.block_tokens
    return Choice(hit.way(store, stop) if stop > hit.local else None, declined, measures_prefill=True)


def load_budget(
    model: CostModel, hit: Hit, way: LoadPlan, slack: float, ram_bytes: int, job: object, *, can_overlap: bool = False
) -> Budget | None:
    """Return how long a load may take. `ram_bytes` is one rank's RAM tier, which keeps an aborted load's reads."""
    keeps_progress = can_overlap or (not hit.has_checkpoints and sum(way.nbytes.values()) <= ram_bytes)
    return model.budget(hit.start, way, slack, keeps_progress=keeps_progress, job=job, can_overlap=can_overlap)


def may_await_lookup(
    store: LookupStore, model: CostModel, tokens: range, waited: float, slack: Callable[[], float]
) -> bool:
    """Return whether a request that has waited this long for an answer about these tokens should wait on."""
    if waited >= store.settings.load_timeout:
        return False
    return store.settings.load == "always" or model.may_await_lookup(tokens.start, tokens.stop, waited, slack)


def note_late_load(model: CostModel, way: LoadPlan, budget: Budget | None, result: LoadResult) -> None:
    """Tell the cost model of a load that overran its budget, whether it was given up or came through."""
    if result.late_at is not None:
        model.note_late(way, result.seconds, budget.beyond_ram(result.late_at) if budget else result.late_at)
    elif budget and result.first_bad is None and budget.is_spent(result.seconds, 1):
        model.note_late(way, result.seconds, 1)


def trial_start(store: LookupStore, model: CostModel, hit: Hit, declined: str) -> int | None:
    """Return the block from which to measure a declined tier again, if that is due."""
    if not model.take_trial(declined):
        return None
    start = max(hit.local, store.hit_in_ram(hit.chain, hit.local), hit.on_node if declined == "shared" else 0)
    return start if start < len(hit.chain) else None
