"""Encode the new values of one sample. Scalars go into index columns, and the rest into members."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import xxhash
from msgspec.structs import replace

from shardpipe.codecs.files import media
from shardpipe.errors import DataError
from shardpipe.format import columns, pictures
from shardpipe.format.encode import BOOKKEEPING, encode_sample, to_json
from shardpipe.format.manifest import Field
from shardpipe.format.record import SEQUENCES, Record
from shardpipe.format.refit import refit
from shardpipe.writing.patch import MEASURED, VALUE, own_member
from shardpipe.writing.source import Piece, encoded_piece

if TYPE_CHECKING:
    from shardpipe.writing.transform import Given

#: The column with the row that a transform was given.
ROW = "_row"

#: The least that a sample counts toward a shard's size, so that shards without members fill up too.
_LEAST_BYTES = 256


def is_single(kind: pa.DataType) -> bool:
    """Tell whether a column of `keyed.load` has a number, a string or a truth value in each row."""
    return kind in (pa.large_string(), pa.int64(), pa.float64(), pa.bool_(), pa.null())


def piece_of(row: Any, known: Mapping[str, Field]) -> Piece:
    """Make a piece of one of `update`'s dicts."""
    if not isinstance(row, Mapping) or row.get("__key__") is None:
        raise DataError(f"update() needs dicts with '__key__', but got {row!r:.80}. Add the key.")
    try:
        record = _record(str(row["__key__"]), row, known)
    except ValueError as error:
        raise DataError(
            f"Cannot update sample {row['__key__']!r}: {error}. Nothing was changed."
        ) from None
    piece = encoded_piece(record)
    stamp = xxhash.xxh3_128_hexdigest(f"{piece.stamp} {record.columns!r}".encode())
    return Piece(max(piece.size, _LEAST_BYTES), stamp, piece.payload)


def changed_by_transform(
    known: Mapping[str, Field], result: Mapping[str, Any], given: "Given"
) -> Record:
    """Make the record of what a transform has added to a sample or changed in it."""
    changed = {
        name: value for name, value in result.items() if not given.is_untouched(name, result)
    }
    for name in [name for name in changed if name in known and known[name].codec == "audio"]:
        rate = media.rate_key(name)
        changed[rate] = result.get(rate, given.sample.get(rate))
    record = _record(given.record.key, changed, known)
    record.columns = {**record.columns, ROW: given.position}
    return record


def _record(key: str, values: Mapping[str, Any], known: Mapping[str, Field]) -> Record:
    members: dict[str, bytes] = {}
    fields: dict[str, Field] = {}
    cells: dict[str, Any] = {}
    rates = {media.rate_key(name) for name, field in known.items() if field.codec == "audio"}
    for name, value in values.items():
        if value is None or name in BOOKKEEPING or name in rates:
            continue
        if not isinstance(name, str) or name[:1] in ("", "_") or name == "key":
            raise ValueError(f"the name {name!r} is reserved")
        if getattr(value, "shape", None) == () or isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, str | int | float):
            cells[VALUE + name] = value
            continue
        if name not in known and media.KINDS.get(name) in known:  # such as `jpg` for `image`
            name = media.KINDS[name]
        made = _member(name, value, known.get(name), values.get(media.rate_key(name)))
        if members.keys() & made.members:
            raise ValueError(
                f"{name!r} shares its member with another of the fields. Give only one"
            )
        members |= made.members
        for each, field in made.fields.items():
            fields[each] = replace(pictures.inherited(field, known), partial=True)
        if name in (*SEQUENCES, "image") and name in known:
            cells |= {each: made.columns[each] for each in MEASURED if each in made.columns}
        if name == "boxes" and name in known:
            cells["num_boxes"] = len(value)
    return Record(key, dict(sorted(members.items())), fields, cells)


def _member(name: str, value: Any, known: Field | None, rate: Any) -> Record:
    if known is None:
        made = encode_sample("", {name: value})
        if "json" not in made.members:
            return made
        field = replace(made.fields[name], member=own_member(name, made.fields[name]))
        return Record("", {field.member: made.members["json"]}, {name: field})
    try:
        if known.codec == columns.CODEC:
            raise ValueError("the field holds single values")
        field, payload, measured = refit(name, value, known, rate)
    except ValueError as error:
        raise ValueError(f"its new {name!r} does not fit: {error}") from None
    field = replace(field, member=own_member(name, field))
    data = to_json({name: payload}) if field.codec == "json" else payload
    return Record("", {field.member: data}, {name: field}, measured)
