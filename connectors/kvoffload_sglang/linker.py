"""`KVOffloadLinker`: SGLang's interface for an external cache, mapped onto a `Rank`."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker

from kvoffload.connector.refusals import UnsupportedError
from kvoffload.connector.startup import log_uncached
from kvoffload.connector.stats import GAUGES
from kvoffload_sglang import plugin
from kvoffload_sglang.telemetry import Telemetry

_NEVER = 2**31 - 1


class KVOffloadLinker(UnifiedCacheLinker):  # type: ignore[misc]
    """The class that SGLang's flags name. If the engine cannot be served, every call is a miss or a no-op."""

    # In the other mode, a failed read aborts its request.
    load_mode, supported_load_modes = "prefetch", ("prefetch",)
    prefetch_async_lookup = True
    layer_done_counter = None

    def __init__(self, server_args: Any, params: Any, *, extra_config: Any, forward_stream: Any, **_: Any) -> None:
        self.pools: dict[Any, object] = {}
        self.forward_stream = forward_stream
        self._params, self._arguments = params, extra_config
        self._telemetry = Telemetry()
        if plugin.model is None:
            self._serve_uncached(plugin.why_unhooked())

    def attach(self, tree: Any, link: Callable[[Any, Any], None]) -> None:
        """Start this rank's cache, then give the tree this linker by calling SGLang's own `link`."""
        if plugin.model:
            try:
                from kvoffload_sglang.startup import start_rank

                plugin.rank = start_rank(
                    tree, self._params, self.forward_stream, self._arguments, plugin.model, self._telemetry
                )
                self.pools = dict.fromkeys(group.name for group in plugin.rank.pools.groups)
            except UnsupportedError as error:
                self._serve_uncached(str(error))
            except (ImportError, AttributeError) as error:
                self._serve_uncached(f"this engine is not as kvoffload expects: {error!r}")
        # Loads have deadlines of their own, from the cost model and from `load_timeout`.
        self.prefetch_async_lookup, self.prefetch_policy = True, "wait_complete"
        link(tree, self)
        tree.write_through_threshold = _NEVER  # see `offload`
        tree.tree_core.enable_external_cache_linker = plugin.rank is not None  # which hashes every page

    def count_bypass(self) -> None:
        self._telemetry.publish({"bypass.unsupported": 1} if self._telemetry.is_first_rank else None)

    def submit_lookup(self, rid: str, transfers: list[Any], peer_hint: str | None = None) -> Future[Any] | None:
        return plugin.rank.look_up() if plugin.rank else None

    def select_prefetch_path(self, result: Any, *_: Any) -> tuple[int, Any]:
        """Agree with the other ranks on the pages to load. `result` is an empty list if the request has gone."""
        return plugin.rank.settle_load(result or None) if plugin.rank else (0, None)

    def offload(self, transfers: list[Any], session_id: str | None = None) -> bool:
        """Decline, because saves follow each request's inserts instead.

        SGLang offers a node only once and without its request, so a window or a state that the node gains later would
        never be saved, nor a block that the store has since evicted.
        """
        return False

    def reset(self) -> None:
        """Stop using the engine's pages before a flush, which leaves the store as it is."""
        if plugin.rank:
            plugin.rank.note_flush()

    def close(self) -> None:
        rank, plugin.rank = plugin.rank, None
        if rank:
            rank.close()

    # Only the other load mode and `offload` lead here.

    def lookup(self, rid: str, transfers: list[Any]) -> list[int]:
        return []

    def load(self, rid: str, transfers: list[Any]) -> bool:
        return False

    def start_layer_wise_loading(self) -> int:
        return -1

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return True

    def cancel_queued_load(self, rid: str) -> bool:
        return True

    def num_completed_offloads(self) -> int:
        return 0

    def pop_completed_offload(self) -> bool:
        return False

    def _serve_uncached(self, cause: str) -> None:
        self._telemetry.publish({GAUGES: {"stopped.unsupported": 1}})
        if self._telemetry.is_first_rank:
            log_uncached(cause)
