"""The store's door for engines and programs. Maintenance uses `admin.py`."""

from kvoffload.store.api import Store
from kvoffload.store.counters import Counters
from kvoffload.store.engine import SchedulerStore, WorkerStore
from kvoffload.store.loads import Load
from kvoffload.store.pipeline.loads import Request
from kvoffload.store.pipeline.saves import Wanted
from kvoffload.store.ram.directory import RamChange
from kvoffload.store.ram.replicas import Invitation

__all__ = ["Counters", "Invitation", "Load", "RamChange", "Request", "SchedulerStore", "Store", "Wanted", "WorkerStore"]
