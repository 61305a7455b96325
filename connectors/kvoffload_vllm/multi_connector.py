"""The connector as one of several, in vLLM's `MultiConnector` or a subclass of it."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

CONNECTOR_NAME = "KVOffloadConnector"

_members: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()  # this process's newest, by role


def our_arguments(transfer: Mapping[str, Any]) -> dict[str, Any] | None:
    """The connector's settings, however deep in a `kv_transfer_config`. Subclasses list their members alike."""
    if transfer.get("kv_connector") == CONNECTOR_NAME:
        return own_arguments(transfer)
    members = _listed(transfer.get("kv_connector_extra_config") or {})
    return next((found for found in map(our_arguments, members) if found is not None), None)


def own_arguments(transfer: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in the connector's own entry. As a `kv_consumer` it only loads, unless its `mode` is stricter."""
    extra = dict(transfer.get("kv_connector_extra_config") or {})
    is_mode_on = str(extra.get("mode")).strip().lower() in ("none", "on", "true")
    return extra | {"mode": "read_only"} if transfer.get("kv_role") == "kv_consumer" and is_mode_on else extra


def is_member(config: Any) -> bool:
    """Whether an engine's config has the connector beside others."""
    transfer = config.kv_transfer_config
    return bool(transfer) and transfer.kv_connector != CONNECTOR_NAME and our_arguments(vars(transfer)) is not None


def note_creation(connector: Any) -> None:
    _members[connector.role.name] = connector


def mark_member(config: Any, role: Any) -> None:
    """A member's own copy of the config does not show that it is one."""
    if is_member(config) and (connector := _members.get(role.name)):
        connector.is_member = True
        connector.shares_loads = config.kv_transfer_config.kv_connector_extra_config.get("load_policy") == "range_aware"


def newest(role: str) -> Any:
    """This process's latest connector in the role "SCHEDULER" or "WORKER", or None."""
    return _members.get(role)


def handshake(worker: Any) -> Any:
    """Runs in each worker. Some subclasses pass on one member's handshake to all, so a member's goes by itself."""
    return _members["WORKER"].handshake()


def tokens_ready_elsewhere(request: Any) -> int:
    """How many of a request's tokens another engine holds for it, by the fields that vLLM's P/D connectors share."""
    parameters = request.kv_transfer_params
    if not isinstance(parameters, dict):
        return 0
    if parameters.get("do_remote_prefill"):  # which that connector clears once it has tried
        return int(request.num_tokens)
    # A decoder may offer the prefiller a conversation's earlier turns.
    is_offered = parameters.get("do_remote_decode") and parameters.get("remote_block_ids")
    tokens = parameters.get("remote_num_tokens")
    return tokens if is_offered and isinstance(tokens, int) and not parameters.get("_remote_blocks_processed") else 0


def _listed(extra: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    members = extra.get("connectors")
    return (it for it in (members if isinstance(members, list | tuple) else ()) if isinstance(it, Mapping))
