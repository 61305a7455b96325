"""A request's `cpu.retain` and `cpu.release` hints, as leases on the RAM tier. They mean what they do to vLLM's own."""

from dataclasses import replace

from kvoffload.keys import tenant_digest
from kvoffload_vllm.messages import Release, Retain
from kvoffload_vllm.scheduler.request_state import RequestState


class Hints:
    """A release holds from its request's arrival. A retain begins when its request ends, and covers all that ran."""

    def __init__(self) -> None:
        self._waiting: dict[RequestState, dict[str, float]] = {}  # seconds by lease
        self._orders: list[Retain | Release] = []

    @property
    def has_orders(self) -> bool:
        return bool(self._orders)

    def take_orders(self) -> list[Retain | Release]:
        orders, self._orders = self._orders, []
        return orders

    def note_arrival(self, state: RequestState) -> None:
        if not (hints := getattr(state.request, "kv_hints", None)):  # which came with 0.35
            return
        from vllm.v1.kv_offload.cpu.hints import parse_cpu_actions

        (releases, retains), salt = parse_cpu_actions(hints), state.request.cache_salt or None
        for lease_id in releases:
            self._orders.append(Release(lease_id, tenant_digest(salt) if salt else None))
            # The samples of one request share its message, and must not undo each other's retains.
            for other, its_retains in self._waiting.items():
                is_earlier = other.request.kv_hints.message_id != hints.message_id
                if is_earlier and (other.request.cache_salt or None) == salt:
                    its_retains.pop(lease_id, None)
        if retains:
            self._waiting[state] = retains

    def note_finish(self, state: RequestState) -> None:
        request = state.request
        if (retains := self._waiting.pop(state, None)) and (
            chain := state.identity.chain(min(request.num_computed_tokens, state.most_saved_tokens))
        ):
            self._orders += [Retain(name, replace(chain, tokens=None), seconds) for name, seconds in retains.items()]
