"""Whether an upload is compressed. With `auto` it is whenever the link is slower than the codec."""

import math

from kvoffload.store.format import codec
from kvoffload.store.format.buffers import Bytes
from kvoffload.units import MIB


class Compression:
    def __init__(self) -> None:
        self._codec_rates: dict[str, float] = {}  # bytes expanded a second, by dtype

    def is_wanted(self, setting: str, link_rate: float | None, blocks: Bytes, dtype: str) -> bool:
        """A link counts as the slower one until both are measured, since most are."""
        if setting != "auto":
            return setting == "zstd"
        if link_rate is not None and dtype not in self._codec_rates and blocks.size >= MIB:
            trial = codec.try_on(blocks, dtype)
            self._codec_rates[dtype] = blocks.size / trial.seconds if trial else 0.0
        return link_rate is None or link_rate < self._codec_rates.get(dtype, math.inf)
