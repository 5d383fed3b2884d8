"""Read a batch of positions, and hand it on as samples or, faster, as whole columns."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from shardpipe.dataset.decode import as_tensor, decode_fields
from shardpipe.dataset.sample import Sample
from shardpipe.dataset.store import Damage
from shardpipe.dataset.view import Part, View
from shardpipe.format import adopt, npy
from shardpipe.format.manifest import Field
from shardpipe.plan.draws import Ints

Allocate = Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]


class ArrayColumn:
    """One array field of a whole batch, still as the bytes of its members."""

    def __init__(self, payloads: list[bytes], field: Field, row: tuple[int, ...]) -> None:
        self._payloads = payloads
        self._field = field
        self._stored = npy.stored_dtype(field)
        self._row = row
        sizes = np.fromiter(map(len, payloads), np.int64, len(payloads))
        self.lengths = (sizes - npy.HEADER_BYTES) // (self._stored.itemsize * math.prod(row))

    @property
    def dtype(self) -> torch.dtype:
        """The type of the batch."""
        return torch.from_numpy(np.empty(0, self._field.dtype or self._stored)).dtype

    def tensors(self) -> list[torch.Tensor]:
        """Return each sample's array on its own."""
        return [as_tensor(npy.decode(each, self._field), self._field) for each in self._payloads]

    def padded(self, pad: float, allocate: Allocate) -> torch.Tensor:
        """Return the arrays as one, each filled up to the longest with `pad`."""
        count, longest = len(self._payloads), int(self.lengths.max())
        out = allocate((count, longest, *self._row), self._field.dtype or self._stored)
        width = longest * math.prod(self._row) * self._stored.itemsize
        if width > 8192:  # long rows: copying dominates, so copy once
            for target, payload, length in zip(out, self._payloads, self.lengths, strict=True):
                target[:length], target[length:] = npy.decode(payload, self._field), pad
            return torch.from_numpy(out)
        # Short rows: Python dominates, so have NumPy pad and join the bytes, then widen them.
        stride = npy.HEADER_BYTES + width
        joined = np.array(self._payloads, f"S{stride}")
        table = joined.view(np.uint8).reshape(count, stride)[:, npy.HEADER_BYTES :]
        out[...] = table.view(self._stored).reshape(out.shape)
        if pad:
            for target, length in zip(out, self.lengths.tolist(), strict=True):
                target[length:] = pad
        return torch.from_numpy(out)


def has_columns(view: View) -> bool:
    """Tell whether `Reading.columns` can serve this view."""

    def storage(fields: Mapping[str, Field]) -> list[tuple[Any, ...]]:
        return [
            (name, f.member, f.codec, f.dtype, f.stored, npy.row_shape(f), f.shape == ())
            for name, f in fields.items()
        ]

    fields = view.parts[0].fields
    return (
        all(storage(part.fields) == storage(fields) for part in view.parts)
        and all(
            field.codec in ("json", "text")
            or (npy.row_shape(field) is not None and field.dtype != "bfloat16")
            for field in fields.values()
        )
        and view.manifest.kind != adopt.KIND
    )  # other writers' samples may lack members


class Reading:
    """The checked bytes of some positions. `damage` holds the samples that failed."""

    def __init__(self, view: View, positions: Ints, allocate: Allocate = np.empty) -> None:
        self.damage: Damage = {}
        self._view = view
        self._count = count = len(positions)
        self._indices = view.indices(positions)
        self._keys: list[Any] = [None] * count
        self._parts: list[Any] = [None] * count
        self._rows = np.empty(count, np.int64)
        self._payloads: dict[str, list[Any]] = {}
        self._segments: NDArray[Any] | None = None
        for part, places, own in view.locate(positions):
            self._read(part, places, own, allocate)

    def _read(self, part: Part, places: Ints | slice, own: Ints, allocate: Allocate) -> None:
        store, items = part.store, part.store.manifest.items
        self._rows[places] = rows = store.rows(own)
        members = part.members
        store.load(members)
        damage: Damage = {}
        if items and (field := part.fields.get(items.field)):
            members.remove(field.member)
            if self._segments is None:
                shape = (self._count, items.length, *(npy.row_shape(field) or ()))
                self._segments = allocate(shape, npy.stored_dtype(field))
            targets = [self._segments[place] for place in np.arange(self._count)[places].tolist()]
            store.read_segments(own, targets, damage)
        _put(self._keys, places, store.columns.keys(rows))
        _put(self._parts, places, [part] * len(rows))
        for member in members:
            column = self._payloads.setdefault(member, [None] * self._count)
            _put(column, places, store.read(rows, member, damage))
        for place, error in damage.items():
            self.damage[int(np.arange(self._count)[places][place])] = error

    def split(self, sizes: list[int]) -> Iterator["Reading"]:
        """Yield readings of consecutive runs of the positions."""
        for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
            run, part = slice(start, stop), object.__new__(Reading)
            part._view, part._count = self._view, stop - start
            part.damage = {
                n - start: error for n, error in self.damage.items() if start <= n < stop
            }
            part._indices, part._keys = self._indices[run], self._keys[run]
            part._parts, part._rows = self._parts[run], self._rows[run]
            part._payloads = {member: each[run] for member, each in self._payloads.items()}
            part._segments = None if self._segments is None else self._segments[run]
            yield part

    def sample(self, place: int) -> Sample | None:
        """Decode one sample; None if it is damaged."""
        if place in self.damage:
            return None
        part: Part = self._parts[place]
        sample = Sample(__key__=self._keys[place], __index__=int(self._indices[place]))
        sample.batching = self._view.batching
        if part.source is not None:
            sample["__source__"] = part.source
        fields, items = part.fields, part.store.manifest.items
        if items and self._segments is not None and items.field in fields:
            sample[items.field] = as_tensor(self._segments[place], fields[items.field])
            fields = {name: field for name, field in fields.items() if name != items.field}
        try:
            decode_fields(fields, lambda member: self._payloads[member][place], sample)
        except ValueError as error:
            self.damage[place] = part.store.damaged(int(self._rows[place]), str(error))
            return None
        return sample

    def columns(self) -> dict[str, Any] | None:
        """Return each field for the whole batch, or None if any sample is damaged.

        A field is a list of values, a stacked tensor or an `ArrayColumn`.
        """
        if self.damage:
            return None
        part: Part = self._parts[0]
        columns: dict[str, Any] = {
            "__key__": self._keys,
            "__index__": torch.from_numpy(self._indices),
        }
        if part.source is not None:
            columns["__source__"] = [each.source for each in self._parts]
        items, small = part.store.manifest.items, {}
        for name, field in part.fields.items():
            if items and name == items.field and self._segments is not None:
                columns[name] = as_tensor(self._segments, field)
            elif (row := npy.row_shape(field)) is not None:
                columns[name] = ArrayColumn(self._payloads[field.member], field, row)
            else:
                columns[name], small[name] = [], field
        values: dict[str, Any] = {}
        for place in range(self._count if small else 0):
            try:
                decode_fields(small, lambda member: self._payloads[member][place], values)  # noqa: B023
            except ValueError:
                return None
            for name in small:
                columns[name].append(values[name])
        return columns


def _put(target: list[Any], places: Ints | slice, values: list[Any]) -> None:
    if isinstance(places, slice):
        target[places] = values
    else:
        for place, value in zip(places.tolist(), values, strict=True):
            target[place] = value
