"""Store a new value of a field in the form that the field has already."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from shardpipe.codecs.files import media, npy
from shardpipe.format import columns
from shardpipe.format.encode import encode_sample
from shardpipe.format.manifest import Field


class Refitted(NamedTuple):
    """A value, as its field stores it."""

    field: Field
    payload: Any  # the member's bytes; for the codec `json`, the value in JSON's types
    columns: Mapping[str, Any] = {}  # what was measured


def same(old: Any, new: Any) -> bool:
    """Tell whether two decoded values are equal in type, shape and every bit."""
    if type(old) is not type(new):
        return False
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(same, old, new))
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(same(old[key], new[key]) for key in old)
    if hasattr(old, "shape"):
        alike = (old.dtype, old.shape) == (new.dtype, new.shape)
        return alike and bool(((old == new) | ((old != old) & (new != new))).all())
    return bool(old == new or (old != old and new != new))


def refit(name: str, value: Any, field: Field, sample_rate: Any = None) -> Refitted:
    """Encode a value so that it decodes to the same, or raise ValueError if the field cannot."""
    suffix = field.member.rpartition(".")[2]
    kind = media.KINDS.get(suffix) if field.codec == "webdataset" else field.codec
    if kind in ("audio", "image"):
        data = _file(value, kind, sample_rate)
        found = media.checked("audio" if kind == "audio" else "image", data, upright=field.upright)
        return Refitted(field, found.data, found.columns if name == kind else {})
    if field.codec == "json":
        return _json(value, field)
    if field.codec == "array" or (field.codec == "webdataset" and suffix == "npy"):
        return _array(name, value, field)
    if field.codec == "text" or (field.codec == "webdataset" and suffix in columns.TEXTS):
        if isinstance(value, str):
            return Refitted(field, value.encode())
    elif field.codec == "webdataset" and suffix in columns.INTEGERS and type(value) is int:
        return Refitted(field, str(value).encode())
    elif field.codec == "webdataset" and suffix == "json" and isinstance(value, dict | list):
        return Refitted(field, json.dumps(_json(value, Field("", "json")).payload).encode())
    elif field.codec == "bytes" and isinstance(value, bytes):
        return Refitted(field, value)
    elif field.codec == "images" and isinstance(value, list):
        files = [_file(each, "image", None) for each in value]
        return Refitted(
            field, encode_sample("", {"x": files}).members["x.msg"] if files else b"\x90"
        )
    raise _misfit(value, field)


def _file(value: Any, kind: str, rate: Any) -> bytes:
    if isinstance(value, bytes | media.Media):
        return value if isinstance(value, bytes) else value.data
    if kind == "image" and media.is_pil(value):
        return media.from_pil(value)
    array = _numpy(value) if hasattr(value, "shape") else np.empty(())
    if kind == "image" and array.dtype == np.uint8 and array.shape[:-2] == (3,):
        from PIL import Image

        return media.from_pil(Image.fromarray(array.transpose(1, 2, 0)), "png", compress_level=1)
    if kind == "audio" and (array.dtype, array.ndim, type(rate)) == (np.float32, 1, int):
        from shardpipe.codecs.files import audio

        return audio.encode(array, rate, "wav", 32)
    raise ValueError(f"it is neither an {kind} file nor a decoded one")


def _array(name: str, value: Any, field: Field) -> Refitted:
    if isinstance(value, list) and field.dtype:  # as tables give arrays
        given = np.array(value) if set(map(type, value)) <= {int, float, bool, list} else None
        kind = "int64" if field.dtype.startswith("uint") else field.dtype
        if given is None or (given.size and not np.can_cast(given.dtype, kind, "same_kind")):
            raise _misfit(value, field)
        with np.errstate(over="ignore"):
            value = given.astype(field.dtype)
        kept = np.isinf(value) == np.isinf(given) if value.dtype.kind == "f" else value == given
        if not kept.all():
            raise ValueError(f"{given[~kept][0]} is beyond the field's {field.dtype}")
    made = encode_sample("", {name: value})
    own, (payload,) = made.fields[name], made.members.values()
    if own.codec != "array" or field.dtype not in (None, own.dtype):
        raise _misfit(value, field)
    if field.stored and field.stored != own.stored:
        array = npy.decode(payload, own)
        if np.array_equal(narrow := array.astype(field.stored), array):
            own, payload = replace(own, stored=field.stored), npy.encode(narrow)
    own = replace(
        own, member=field.member, codec=field.codec, pad=field.pad, optional=field.optional
    )
    return Refitted(own if field.dtype else replace(own, dtype=None), payload, made.columns)


def _json(value: Any, field: Field) -> Refitted:
    if hasattr(value, "shape") and value.shape and field.shape:
        array = _numpy(value)
        if array.dtype != field.dtype or array.shape[1:] != field.shape[1:]:
            raise _misfit(value, field)
        shape = field.shape if field.shape[0] is None else array.shape
        return Refitted(replace(field, shape=shape), array.tolist())
    made = encode_sample("", {"x": value})
    if made.fields["x"].codec != "json":
        raise _misfit(value, field)
    own, plain = made.fields["x"], json.loads(made.members["json"])["x"]
    if field.dtype is None:
        return Refitted(field, plain)
    if (row := (field.shape or ())[1:]) and isinstance(plain, list):
        return _json(
            np.array(plain, field.dtype).reshape(len(plain), *(n or 0 for n in row)), field
        )
    fits = own.dtype and np.can_cast(own.dtype, field.dtype, "same_kind")
    if plain != [] and not (fits and len(own.shape or ()) == len(field.shape or ())):
        raise _misfit(value, field)
    return Refitted(
        field if None in (field.shape or ()) else replace(field, shape=own.shape), plain
    )


def _numpy(value: Any) -> Any:
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, RuntimeError) as error:
        raise ValueError(str(error)) from None


def _misfit(value: Any, field: Field) -> ValueError:
    given = getattr(value, "dtype", type(value).__name__)
    return ValueError(
        f"it is {given}, but the field holds {field.dtype or field.member.rpartition('.')[2]}"
    )
