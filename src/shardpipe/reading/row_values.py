"""The fields of some packed rows, which become arrays only when a batch or a row is asked for."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.plan.draws import Ints


class TypedChunks(NamedTuple):
    """Runs of one field's values, of one type."""

    fragments: Ints  # that each belongs to
    data: list[Any]
    dtype: np.dtype[Any]


def take(data: list[Any], places: Ints) -> list[Any]:
    return list(map(data.__getitem__, places.tolist()))


class Values:
    """One field of some rows. A few are joined at a time, which keeps them in the CPU's cache."""

    def __init__(
        self, chunks: list[TypedChunks], rows: Ints, dtype: np.dtype[Any], shape: tuple[int, ...]
    ) -> None:
        self._dtype, self._shape = dtype, shape
        self._data: list[Any] = []
        for each in chunks:
            if each.dtype == dtype:
                self._data += each.data
            else:
                self._data += (np.frombuffer(part, each.dtype).astype(dtype) for part in each.data)
        fragments = np.concatenate([each.fragments for each in chunks])
        if len(chunks) > 1:  # within one fragment, they keep the order given
            self._data = take(self._data, fragments.argsort(kind="stable"))
        self._edges = [0, *np.bincount(rows[fragments]).cumsum().tolist()]

    def __getitem__(self, rows: int | slice) -> NDArray[Any]:
        start, stop = (rows.start, rows.stop) if isinstance(rows, slice) else (rows, rows + 1)
        data = b"".join(self._data[self._edges[start] : self._edges[stop]])
        shape = (stop - start, *self._shape) if isinstance(rows, slice) else self._shape
        return np.ndarray(shape, self._dtype, data)


class Positions:
    """The positions in some rows, which runs of these lengths fill."""

    def __init__(self, counts: Ints, length: int) -> None:
        self._counts, self._places = counts, np.arange(length, dtype=np.min_scalar_type(length))
        starts = (counts.cumsum() - counts) % length
        self._starts = starts.astype(self._places.dtype)
        self._edges = [*np.flatnonzero(starts == 0).tolist(), len(counts)]

    def __getitem__(self, rows: int | slice) -> NDArray[Any]:
        start, stop = (rows.start, rows.stop) if isinstance(rows, slice) else (rows, rows + 1)
        runs = slice(self._edges[start], self._edges[stop])
        positions: NDArray[Any] = self._starts[runs].repeat(self._counts[runs])
        positions = positions.reshape(stop - start, -1)
        np.subtract(self._places, positions, out=positions)
        return positions if isinstance(rows, slice) else positions.reshape(-1)
