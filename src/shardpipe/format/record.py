"""A sample as it goes into a shard, and the schema that many of them add up to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import replace

from shardpipe.codecs.files import npy
from shardpipe.format.manifest import Field, is_dense
from shardpipe.format.tar import packed_size

#: Names that mean a sequence even where every sample happens to be equally long.
SEQUENCES = ("input_ids", "features", "audio")


@dataclass(slots=True)
class Record:
    """One encoded sample."""

    key: str
    members: Mapping[str, bytes]  # by extension
    fields: Mapping[str, Field]  # share one object among records where you can: it is faster
    columns: Mapping[str, Any] = field(default_factory=dict)  # for the index

    @property
    def size(self) -> int:
        """The bytes that it takes in a shard."""
        return stored_size(self.fields, map(len, self.members.values()), npy.HEADER_BYTES)


def stored_size(fields: Mapping[str, Field], sizes: Iterable[int], header_bytes: int = 0) -> int:
    """Estimate the bytes that a sample with members of these sizes takes in a shard.

    A dense document is stored without the `header_bytes` that `sizes` include, and with four bytes
    for its length. The estimate decides where shards end, so changing it changes stored bytes.
    """
    return sum(sizes) - header_bytes + 4 if is_dense(fields) else packed_size(*sizes)


def merge_fields(known: Mapping[str, Field], new: Mapping[str, Field]) -> dict[str, Field]:
    """Return fields that describe both, or raise ValueError with how `new` differs."""
    if missing := [name for name in known if name not in new and not known[name].partial]:
        raise ValueError(f"it lacks {_names(missing)}, which earlier samples have")
    if extra := [name for name in new if name not in known and not new[name].partial]:
        raise ValueError(f"it has {_names(extra)}, which earlier samples lack")
    every = {**known, **new}
    return {name: merge_field(name, known.get(name, each), each) for name, each in every.items()}


def merge_field(name: str, known: Field, new: Field) -> Field:
    """Return a field that describes both, or raise ValueError with how `new` differs."""
    if known == new:
        return known
    known = replace(known, adjusted=known.adjusted or new.adjusted)
    if known.swap != new.swap:
        raise ValueError(f"its field {name!r} has other left and right keypoints")
    if known.codec == new.codec == "json":
        partial = known.partial or new.partial
        return replace(_merge_json(known, new), partial=partial, swap=known.swap)
    if known.codec == new.codec == "array" and known.dtype == new.dtype:
        types = [np.dtype(each.stored or each.dtype) for each in (known, new)]
        if types[0] != types[1] or new.mixed:
            known = replace(known, stored=np.promote_types(*types).name, mixed=True)
    if _type(known) != _type(new):
        raise ValueError(f"its field {name!r} is {_type(new)}, but earlier it is {_type(known)}")
    if known.shape is new.shape is None and known.layout == new.layout:
        return replace(known, partial=known.partial or new.partial)
    return replace(_merge_shapes(known, new), partial=known.partial or new.partial)


def _merge_json(known: Field, new: Field) -> Field:
    """Widen the type. The stored text is the same whichever wins."""
    types = {each.dtype for each in (known, new) if each.shape != (0,)}  # [] fits any type
    dtype = "float64" if types == {"int64", "float64"} else types.pop() if len(types) == 1 else None
    if dtype is None or len(known.shape or ()) != len(new.shape or ()):
        return Field(known.member, "json", layout="list")
    return replace(_merge_shapes(known, new), dtype=dtype)


def _merge_shapes(known: Field, new: Field) -> Field:
    if known.shape is None or new.shape is None or len(known.shape) != len(new.shape):
        return replace(known, shape=None, layout="list")
    shape = tuple(a if a == b else None for a, b in zip(known.shape, new.shape, strict=True))
    layouts = {known.layout, new.layout}
    if None in shape[1:] or "list" in layouts:
        return replace(known, shape=shape, layout="list")
    return replace(known, shape=shape, layout="pad" if None in shape else known.layout)


def _type(field: Field) -> str:
    if field.codec == "array":
        return f"an array of {field.dtype}"
    return {"json": "a JSON value", "text": "a string"}.get(field.codec, field.codec)


def _names(names: list[str]) -> str:
    return f"the field{'s' if len(names) > 1 else ''} {', '.join(map(repr, names))}"
