"""A caller's tensor, array or bytes, checked against a part and copied to or from rows of bytes."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvoffload import native
from kvoffload.errors import InputError
from kvoffload.keys import Part
from kvoffload.keys.part import dtype_name
from kvoffload.native.workers import Kind
from kvoffload.transfer.host import Bytes, Copy, FinishedCopy, HostBlocks, HostCopy, compute_workers


class _CopyIn(NamedTuple):
    piece: HostBlocks
    target: NDArray[Any]

    def arguments(self) -> tuple[int, ...]:
        return Kind.COPY, self.target.ctypes.data, self.piece.address, self.piece.nbytes


class Blocks:
    """A chain's blocks [start, stop)."""

    def __init__(self, name: str, data: Any, part: Part, start: int, stop: int, *, writable: bool = False) -> None:
        self._start, count = start, stop - start
        self._shape = (count, *part.block_shape)
        self._torch = torch = sys.modules.get("torch")  # whoever has a tensor has imported it
        is_tensor = torch is not None and isinstance(data, torch.Tensor)
        if isinstance(data, bytes | bytearray | memoryview):
            data = self._from_bytes(name, data, part, count)
        elif not (is_tensor or isinstance(data, np.ndarray)):
            raise InputError(f"{name} must be a tensor, an array or bytes, not {type(data).__name__}")
        elif dtype_name(data.dtype) != part.dtype:
            raise InputError(f"{name} has dtype {dtype_name(data.dtype)}, but the namespace has {part.dtype}")
        elif tuple(data.shape) != self._shape:
            raise InputError(f"{name} has shape {tuple(data.shape)}, but the chain's {count} blocks need {self._shape}")
        if is_tensor and data.is_meta:
            raise InputError(f"{name} is on the meta device and holds no data")
        if writable and not (data.flags.writeable if isinstance(data, np.ndarray) else _has_own_cells(data)):
            raise InputError(f"{name} cannot be written to")
        self._data = self._from_tensor(data.detach()) if is_tensor else data

    def copy_out(self, first: int, rows: Bytes) -> None:
        source = self._data[first - self._start :][: len(rows)]
        if isinstance(source, np.ndarray):
            native.copy(rows.view(source.dtype).reshape(source.shape), source)
        else:
            self._as_tensor(rows).copy_(source)

    def start_copy(self, pieces: Sequence[HostBlocks], may_wait: bool) -> Copy | None:
        data = self._data
        if isinstance(data, np.ndarray) and data.flags.c_contiguous and compute_workers().is_native:
            return HostCopy([_CopyIn(piece, data[piece.start - self._start :]) for piece in pieces])
        if not may_wait:
            return None
        for piece in pieces:
            self._copy_in(piece.start - self._start, piece.rows(writable=True))  # torch has no read-only tensors
        return FinishedCopy()

    def _copy_in(self, first: int, rows: Bytes) -> None:
        target = self._data[first : first + len(rows)]
        if isinstance(target, np.ndarray):
            native.copy(target, rows.view(target.dtype).reshape(target.shape))
        else:
            assert self._torch is not None
            with self._torch.inference_mode():  # which is per thread, and the only mode that may write any tensor
                target.copy_(self._as_tensor(rows))

    def _from_bytes(self, name: str, data: bytes | bytearray | memoryview, part: Part, count: int) -> Bytes:
        view = memoryview(data)
        if view.nbytes != count * part.block_bytes or not view.c_contiguous:
            raise InputError(
                f"{name} has {view.nbytes} bytes, but {count} blocks need {count * part.block_bytes} in a row"
            )
        return np.frombuffer(view, np.uint8).reshape(count, part.block_bytes)

    def _from_tensor(self, tensor: Any) -> Any:
        """View a tensor as an array, whose copies stay on the calling thread and leave torch's thread pool asleep."""
        torch = self._torch
        assert torch is not None
        if tensor.device.type != "cpu":
            # Our threads copy on another stream than the one that last used the tensor.
            torch.accelerator.current_stream(tensor.device).synchronize()
            return tensor
        same_width = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        return tensor.resolve_neg().view(same_width[tensor.element_size()]).numpy()

    def _as_tensor(self, rows: Bytes) -> Any:
        assert self._torch is not None
        return self._torch.from_numpy(rows).view(self._data.dtype).view(len(rows), *self._shape[1:])


def _has_own_cells(tensor: Any) -> bool:
    """Return False for an expanded tensor, whose blocks would overwrite each other."""
    return not tensor.numel() or all(
        step or size == 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
