"""Turn a dict of arrays, media, numbers, strings and bytes into a record, inferring its fields."""

import contextlib
import functools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from shardpipe.codecs.files import media, npy
from shardpipe.codecs.files.media import Media
from shardpipe.format.manifest import Field, Length
from shardpipe.format.record import SEQUENCES, Record
from shardpipe.format.tar import MAX_EXTENSION, safe_name

MAX_NESTING = 64
_MOST_CHANNELS = 64

BOOKKEEPING = frozenset({"__key__", "__index__", "__filler__", "__source__", "__url__"})
_SCALARS = {bool: "bool", int: "int64", float: "float64"}
_TEXT = Field("txt", "text", layout="list")
_PLAIN: dict[type, Field] = {
    **{kind: Field("json", "json", dtype=dtype, shape=()) for kind, dtype in _SCALARS.items()},
    str: Field("json", "json", layout="list"),
}
_MAIN_EXTENSIONS = media.AUDIO_EXTENSIONS | media.IMAGE_EXTENSIONS
_JSON = json.JSONEncoder(separators=(",", ":"))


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
            raise ValueError(f"the field name {name!r} is empty or not a string")
        try:
            name.encode()  # half of a surrogate pair fits in neither the manifest nor the index
            columns_of: Mapping[str, Any] = {}
            if name == "text" and isinstance(value, str):
                new, payload = {name: _TEXT}, value.encode()
            elif (field := _PLAIN.get(type(value))) and not (
                field.dtype == "int64" and abs(value) >> 63
            ):
                values[name], fields[name] = value, field  # as below, but quickly
                continue
            elif isinstance(value, Media | bytes | bytearray | memoryview) or media.is_pil(value):
                new, payload, columns_of = _file_fields(name, value, {*sample, *fields})
            elif hasattr(value, "__array__") and not isinstance(value, np.generic):
                field, payload = _array_field(name, value)
                new = {name: field}
            elif _is_image_list(value):
                field, payload = _image_list(name, value)
                new = {name: field}
            else:
                values[name] = _plain(value, MAX_NESTING)
                fields[name] = _json_field(values[name])
                continue
        except (ValueError, TypeError, RuntimeError) as error:  # torch raises the last two
            raise ValueError(f"its field {name!r} cannot be stored: {error}") from None
        member = next(iter(new.values())).member
        if member in members:
            raise ValueError(f"two of its fields need the member name {member!r}")
        members[member] = payload
        fields |= new
        measured |= columns_of
    if values:
        members["json"] = to_json(values)
    if not members:
        raise ValueError("it has no fields")

    # Budgets count these, so the sample's own numbers of the same names stay out of the index.
    lengths = _lengths(fields, values) | {n: v for n, v in measured.items() if n == "duration"}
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
    return Record(
        key, dict(sorted(members.items())), fields, measured | lengths | numbers | named | lengths
    )


def to_json(values: Mapping[str, Any]) -> bytes:
    """Return the `json` member of these fields."""
    return _JSON.encode(values).encode()


def natural_length(record: Record) -> Length | None:
    """Choose what `max_batch_length` counts in a dataset of records like this one."""
    for name, unit in (("input_ids", "tokens"), ("features", "frames")):
        if name in record.fields and "length" in record.columns:
            return Length("length", unit)
    usable = {name for name, value in record.columns.items() if not isinstance(value, bool | str)}
    if "duration" in usable:
        return Length("duration", "seconds")
    return Length("length", "rows") if "length" in usable else None


def _lengths(fields: Mapping[str, Field], values: Mapping[str, Any]) -> dict[str, Any]:
    shapes = {name: field.shape for name, field in fields.items() if field.shape}
    if not shapes:
        return {}
    rows = {name: shape[0] or 0 for name, shape in shapes.items()}
    lengths: dict[str, Any] = {}
    if "audio" in shapes:
        if len(shapes["audio"]) == 2 and rows["audio"] <= _MOST_CHANNELS:  # [channels, N]
            rows["audio"] = max(size or 0 for size in shapes["audio"])
        if isinstance(rate := values.get("sample_rate"), int | float) and rate > 0:
            lengths["duration"] = rows["audio"] / rate
    main = next(name for name in (*SEQUENCES, *sorted(rows)) if name in rows)
    shape, own = shapes[main], values.get("length")
    if main == "input_ids" and shape[:-1] == (1,):  # as a tokenizer returns tensors
        rows[main] = shape[1] or 0
    # The sample's own `length` stays if it equals the longest axis, or if the main field is only a
    # JSON list, an embedding or an image, whose size is probably not what `length` means.
    is_vector = len(shape) == 1 and "float" in str(fields[main].dtype)
    is_aside = main not in SEQUENCES and (
        is_vector or len(shape) > 2 or fields[main].codec == "json"
    )
    if not (type(own) in (int, float) and (is_aside or own == max(size or 0 for size in shape))):
        lengths["length"] = rows[main]
    return lengths


