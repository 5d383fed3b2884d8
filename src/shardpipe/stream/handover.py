"""Hand batches from a worker to the trainer through reused shared memory.

Each worker has one sparse file, cut into slots. A batch's tensors are views of a slot, which is
used again only when the last of them is gone.
"""

import contextlib
import copyreg
import io
import math
import mmap
import pickle
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from shardpipe.errors import UsageError
from shardpipe.system import SharedFile

SLOT_BYTES = 1 << 35
FILE_BYTES = SLOT_BYTES << 8

_ALIGNMENT = 64
# Smaller arrays are copied out, so that keeping a batch's ids or lengths does not hold its slot.
_COPY_BELOW = 16 << 10
_SEEN_AS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class SlotWriter:
    """A worker's end of one slot."""

    def __init__(self, file: SharedFile, number: int) -> None:
        self._file = file
        self._offset = number * SLOT_BYTES
        self._mappings: list[tuple[NDArray[np.uint8], int]] = []  # with their addresses
        self._used = 0

    def clear(self) -> None:
        """Start filling the slot again."""
        self._used = 0
        del self._mappings[:-1]

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Return an uninitialised array in the slot."""
        start = self._used
        stop = start + math.prod(shape) * np.dtype(dtype).itemsize
        if stop > SLOT_BYTES:
            raise UsageError(
                f"A batch is over the limit of {SLOT_BYTES >> 30} GiB. Make it smaller."
            )
        if not self._mappings or stop > len(self._mappings[-1][0]):
            size = min(max(2 * stop, 64 << 20), SLOT_BYTES)
            memory = np.frombuffer(self._file.map(self._offset, size), np.uint8)
            self._mappings.append((memory, memory.ctypes.data))
        self._used = stop + -stop % _ALIGNMENT
        return np.ndarray(shape, dtype, self._mappings[-1][0], start)

    def dump(self, value: Any) -> tuple[int, int]:
        """Pickle a value into the slot, after its arrays. Returns where the pickle starts and ends."""
        buffer = io.BytesIO()
        pickler = pickle.Pickler(buffer, pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = {
            **copyreg.dispatch_table,
            torch.Tensor: self._reduce_tensor,
            np.ndarray: self._reduce_array,
        }
        pickler.dump(value)
        start, data = self._used, buffer.getbuffer()
        self.allocate((len(data),), np.uint8).data[:] = data
        return start, start + len(data)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if (
            tensor.is_sparse
        ):  # torch's own way keeps every such tensor in a list, outside torch.load
            return _sparse_tensor, (
                tensor._indices(),
                tensor._values(),
                tensor.shape,
                tensor.is_coalesced(),
            )
        for dtype in (tensor.dtype, _SEEN_AS.get(tensor.dtype.itemsize, torch.int64)):
            try:  # NumPy lacks some types, such as bfloat16, but can carry their bits
                array = (tensor if dtype is tensor.dtype else tensor.view(dtype)).numpy()
            except (TypeError, RuntimeError):
                continue
            return _shared_tensor, (
                *self._place(array),
                None if dtype is tensor.dtype else tensor.dtype,
            )
        return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)

    def _reduce_array(self, array: NDArray[Any]) -> Any:
        if array.dtype.kind not in "biufc":
            return array.__reduce__()
        return _shared_array, self._place(array)

    def _place(self, array: NDArray[Any]) -> tuple[Any, ...]:
        """Describe an array within the slot, copying it there if it was made elsewhere."""
        if array.nbytes >= _COPY_BELOW:
            address = array.ctypes.data
            for memory, base in self._mappings:
                if 0 <= address - base < len(memory):
                    return address - base, array.shape, array.strides, array.dtype.str
        offset, copy = self._used, self.allocate(array.shape, array.dtype)
        copy[...] = array
        return offset, array.shape, None, array.dtype.str


class SlotReader:
    """The trainer's end of one slot."""

    def __init__(self, file: SharedFile, number: int) -> None:
        self.number = number
        self.memory: mmap.mmap | None = None
        self._file = file

    def load(self, start: int, stop: int, release: Callable[[], object], *, copy: bool) -> Any:
        """Unpickle what a worker dumped. `release` is called when nothing uses the slot any more."""
        if self.memory is None or len(self.memory) < stop:
            self.memory = self._file.map(
                self.number * SLOT_BYTES, min(stop + stop // 4, SLOT_BYTES)
            )
        lease = np.frombuffer(self.memory, np.uint8)
        weakref.finalize(lease, release).atexit = False
        return _Unpickler(self.memory[start:stop], lease, copy).load()

    def discard(self) -> None:
        """Give the slot's memory back, though batches kept from other slots keep the file open."""
        with (
            contextlib.suppress(AttributeError, OSError),  # only Linux can
            self._file.map(
                self.number * SLOT_BYTES, SLOT_BYTES
            ) as whole,  # also what was never read
        ):
            whole.madvise(mmap.MADV_REMOVE)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, lease: NDArray[np.uint8], copy: bool) -> None:
        super().__init__(io.BytesIO(data))

        def array(offset: int, shape: Any, strides: Any, dtype: str) -> NDArray[Any]:
            view: NDArray[Any] = np.ndarray(shape, dtype, lease, offset, strides)
            return view.copy("K") if copy or view.nbytes < _COPY_BELOW else view

        def tensor(offset: int, shape: Any, strides: Any, dtype: str, true: Any) -> torch.Tensor:
            result = torch.from_numpy(array(offset, shape, strides, dtype))
            return result if true is None else result.view(true)

        self._own = {_shared_array.__name__: array, _shared_tensor.__name__: tensor}

    def find_class(self, module: str, name: str) -> Any:
        return (module == __name__ and self._own.get(name)) or super().find_class(module, name)


def _sparse_tensor(indices: Any, values: Any, shape: Any, coalesced: bool) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=coalesced, check_invariants=False
    )


def _shared_array(*_: Any) -> None:
    """Stands in a pickle for the reader's own function, which knows the slot."""


def _shared_tensor(*_: Any) -> None:
    """As `_shared_array`."""
