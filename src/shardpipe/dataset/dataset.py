"""`Dataset`: random access to samples, and views of them."""

import copy
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardpipe.dataset.view import View
from shardpipe.errors import UsageError
from shardpipe.format import index

_READ_AT_ONCE = 16


class Dataset:
    """Samples in shards, as `open` returns them. It also serves as a map-style dataset."""

    def __init__(self, view: View) -> None:
        self._view = view

    def __len__(self) -> int:
        return self._view.size

    def __repr__(self) -> str:
        parts = self._view.parts
        more = f" and {len(parts) - 1} more" if len(parts) > 1 else ""
        fields = ", ".join(self._view.batching)
        return f"<Dataset of {len(self):,} samples ({fields}) in {parts[0].store.folder}{more}>"

    def __getstate__(self) -> dict[str, Any]:
        return {"_view": self._view}

    def __getitem__(self, position: int) -> dict[str, Any]:
        return self.__getitems__([position])[0]

    def __getitems__(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        from shardpipe.dataset.reading import Reading  # imports torch

        if not len(positions):
            return []
        reading = Reading(self._view, np.array([self._position(each) for each in positions]))
        samples = [reading.sample(place) for place in range(len(positions))]
        if reading.damage:
            raise reading.damage[min(reading.damage)]
        return [sample for sample in samples if sample is not None]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for start in range(0, len(self), _READ_AT_ONCE):
            yield from self.__getitems__(range(start, min(start + _READ_AT_ONCE, len(self))))

    def get(self, key: str) -> dict[str, Any]:
        """Return the first sample with this key, or raise KeyError."""
        import pyarrow.compute as pc

        position = pc.index(self.index["key"], str(key)).as_py()
        if position < 0:
            raise KeyError(key)
        return self[position]

    @functools.cached_property
    def index(self) -> pa.Table:
        """An Arrow table of `key` and the metadata columns, with a row per sample."""
        return self._view.table()

    @property
    def info(self) -> dict[str, Any]:
        """What the manifest knows of the whole dataset: classes, tokenizer and the like."""
        return copy.deepcopy(self._view.manifest.info)

    def where(self, condition: Any) -> "Dataset":
        """Keep the samples for which an Arrow expression on `index`, or a mask, is true."""
        import pyarrow.compute as pc

        if isinstance(condition, pc.Expression):
            table = self.index
            try:
                kept = table.append_column("_position", pa.array(np.arange(len(self)))).filter(
                    condition
                )
            except (pa.ArrowException, TypeError) as error:
                raise UsageError(
                    f"The filter {condition} does not fit the index: "
                    f"{str(error).splitlines()[0].split(' in key:')[0]}. {self._columns()}"
                ) from None
            return Dataset(self._view.take(np.sort(index.to_numpy(kept["_position"], missing=0))))
        if isinstance(condition, pa.Array | pa.ChunkedArray) and condition.type == pa.bool_():
            condition = condition.fill_null(False)
        mask = np.asarray(condition)
        if mask.shape != (len(self),) or (mask.size and mask.dtype != bool):
            raise UsageError(
                f"where() takes an expression such as pyarrow.compute.field('duration') < 10, or "
                f"{len(self):,} booleans; it got a {type(condition).__name__} of {mask.dtype} with "
                f"shape {mask.shape}. For positions, use take()."
            )
        return Dataset(self._view.take(np.flatnonzero(mask)))

    def sort_by(self, column: str, *, descending: bool = False) -> "Dataset":
        """Order the samples by a column of `index`. Equal ones keep their order."""
        import pyarrow.compute as pc

        if column not in self.index.column_names:
            raise UsageError(f"There is no column {column!r} to sort by. {self._columns()}")
        order = pc.sort_indices(self.index, [(column, "descending" if descending else "ascending")])
        return Dataset(self._view.take(np.from_dlpack(order).astype(np.int64)))

    def take(self, positions: Iterable[int]) -> "Dataset":
        """Keep the samples at these positions, in this order. Repeats are allowed."""
        listed = list(positions) if isinstance(positions, Iterator | set) else positions
        array = np.asarray(listed)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise UsageError(
                "take() needs a list of positions, such as range(100). For a mask, use where()."
            )
        array = array.astype(np.int64)
        outside = array[(array < -len(self)) | (array >= len(self))]
        if outside.size:
            raise UsageError(
                f"take() got position {outside[0]}, but there are {len(self):,} samples."
            )
        return Dataset(self._view.take(np.where(array < 0, array + len(self), array)))

    def select_fields(self, names: Iterable[str]) -> "Dataset":
        """Read only these fields. This is also how optional fields are asked for."""
        wanted = {names} if isinstance(names, str) else set(names)
        known = {
            name: field for p in self._view.parts for name, field in p.store.manifest.fields.items()
        }
        implied = {"__key__", "__index__", "__filler__"}
        if any(name in wanted and field.codec == "audio" for name, field in known.items()):
            implied.add("sample_rate")
        if unknown := sorted(wanted - implied - set(known)):
            raise UsageError(f"There is no field {unknown[0]!r}. The fields are {list(known)}.")
        parts = [
            part._replace(
                fields={n: f for n, f in part.store.manifest.fields.items() if n in wanted}
            )
            for part in self._view.parts
        ]
        return Dataset(View(parts, self._view.positions))

    def _position(self, position: int) -> int:
        if isinstance(position, str | slice):
            raise TypeError("A dataset is indexed by position. Use .get(key) or .take(positions).")
        position = operator.index(position)
        if not -len(self) <= position < len(self):
            raise IndexError(f"There is no position {position} among {len(self):,} samples.")
        return position % len(self)

    def _columns(self) -> str:
        described = (f"{each.name} ({each.type})" for each in self.index.schema)
        return f"The columns are {', '.join(described)}."


def view_of(data: Dataset) -> View:
    """Return what a dataset reads, for the packages above this one."""
    if not isinstance(data, Dataset):
        raise UsageError(f"Expected a dataset from shardpipe.open(), not a {type(data).__name__}.")
    return data._view
