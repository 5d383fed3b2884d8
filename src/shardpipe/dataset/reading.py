"""Read the positions of some batches, and hand them on as samples or, faster, as whole columns."""

import functools
import math
from collections.abc import Callable, Mapping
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
    """One array field of a whole reading, still as the bytes of its members."""

    def __init__(
        self, payloads: list[bytes], sizes: Ints, field: Field, row: tuple[int, ...]
    ) -> None:
        self._payloads = payloads
        self._field = field
        self._stored = npy.stored_dtype(field)
        self._dtype = np.dtype(field.dtype or self._stored)
        self._row = row
        self._row_size = math.prod(row)
        self.lengths = (sizes - npy.HEADER_BYTES) // (self._stored.itemsize * self._row_size)

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """The type of a batch."""
        return torch.from_numpy(np.empty(0, self._dtype)).dtype

    def __getitem__(self, run: slice) -> list[torch.Tensor]:
        """Return each of these samples' arrays on its own."""
        field = self._field
        return [as_tensor(npy.decode(each, field), field) for each in self._payloads[run]]

    def padded(self, run: slice, pad: float, allocate: Allocate) -> NDArray[Any]:
        """Return these samples' arrays as one, each filled up to the longest with `pad`."""
        payloads, lengths = self._payloads[run], self.lengths[run]
        count, longest = len(payloads), int(lengths[lengths.argmax()])
        out = allocate((count, longest, *self._row), self._dtype)
        values, itemsize = longest * self._row_size, self._stored.itemsize
        if values * itemsize > 8192:  # long rows: copying dominates, so copy once
            for target, payload, length in zip(out, payloads, lengths, strict=True):
                target[:length], target[length:] = npy.decode(payload, self._field), pad
        elif values:
            # Short rows: Python dominates, so have NumPy pad and join the bytes, then widen them.
            stride = npy.HEADER_BYTES + values * itemsize
            joined = np.array(payloads, f"S{stride}")
            out.reshape(count, values)[...] = np.ndarray(
                (count, values), self._stored, joined, npy.HEADER_BYTES, (stride, itemsize)
            )
            if pad:
                for target, length in zip(out, lengths.tolist(), strict=True):
                    target[length:] = pad
        return out


class SegmentColumn:
    """The segments of a whole reading. Each batch gets a tensor of its own, never a view of one."""

    def __init__(self, segments: NDArray[Any], field: Field) -> None:
        self._segments = segments
        self._field = field

    def __getitem__(self, run: slice) -> torch.Tensor:
        return as_tensor(self._segments[run], self._field)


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
        self._keys: list[Any] = []
        self._parts: list[Any] = []
        self._rows = np.empty(count, np.int64)
        self._payloads: dict[str, list[Any]] = {}
        self._sizes: dict[str, Ints] = {}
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
            memory, size = self._segments.data.cast("B"), self._segments[0].nbytes
            starts = np.arange(0, len(memory), size)[places].tolist()
            store.read_segments(own, [memory[start : start + size] for start in starts], damage)
        self._keys = self._put(self._keys, places, store.columns.keys(rows))
        self._parts = self._put(self._parts, places, [part] * len(rows))
        for member in members:
            if member not in self._sizes:
                self._sizes[member] = np.empty(self._count, np.int64)
            payloads, self._sizes[member][places] = store.read(rows, member, damage)
            self._payloads[member] = self._put(self._payloads.get(member), places, payloads)
        for place, error in damage.items():
            self.damage[int(np.arange(self._count)[places][place])] = error

    def _put(self, column: list[Any] | None, places: Ints | slice, values: list[Any]) -> list[Any]:
        if isinstance(places, slice):
            return values
        column = column or [None] * self._count
        for place, value in zip(places.tolist(), values, strict=True):
            column[place] = value
        return column

    def damage_in(self, start: int, stop: int) -> list[str]:
        """Describe the samples among these that are known to be damaged."""
        return [str(self.damage[place]) for place in range(start, stop) if place in self.damage]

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
        """Return each field for all positions, or None if any sample is damaged.

        A field is a list of values, an array of numbers, an `ArrayColumn` or a `SegmentColumn`.
        """
        if self.damage:
            return None
        part: Part = self._parts[0]
        columns: dict[str, Any] = {"__key__": self._keys, "__index__": self._indices}
        if part.source is not None:
            columns["__source__"] = [each.source for each in self._parts]
        items, small = part.store.manifest.items, {}
        for name, field in part.fields.items():
            if items and name == items.field and self._segments is not None:
                columns[name] = SegmentColumn(self._segments, field)
            elif (row := npy.row_shape(field)) is not None:
                member = field.member
                columns[name] = ArrayColumn(self._payloads[member], self._sizes[member], field, row)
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
