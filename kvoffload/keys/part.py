"""One rank's share of one KV group of a block."""

import math
from dataclasses import dataclass

from kvoffload.errors import InputError, suggestion
from kvoffload.keys.encoding import checked_integer

DTYPE_BYTES = {
    name: width
    for width, names in (
        (1, "uint8 int8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"),
        (2, "bfloat16 float16 int16"),
        (4, "float32 int32"),
        (8, "float64 int64"),
    )
    for name in names.split()
}


def dtype_name(dtype: object) -> str:
    """The common spelling of a torch dtype, a numpy dtype or a name."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


@dataclass(frozen=True, kw_only=True)
class Part:
    """One rank's and KV group's share of a block. A hit needs it of all blocks, or of the last `window` alone.

    Sliding-window attention has a window of several blocks and recurrent state a window of one.
    """

    block_shape: tuple[int, ...]
    dtype: str = "uint8"
    rank: int = 0
    group: int = 0
    window: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.block_shape, tuple | list) or not self.block_shape:
            raise InputError(f"block_shape must be a tuple of sizes, not {self.block_shape!r}")
        dtype = dtype_name(self.dtype)
        if dtype not in DTYPE_BYTES:
            raise InputError(f"unknown dtype {dtype!r}: {suggestion(dtype, DTYPE_BYTES)}")
        checked = {
            "block_shape": tuple(checked_integer("each size in block_shape", size, 1) for size in self.block_shape),
            "dtype": dtype,
            "rank": checked_integer("rank", self.rank, 0),
            "group": checked_integer("group", self.group, 0),
            "window": None if self.window is None else checked_integer("window", self.window, 1),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block_shape) * DTYPE_BYTES[self.dtype]
