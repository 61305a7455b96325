"""The store's door for engines and programs. Maintenance uses `admin.py`."""

from kvoffload.store.api import Store
from kvoffload.store.counters import Counters
from kvoffload.store.engine import LookupStore, SchedulerStore, WorkerStore, start_audit
from kvoffload.store.hosts import Host
from kvoffload.store.loads import Load
from kvoffload.store.measured import LOAD_WAIT, PREFILL_SAVED, Speeds, time_saved
from kvoffload.store.pipeline.audits import Computed
from kvoffload.store.pipeline.cost_model import Budget, CostModel, Way
from kvoffload.store.pipeline.loads import Request
from kvoffload.store.pipeline.prefetch import RAM_SHARE, Prefetch
from kvoffload.store.pipeline.rates import Sample
from kvoffload.store.pipeline.saves import Wanted
from kvoffload.store.ram.directory import RamChange
from kvoffload.store.ram.replicas import Invitation
from kvoffload.store.ram.tier import warn_of_small_ram
from kvoffload.store.rank import RankStore
from kvoffload.store.stock import Stock
from kvoffload.store.tier import TIERS

__all__ = [
    "LOAD_WAIT",
    "PREFILL_SAVED",
    "RAM_SHARE",
    "TIERS",
    "Budget",
    "Computed",
    "CostModel",
    "Counters",
    "Host",
    "Invitation",
    "Load",
    "LookupStore",
    "Prefetch",
    "RamChange",
    "RankStore",
    "Request",
    "Sample",
    "SchedulerStore",
    "Speeds",
    "Stock",
    "Store",
    "Wanted",
    "Way",
    "WorkerStore",
    "start_audit",
    "time_saved",
    "warn_of_small_ram",
]
