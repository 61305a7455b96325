"""Whether an engine on a GPU, real or simulated, has fallen back to a slower way of copying."""

from tests.vllm_connector.support import worker_connector


def fallback_of(engine):
    """Name the fallback of an engine whose pages are large enough for direct loads, or return None."""
    if "Could not page-lock" in engine.log:
        return "host memory is not pinned"
    return engine.call(_fallback)


def _fallback(llm):
    worker = worker_connector().worker
    if not getattr(path := worker._copier.path, "batch_copy", None):
        return "batched copies are off"
    return None if all(map(path.is_direct, worker._pages.values())) else "loads do not go straight into the pages"
