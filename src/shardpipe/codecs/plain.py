"""Numbers, strings, None, and lists and dicts of them: entries of a JSON object."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from shardpipe.codecs.base import Codec, Stored, misfit, to_numpy, to_tensor
from shardpipe.codecs.field import Field, Pairs

MAX_NESTING = 64

_SCALARS = {bool: "bool", int: "int64", float: "float64"}
_SINGLE: dict[type, Field] = {
    **{kind: Field("json", "json", dtype=dtype, shape=()) for kind, dtype in _SCALARS.items()},
    str: Field("json", "json", layout="list"),
}


class RawKeypoints(list[Any]):
    """COCO's `keypoints`, from a dataset that knows which are left and right."""

    swap: Pairs | None


class Json(Codec):
    """Its data is the parsed entry. A flat list of numbers decodes to a tensor."""

    name = "json"
    in_json = True

    def takes(self, name: str, value: Any) -> bool:
        return value is None or isinstance(value, (str, int, float, list, tuple, Mapping))

    def create(self, name: str, value: Any) -> Stored:
        field = _SINGLE.get(type(value))
        if field and not (type(value) is int and abs(value) >> 63):
            return Stored(field, value)  # as below, but quickly
        value = _plain(value, MAX_NESTING)
        return Stored(_json_field(value), value)

    def encode(self, name: str, value: Any, field: Field, sample_rate: Any = None) -> Stored:
        if getattr(value, "shape", ()) and field.shape:
            array = to_numpy(value)
            if array.dtype != field.dtype or array.shape[1:] != field.shape[1:]:
                raise misfit(value, field)
            shape = field.shape if field.shape[0] is None else array.shape
            return Stored(replace(field, shape=shape), array.tolist())
        if not (self.takes(name, value) or isinstance(value, np.generic)):
            raise misfit(value, field)
        own, plain, _ = self.create(name, value)
        if field.dtype is None:
            return Stored(field, plain)
        if (row := (field.shape or ())[1:]) and isinstance(plain, list):
            array = np.array(plain, field.dtype).reshape(len(plain), *(n or 0 for n in row))
            return self.encode(name, array, field)
        fits = own.dtype and np.can_cast(own.dtype, field.dtype, "same_kind")
        if plain != [] and not (fits and len(own.shape or ()) == len(field.shape or ())):
            raise misfit(value, field)
        is_fixed = None not in (field.shape or ())
        return Stored(replace(field, shape=own.shape) if is_fixed else field, plain)

    def decode(self, data: Any, field: Field, **part: Any) -> Any:
        return typed(data, field)

    def merge(self, known: Field, new: Field) -> Field:
        """Widen the type. The stored text is the same whichever wins."""
        dtype = _common({each.dtype for each in (known, new) if each.shape != (0,)})  # [] fits any
        if dtype is None or len(known.shape or ()) != len(new.shape or ()):
            return Field(known.member, self.name, layout="list", swap=known.swap)
        return replace(super().merge(known, new), dtype=dtype)

    def describe(self, field: Field) -> str:
        return "a JSON value"


#: Writes JSON as members hold it.
JSON = json.JSONEncoder(separators=(",", ":"))


def typed(value: Any, field: Field) -> Any:
    """Return a value in JSON's types as its field delivers it."""
    if field.swap is not None and isinstance(value, list):
        value = RawKeypoints(value)
        value.swap = field.swap
    if field.dtype is None or field.shape is None:
        return value
    if not field.shape:
        return float(value) if field.dtype.startswith("float") else value
    row = [size or 0 for size in field.shape[1:]]
    return to_tensor(np.array(value, field.dtype).reshape(len(value), *row))


def _common(types: set[str | None]) -> str | None:
    return "float64" if types == {"int64", "float64"} else types.pop() if len(types) == 1 else None


def _json_field(value: Any) -> Field:
    numbers, shape = (value, (len(value),)) if isinstance(value, list) else ([value], ())
    dtype = _common({_SCALARS.get(type(number)) for number in numbers} or {"int64"})
    whole = [number for number in numbers if type(number) is int and abs(number) >> 53]
    if dtype is None or any(
        abs(n) >> 1023 or (abs(n) >> 63 if dtype == "int64" else float(n) != n) for n in whole
    ):
        return Field("json", "json", layout="list")
    return Field("json", "json", dtype=dtype, shape=shape)


def _plain(value: Any, depth: int) -> Any:
    """Return the value in JSON's types, refusing what would not come back the same."""
    if depth < 0:
        raise ValueError(f"it is nested deeper than the limit of {MAX_NESTING}")
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":  # which would become numbers
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_plain(each, depth - 1) for each in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(each, depth - 1) for key, each in value.items()}
    raise ValueError(
        f"it holds a {type(value).__name__}, and only arrays, bytes, images, lists of images, "
        "numbers, strings, and lists and string-keyed dicts of the last two are supported"
    )
