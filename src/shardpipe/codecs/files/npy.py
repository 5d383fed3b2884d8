"""Arrays as `.npy` members with a header of fixed size, so that a reader need not parse it."""

import functools
import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.field import Field

HEADER_BYTES = 128
#: The codec of a run of rows of a stored array, without the header. No manifest names it.
ROWS_CODEC = "rows"
#: The codec of the fields of packed rows, which come as arrays. No manifest names it either.
PACKED_CODEC = "packed"
_MAGIC = b"\x93NUMPY\x01\x00" + (HEADER_BYTES - 10).to_bytes(2, "little")


def encode(array: NDArray[Any]) -> bytes:
    """Store an array little-endian and in C order. A view stores only what it shows."""
    array = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return header(array.dtype, array.shape) + array.ravel().view(np.uint8).data


@functools.lru_cache(maxsize=1024)
def header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """Return what comes before an array's values."""
    text = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': {shape}}}"
    data = (_MAGIC + text.encode()).ljust(HEADER_BYTES - 1) + b"\n"
    if len(data) > HEADER_BYTES:
        raise ValueError(f"an array of {len(shape)} dimensions has too many")
    return data


def dtype_in(data: bytes) -> np.dtype[Any]:
    """Return the type that a member's header gives."""
    return np.dtype(data[21:25].partition(b"'")[0].decode())


def holds_array(field: Field) -> bool:
    """Tell whether a field is stored as an array, by any writer."""
    is_own = field.codec in ("array", ROWS_CODEC, PACKED_CODEC)
    return is_own or field.member.rpartition(".")[2] == "npy"


@functools.cache
def stored_dtype(field: Field) -> np.dtype[Any]:
    """Return the type of an array field's values in the shard."""
    dtype = np.dtype(field.stored or field.dtype)
    if dtype.kind not in "biufc":
        raise ValueError(f"{dtype} is not a type of number")
    return dtype.newbyteorder("<")


@functools.cache
def row_shape(field: Field) -> tuple[int, ...] | None:
    """Return the shape after the first axis, if the field is an array that always has the same."""
    if field.codec not in ("array", ROWS_CODEC) or not field.shape or not all(field.shape[1:]):
        return None
    return tuple(size for size in field.shape[1:] if size)


@functools.cache
def row_bytes(field: Field) -> int:
    """Return the stored size of one row of a field that has a `row_shape`."""
    return stored_dtype(field).itemsize * math.prod(row_shape(field) or ())


def widened(data: bytes, field: Field) -> bytes:
    """Return a member of a `mixed` field with its values in the field's stored type."""
    own, wanted = dtype_in(data), stored_dtype(field)
    if own == wanted:
        return data
    start = data[:HEADER_BYTES].replace(own.str.encode(), wanted.str.encode(), 1)
    return start + np.frombuffer(data, own, offset=HEADER_BYTES).astype(wanted).tobytes()


def decode(data: bytes, field: Field) -> NDArray[Any]:
    """Return a read-only array of the stored type."""
    row = row_shape(field)
    if row is None:
        array: NDArray[Any] = np.load(io.BytesIO(data), allow_pickle=False)
        return array
    data = widened(data, field) if field.mixed else data
    return np.frombuffer(data, stored_dtype(field), offset=HEADER_BYTES).reshape(-1, *row)


def read_header(data: bytes) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Return the shape and type of any writer's `.npy` file."""
    file, npy = io.BytesIO(data), np.lib.format
    try:
        first = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
    except Exception as error:  # NumPy parses the header as Python, which fails in many ways
        raise ValueError(f"it is no .npy file ({error})") from None
    if not all(0 <= size < 1 << 62 for size in shape):
        raise ValueError(f"its header gives the shape {shape}")
    return shape, dtype