def array_member(name: str) -> str:
    """Return the extension of the member that holds an array field."""
    return member_for(name, "npy")


def member_for(name: str, suffix: str) -> str:
    """Return the extension of a member that holds one field in the format of this suffix."""
    # WebDataset lower-cases extensions, so a name with capitals gets a hash to stay distinct.
    stem = safe_name(name if name == name.lower() else f"{name}.", MAX_EXTENSION - 5).lower()
    return f"{stem}.{suffix}"


def _file_fields(
    name: str, value: Any, taken: Collection[str]
) -> tuple[dict[str, Field], bytes, Mapping[str, Any]]:
    """Return the fields that a file or a Pillow image gives, its bytes, and its index columns."""
    stem, _, suffix = name.rpartition(".")
    kind = media.KINDS.get(suffix)
    if media.is_pil(value):
        value = media.from_pil(value, suffix if kind == "image" else None)
        if kind != "image" or (stem or kind) in taken or not (stem or suffix in _MAIN_EXTENSIONS):
            value = media.measure("image", value)
    if isinstance(value, Media):
        columns = value.columns if name == value.kind else {}
        return {name: _media_field(name, value.kind, value.extension)}, value.data, columns
    data = bytes(value)
    if kind and name in _MAIN_EXTENSIONS and kind not in taken:
        return (
            {kind: _media_field(kind, kind, name)},
            data,
            media.measure(kind, data, whole=True).columns,
        )
    if kind and stem and stem not in taken:
        with contextlib.suppress(ValueError):
            media.measure(kind, data)
            field = _media_field(stem, kind, suffix)
            # The first release gave only the bytes, under the whole name, and measured nothing.
            return {stem: field, name: Field(field.member, "bytes", layout="list")}, data, {}
    return {name: Field(member_for(name, "bin"), "bytes", layout="list")}, data, {}


@functools.lru_cache(maxsize=256)
def _media_field(name: str, kind: str, extension: str) -> Field:
    member = extension if name == kind else member_for(name, extension)
    if kind == "audio":
        return Field(member, "audio", layout="pad")
    return Field(member, "image" if name == kind else "webdataset", "list", upright=True)


def _is_image_list(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and bool(value)
        and (media.is_pil(value[0]) or isinstance(value[0], bytes))
    )


def _image_list(name: str, images: Sequence[Any]) -> tuple[Field, bytes]:
    files = [media.from_pil(each) if media.is_pil(each) else each for each in images]
    for number, data in enumerate(files):
        try:
            media.measure("image", data if isinstance(data, bytes) else b"?")
        except ValueError:
            raise ValueError(
                f"it looks like a list of images, but entry {number} is not one"
            ) from None
    field = Field(member_for(name, "msg"), "images", "list", upright=True)
    return field, msgspec.msgpack.encode(list(map(bytes, files)))


def _array_field(name: str, value: Any) -> tuple[Field, bytes]:
    dtype = stored = None
    if hasattr(value, "detach"):  # a tensor
        value = value.detach().cpu().resolve_conj().resolve_neg()
        if str(value.dtype) == "torch.bfloat16":  # NumPy has no such type; float32 holds it exactly
            value, dtype, stored = value.float(), "bfloat16", "float32"
        value = value.numpy()
    if np.ma.is_masked(value):
        raise ValueError("its mask would be lost")
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise ValueError(f"it is an array of {array.dtype}, not of numbers")
    if array.dtype.char in "gG":
        raise ValueError(f"torch has no {array.dtype}")
    member = array_member(name)
    field = Field(
        member, "array", dtype=dtype or array.dtype.name, stored=stored, shape=array.shape
    )
    return field, npy.encode(array)


def _json_field(value: Any) -> Field:
    numbers, shape = (value, (len(value),)) if isinstance(value, list) else ([value], ())
    types = {_SCALARS.get(type(number)) for number in numbers} or {"int64"}
    dtype = "float64" if types == {"int64", "float64"} else types.pop() if len(types) == 1 else None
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
