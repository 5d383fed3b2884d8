"""Turn a dict of arrays, numbers, strings and bytes into a record, inferring its fields."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from shardpipe.format import image, npy
from shardpipe.format.manifest import Field, Length
from shardpipe.format.record import SEQUENCES, Record
from shardpipe.format.tar import MAX_EXTENSION, safe_name

AUDIO_EXTENSIONS = frozenset({"flac", "wav", "ogg", "opus", "mp3"})
IMAGE_EXTENSIONS = frozenset({"jpg", "jpeg", "png", "webp"})
MAX_NESTING = 64

BOOKKEEPING = frozenset({"__key__", "__index__", "__filler__", "__source__", "__url__"})
_SCALARS = {bool: "bool", int: "int64", float: "float64"}
_TEXT = Field("txt", "text", layout="list")


def encode_sample(key: str, sample: Mapping[str, Any], columns: Collection[str] = ()) -> Record:
    """Encode a sample, or raise ValueError with the field that cannot be stored.

    Numbers, and the fields named in `columns`, are also put in the index.
    """
    members: dict[str, bytes] = {}
    fields: dict[str, Field] = {}
    values: dict[str, Any] = {}
    measured: dict[str, Any] = {}
    for name, value in sample.items():
        if name in BOOKKEEPING:
            continue
        if not isinstance(name, str) or not name:
            raise ValueError(f"the field name {name!r} is not a string with a letter in it")
        try:
            name.encode()  # half of a surrogate pair fits in neither the manifest nor the index
            if name == "text" and isinstance(value, str):
                field, payload = _TEXT, value.encode()
            elif isinstance(value, bytes | bytearray | memoryview):
                payload = bytes(value)
                name, field = _bytes_field(name, payload, measured, {*sample, *fields})
            elif hasattr(value, "__array__") and not isinstance(value, np.generic):
                field, payload = _array_field(name, value)
            else:
                values[name] = _plain(value, MAX_NESTING)
                fields[name] = _json_field(values[name])
                continue
        except ValueError as error:
            raise ValueError(f"its field {name!r} cannot be stored: {error}") from None
        if field.member in members:
            raise ValueError(f"two of its fields need the member name {field.member!r}")
        members[field.member], fields[name] = payload, field
    if values:
        members["json"] = json.dumps(values, separators=(",", ":")).encode()
    if not members:
        raise ValueError("it has no fields")

    measured |= _lengths(fields, values)
    for name in SEQUENCES:
        if name in fields and (shape := fields[name].shape):
            fields[name] = replace(fields[name], layout="pad", shape=(None, *shape[1:]))
    numbers = {
        name: value
        for name, value in values.items()
        if fields[name].shape == () and name != "key" and not name.startswith("_")
    }
    for name in columns:
        if name not in values and fields.get(name) != _TEXT:
            raise ValueError(f"it has no number or string {name!r} to put in the index")
    named = {name: values.get(name, sample[name]) for name in columns}
    return Record(key, dict(sorted(members.items())), fields, measured | numbers | named)


def natural_length(record: Record) -> Length | None:
    """Choose what `max_batch_length` counts in a dataset of records like this one."""
    for name, unit in (("input_ids", "tokens"), ("features", "frames")):
        if name in record.fields and "length" in record.columns:
            return Length("length", unit)
    if "duration" in record.columns:
        return Length("duration", "seconds")
    return Length("length", "rows") if "length" in record.columns else None


def _lengths(fields: Mapping[str, Field], values: Mapping[str, Any]) -> dict[str, Any]:
    rows = {name: field.shape[0] for name, field in fields.items() if field.shape}
    lengths: dict[str, Any] = {}
    rate = values.get("sample_rate")
    if rows.get("audio") is not None and isinstance(rate, int) and rate > 0:
        lengths["duration"] = (rows["audio"] or 0) / rate
    if main := next((name for name in (*SEQUENCES, *sorted(rows)) if name in rows), None):
        lengths["length"] = rows[main]
    return lengths


def array_member(name: str) -> str:
    """Return the extension of the member that holds an array field."""
    return _extension(name, "npy")


def _extension(name: str, suffix: str) -> str:
    # WebDataset lower-cases extensions, so a name with capitals gets a hash to stay distinct.
    stem = safe_name(name if name == name.lower() else f"{name}.", MAX_EXTENSION - 5).lower()
    return f"{stem}.{suffix}"


def audio_duration(data: bytes) -> float:
    """Return a recording's seconds."""
    from shardpipe.format import audio  # its libraries would delay a first batch of other data

    return audio.read_header(data).duration


def _bytes_field(
    name: str, payload: bytes, measured: dict[str, Any], taken: Collection[str]
) -> tuple[str, Field]:
    """Bytes under the name of a media format are that format; others stay bytes."""
    if name in AUDIO_EXTENSIONS and "audio" not in taken:
        measured["duration"] = audio_duration(payload)
        return "audio", Field(name, "audio", layout="pad")
    if name in IMAGE_EXTENSIONS and "image" not in taken:
        measured["width"], measured["height"] = image.read_size(payload)
        return "image", Field(name, "image", layout="list")
    return name, Field(_extension(name, "bin"), "bytes", layout="list")


def _array_field(name: str, value: Any) -> tuple[Field, bytes]:
    dtype = stored = None
    if hasattr(value, "detach"):  # a tensor
        value = value.detach().cpu().resolve_conj()
        if str(value.dtype) == "torch.bfloat16":  # NumPy has no such type; float32 holds it exactly
            value, dtype, stored = value.float(), "bfloat16", "float32"
        value = value.numpy()
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise ValueError(f"it is an array of {array.dtype}, not of numbers")
    member = array_member(name)
    field = Field(
        member, "array", dtype=dtype or array.dtype.name, stored=stored, shape=array.shape
    )
    return field, npy.encode(array)


def _json_field(value: Any) -> Field:
    numbers, shape = (value, (len(value),)) if isinstance(value, list) else ([value], ())
    types = {_SCALARS.get(type(number)) for number in numbers} or {"int64"}
    dtype = "float64" if types == {"int64", "float64"} else types.pop() if len(types) == 1 else None
    if dtype is None or (dtype == "int64" and any(abs(number) >> 63 for number in numbers)):
        return Field("json", "json", layout="list")
    return Field("json", "json", dtype=dtype, shape=shape)


def _plain(value: Any, depth: int) -> Any:
    """Return the value in JSON's types, refusing what would not come back the same."""
    if depth < 0:
        raise ValueError(f"it is nested deeper than the limit of {MAX_NESTING}")
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_plain(each, depth - 1) for each in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(each, depth - 1) for key, each in value.items()}
    raise ValueError(
        f"it holds a {type(value).__name__}, and only arrays, bytes, numbers, strings, and lists "
        "and string-keyed dicts of the last two are supported"
    )
