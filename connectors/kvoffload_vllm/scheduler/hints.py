"""A request's `cpu.retain`, `cpu.release` and `cpu.invalidate` hints, as leases on the RAM tier."""

from collections.abc import Callable
from dataclasses import replace

from kvoffload.keys import tenant_digest
from kvoffload_vllm import versions
from kvoffload_vllm.messages import Release, Retain
from kvoffload_vllm.scheduler.request_state import RequestState


class Hints:
    """A release holds from its request's arrival. A retain begins when its request ends, and covers all that ran."""

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self._warn = warn
        self._waiting: dict[RequestState, dict[str, float]] = {}  # seconds by lease
        self._orders: list[Retain | Release] = []

    @property
    def has_orders(self) -> bool:
        return bool(self._orders)

    def take_orders(self) -> list[Retain | Release]:
        orders, self._orders = self._orders, []
        return orders

    def note_arrival(self, state: RequestState) -> None:
        try:
            actions = versions.hint_actions(state.request)
        except Exception as error:  # a client wrote them, and their form changes between releases
            self._warn("errors.hints", f"kvoffload ignores a request's kv_hints, which it cannot read: {error!r}")
            return
        if not actions:
            return
        for lease_id in actions.invalidations:
            self._release(state, lease_id, evicts=True)
        for lease_id in actions.releases:
            self._release(state, lease_id, evicts=False)
        if actions.retains:
            self._waiting[state] = actions.retains
        if actions.invalidates_request:  # what would be dropped when the request ends is not worth its copies
            state.mode = "read_only"

    def note_finish(self, state: RequestState) -> None:
        request = state.request
        if (retains := self._waiting.pop(state, None)) and (
            chain := state.identity.chain(min(request.num_computed_tokens, state.most_saved_tokens))
        ):
            chains = [replace(it, tokens=None) for it in (chain, state.attempt.saved_partly) if it]
            self._orders += [Retain(name, it, seconds) for name, seconds in retains.items() for it in chains]

    def _release(self, state: RequestState, lease_id: str, *, evicts: bool) -> None:
        request, salt = state.request, state.request.cache_salt or None
        self._orders.append(Release(lease_id, tenant_digest(salt) if salt else None, evicts))
        # The samples of one request share its message, and must not undo each other's retains.
        for other, its_retains in self._waiting.items():
            is_earlier = other.request.kv_hints.message_id != request.kv_hints.message_id
            if is_earlier and (other.request.cache_salt or None) == salt:
                its_retains.pop(lease_id, None)
