"""An array of numbers, and the segments and packed rows that views cut from arrays."""

from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shardpipe.codecs.base import Codec, Header, Stored, misfit, to_numpy, to_tensor
from shardpipe.codecs.field import Field, as_sequence, member_for
from shardpipe.codecs.files import npy

if TYPE_CHECKING:
    from torch import Tensor

_MOST_CHANNELS = 64


class Array(Codec):
    """It decodes to a tensor of the same type."""

    name = "array"
    parts = ("rows", "block")
    is_array = True

    def takes(self, name: str, value: Any) -> bool:
        return hasattr(value, "__array__") and not isinstance(value, np.generic)

    def create(self, name: str, value: Any) -> Stored:
        dtype = stored = None
        if str(getattr(value, "dtype", "")) == "torch.bfloat16":  # NumPy has no such type
            value, dtype, stored = value.float(), "bfloat16", "float32"
        if np.ma.is_masked(value):
            raise ValueError("its mask would be lost")
        array = to_numpy(value)
        if array.dtype.kind not in "biufc":
            raise ValueError(f"it is an array of {array.dtype}, not of numbers")
        if array.dtype.char in "gG":
            raise ValueError(f"torch has no {array.dtype}")
        member, dtype = member_for(name, "npy"), dtype or array.dtype.name
        field = Field(member, self.name, dtype=dtype, stored=stored, shape=array.shape)
        return Stored(field, npy.encode(array))

    def encode(self, name: str, value: Any, field: Field, sample_rate: Any = None) -> Stored:
        if isinstance(value, list) and field.dtype:  # as tables give arrays
            value = _from_list(value, field, field.dtype)
        if not self.takes(name, value):
            raise misfit(value, field)
        own, data, _ = self.create(name, value)
        if field.dtype not in (None, own.dtype):
            raise misfit(value, field)
        if field.stored and field.stored != own.stored:
            array = npy.decode(data, own)
            if np.array_equal(narrow := array.astype(field.stored), array):
                own, data = replace(own, stored=field.stored), npy.encode(narrow)
        kept = {n: getattr(field, n) for n in ("member", "codec", "dtype", "pad", "optional")}
        return Stored(replace(as_sequence(name, own), **kept), data, self.measure(name, data, own))

    def measure(self, name: str, data: bytes, field: Field) -> dict[str, Any]:
        shape = npy.decode(data, field).shape
        return {"length": length_of(name, shape)} if shape else {}

    def decode(self, data: Any, field: Field, **part: Any) -> Any:
        return as_tensor(npy.decode(data, field)[part.get("block") or part.get("rows", ...)], field)

    def header(self, data: Any, field: Field) -> Header:
        return Header(npy.decode(data, field).shape)

    def ranges(self, field: Field, size: Any, **part: Any) -> list[tuple[Any, Any]]:
        if "rows" not in part or field.mixed or npy.row_shape(field) is None:
            return [(0, size)]
        rows, each = part["rows"], npy.row_bytes(field)
        return [(npy.HEADER_BYTES + rows.start * each, npy.HEADER_BYTES + rows.stop * each)]

    def merge(self, known: Field, new: Field) -> Field:
        types = [np.dtype(each.stored or each.dtype) for each in (known, new)]
        if types[0] != types[1] or new.mixed:
            known = replace(known, stored=np.promote_types(*types).name, mixed=True)
        return super().merge(known, new)

    def describe(self, field: Field) -> str:
        return f"an array of {field.dtype}"

    def decoders(self, field: Field) -> tuple[str, ...]:
        return "bytes", "raw"


class _Cut(Codec):
    """Its data is an array that a view has read, and has no bytes of its own."""

    def decode(self, data: Any, field: Field, **part: Any) -> Any:
        return as_tensor(data, field) if field.shape else int(data)

    def defers(self, data: Any) -> bool:
        return True  # a batch may be copied from the data

    def header(self, data: Any, field: Field) -> Header:
        return Header(np.shape(data))

    def decoders(self, field: Field) -> tuple[str, ...]:
        return ("raw",)


class Segment(_Cut):
    """Some rows of a stored array."""

    name = npy.ROWS_CODEC
    is_segment = True


class PackedRow(_Cut):
    """A field of a packed row, in any type that fits the field's."""

    name = npy.PACKED_CODEC
    is_packed = True


def length_of(name: str, shape: tuple[Any, ...]) -> int:
    """Return what the column `length` counts in an array of this name and shape."""
    if name == "audio" and len(shape) == 2 and shape[0] <= _MOST_CHANNELS:  # [channels, N]
        return int(max(shape))
    is_batch = name == "input_ids" and shape[:-1] == (1,)  # as a tokenizer returns tensors
    return int(shape[-1 if is_batch else 0])


def as_tensor(array: NDArray[Any], field: Field) -> "Tensor":
    """Return a tensor of the field's type, which shares memory with a writable array of it."""
    if field.dtype == "bfloat16":
        return to_tensor(array.copy()).bfloat16()
    return to_tensor(array.astype(field.dtype or array.dtype, copy=not array.flags.writeable))


def _from_list(values: list[Any], field: Field, dtype: str) -> NDArray[Any]:
    given = np.array(values) if set(map(type, values)) <= {int, float, bool, list} else None
    kind = "int64" if dtype.startswith("uint") else dtype
    if given is None or (given.size and not np.can_cast(given.dtype, kind, "same_kind")):
        raise misfit(values, field)
    with np.errstate(over="ignore"):
        array = given.astype(dtype)
    kept = np.isinf(array) == np.isinf(given) if array.dtype.kind == "f" else array == given
    if not kept.all():
        raise ValueError(f"{given[~kept][0]} is beyond the field's {dtype}")
    return array
