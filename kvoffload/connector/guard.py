"""Keeps an exception in the connector from stopping the engine, which then serves uncached."""

import logging
from collections.abc import Callable
from types import TracebackType

logger = logging.getLogger("kvoffload")


class Guard:
    def __init__(self, count: Callable[[str], None]) -> None:
        self.is_broken = False
        self._count = count

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        self._count("errors.scheduler")
        if not self.is_broken:
            logger.error("kvoffload has failed, and this engine serves uncached until it is restarted.", exc_info=error)
        self.is_broken = True
        return True
