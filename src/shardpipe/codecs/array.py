"""An array of numbers, and the segments and packed rows that views cut from arrays."""

import functools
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
    forms = ("bytes", "raw")
    is_array = True

    def takes(self, name: str, value: Any) -> bool:
        return hasattr(value, "__array__") and not isinstance(value, np.generic)

    def create(self, name: str, value: Any) -> Stored:
        dtype = stored = None
        if hasattr(value, "detach") and str(value.dtype) == "torch.bfloat16":  # which NumPy lacks
            import torch

            value = to_numpy(value.detach().resolve_neg().view(torch.int16)).view(np.uint16)
            dtype, stored = "bfloat16", "uint16"
        if np.ma.is_masked(value):
            raise ValueError("its mask would be lost")
        array = to_numpy(value)
        dtype = dtype or _type_name(array.dtype)
        field = Field(member_for(name, "npy"), self.name, "stack", dtype, stored, array.shape)
        return Stored(field, npy.encode(array))

    def encode(self, name: str, value: Any, field: Field, sample_rate: Any = None) -> Stored:
        if isinstance(value, list) and field.dtype == "bfloat16":  # which NumPy lacks
            value = as_tensor(_from_list(value, field, "float32"), field)
        elif isinstance(value, list) and field.dtype:  # as tables give arrays
            value = _from_list(value, field, field.dtype)
        if not self.takes(name, value):
            raise misfit(value, field)
        own, data, _ = self.create(name, value)
        if field.dtype not in (None, own.dtype):
            raise misfit(value, field)
        # Another writer's field has no `dtype`, and so no way to say that integers are bfloat16.
        stored = field.stored if field.dtype else own.stored and "float32"
        own, data, _ = restored(data, own, stored)
        kept = {n: getattr(field, n) for n in ("member", "codec", "dtype", "pad", "optional")}
        return Stored(replace(as_sequence(name, own), **kept), data, self.measure(name, data, own))

    def measure(self, name: str, data: bytes, field: Field) -> dict[str, Any]:
        shape = npy.decode(data, field).shape
        return {"length": length_of(name, shape)} if shape else {}

    def decode(self, data: Any, field: Field, **part: Any) -> Any:
        return as_tensor(npy.decode(data, field)[part.get("block") or part.get("rows", ...)], field)

    def header(self, data: Any, field: Field) -> Header:
        if field.mixed or (row := npy.row_shape(field)) is None:
            return Header(npy.decode(data, field).shape)
        return Header(((len(data) - npy.HEADER_BYTES) // npy.row_bytes(field), *row))

    def ranges(self, field: Field, size: Any, **part: Any) -> list[tuple[Any, Any]]:
        if "rows" not in part or field.mixed or npy.row_shape(field) is None:
            return [(0, size)]
        rows, each = part["rows"], npy.row_bytes(field)
        return [(npy.HEADER_BYTES + rows.start * each, npy.HEADER_BYTES + rows.stop * each)]

    def merge(self, known: Field, new: Field) -> Field:
        types = [np.dtype(each.stored or each.dtype) for each in (known, new)]
        if types[0] != types[1] and known.dtype == "bfloat16":
            raise ValueError("it stores bfloat16 in another way than earlier samples do")
        if types[0] != types[1] or new.mixed:
            known = replace(known, stored=np.promote_types(*types).name, mixed=True)
        return super().merge(known, new)

    def describe(self, field: Field) -> str:
        return f"an array of {field.dtype}"


class _Cut(Codec):
    """Its data is an array that a view has read, and has no bytes of its own."""

    forms = ("raw",)

    def decode(self, data: Any, field: Field, **part: Any) -> Any:
        return as_tensor(data, field) if field.shape else int(data)

    def defers(self, data: Any) -> bool:
        return True  # a batch may be copied from the data

    def header(self, data: Any, field: Field) -> Header:
        return Header(np.shape(data))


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


def restored(data: bytes, field: Field, stored: str | None) -> Stored:
    """Return a member with its values in another stored type, if that holds them exactly."""
    if stored in (None, field.stored):
        return Stored(field, data)
    array = npy.decode(data, field)
    if field.dtype != "bfloat16":
        if not np.array_equal(new := array.astype(stored), array):
            return Stored(field, data)
    elif stored == "uint16":  # the upper half of a float32
        new = (array.view(np.uint32) >> 16).astype(np.uint16)
    else:
        new = (array.astype(np.uint32) << 16).view(np.float32)
    return Stored(replace(field, stored=stored), npy.encode(np.asarray(new)))


def as_tensor(array: NDArray[Any], field: Field) -> "Tensor":
    """Return a tensor of the field's type, which shares memory with a writable array of it."""
    if field.dtype == "bfloat16":
        import torch

        is_bits = array.dtype == np.uint16  # earlier releases stored float32
        tensor = to_tensor(array.copy().view(np.int16) if is_bits else array.copy())
        return tensor.view(torch.bfloat16) if is_bits else tensor.bfloat16()
    return to_tensor(array.astype(field.dtype or array.dtype, copy=not array.flags.writeable))


@functools.cache
def _type_name(dtype: np.dtype[Any]) -> str:
    if dtype.kind not in "biufc":
        raise ValueError(f"it is an array of {dtype}, not of numbers")
    if dtype.char in "gG":
        raise ValueError(f"torch has no {dtype}")
    return dtype.name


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
