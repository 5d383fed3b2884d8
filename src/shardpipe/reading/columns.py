"""Index columns in memory: flat arrays, loaded on demand and shared with worker processes."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from shardpipe import system
from shardpipe.format import index
from shardpipe.format.parts import StoredTable
from shardpipe.plan.draws import Ints
from shardpipe.reading import node
from shardpipe.reading.node import Placement

#: A column of strings is held in two arrays, whose names have these suffixes.
_BYTES, _EDGES = "/bytes", "/edges"
_SHARED_ROWS = 1 << 20  # from this many rows on, the ranks on a node share one copy


class Table(Protocol):
    """Where columns come from."""

    rows: int

    @property
    def schema(self) -> pa.Schema: ...

    def scan(self, columns: Sequence[str]) -> Iterator[pa.Table]: ...


class Excerpt:
    """Some rows of a stored table, in ascending order."""

    def __init__(self, table: StoredTable, rows: Ints) -> None:
        self.rows, self.schema = len(rows), table.schema
        self.scan = functools.partial(table.scan_rows, rows)


class Columns:
    """The loaded columns of one table. Whole numbers take the narrowest type that holds them."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._arrays: dict[str, NDArray[Any]] = {}
        self._values: dict[str, pa.Array] = {}
        self._shared: tuple[_Memory, Placement] | None = None

    def __getitem__(self, name: str) -> NDArray[Any]:
        """Return a column of numbers. A null is -1 among whole numbers, else NaN."""
        if name not in self._arrays:
            self.load([name])
        return self._arrays[name]

    def strings(self, name: str) -> tuple[NDArray[np.uint8], Ints]:
        """Return the bytes of the keys or of pages, and where each row's begin and end."""
        self.load([name])
        return self._arrays[name + _BYTES], self._arrays[name + _EDGES]

    def keys(self, rows: Ints) -> list[str]:
        """Return the keys of some rows."""
        data, edges = self.strings("key")
        starts = edges[rows].astype(np.int64)
        sizes = edges[1:][rows] - starts + 1
        ends = sizes.cumsum()
        # Gathered and decoded at once, with a byte that UTF-8 never has after each key.
        joined = data.take(
            np.repeat(starts - ends + sizes, sizes) + np.arange(ends[-1]), mode="clip"
        )
        joined[ends - 1] = 0xFF
        keys: list[str] = joined.tobytes().decode(errors="surrogateescape").split("\udcff")
        return keys[:-1]

    def values(self, name: str) -> pa.Array:
        """Return a column of any type."""
        if name not in self._values:
            column = pa.concat_tables(self.table.scan([name]))[name]
            wide = column.cast(pa.large_string()) if pa.types.is_string(column.type) else column
            self._values[name] = wide.combine_chunks()
        return self._values[name]

    def load(self, names: Iterable[str]) -> None:
        """Read the columns that are not in memory yet, in one pass."""
        wanted = [n for n in names if n not in self._arrays and n + _BYTES not in self._arrays]
        if wanted:
            table, read = self.table, functools.partial(self._read, wanted)
            if (
                isinstance(table, StoredTable)
                and table.rows >= _SHARED_ROWS
                and system.ranks_on_node() > 1
            ):
                key = xxhash.xxh3_64_hexdigest(repr([table.identity, sorted(wanted)]).encode())
                read = functools.partial(node.shared, key, read)
            self._arrays = self._arrays | read()
            self._shared = None
            pa.default_memory_pool().release_unused()

    def unshared(self) -> dict[str, NDArray[Any]]:
        """Return the loaded arrays, unless they are in shared memory already."""
        return self._arrays if self._shared is None else {}

    def move_to(self, memory: "_Memory", placement: Placement) -> None:
        """Keep the loaded arrays in shared memory from now on."""
        for name, array in memory.arrays(placement).items():
            array[:] = self._arrays[name]
            self._arrays[name] = array
        self._shared = memory, placement

    def _read(self, wanted: list[str]) -> dict[str, NDArray[Any]]:
        arrays: dict[str, NDArray[Any]] = {}
        strings: dict[str, tuple[bytearray, list[Ints]]] = {
            name: (bytearray(), []) for name in wanted if name == "key" or index.is_pages(name)
        }
        start = 0
        for part in self.table.scan(wanted):
            if self.table.rows and not part.num_rows:
                continue  # it would widen the types
            for name in wanted:
                if name in strings:
                    sizes, data = index.string_buffers(part[name])
                    strings[name][0].extend(data.data)
                    strings[name][1].append(_narrow(sizes))
                    continue
                values = _numbers(part[name])
                array = arrays.get(name)
                if array is None:
                    array = np.empty(self.table.rows, values.dtype)
                arrays[name] = array.astype(np.promote_types(array.dtype, values.dtype), copy=False)
                arrays[name][start : start + len(values)] = values
            start += part.num_rows
        for name, (joined, each_size) in strings.items():
            edges = np.zeros(start + 1, np.uint32 if len(joined) < 1 << 32 else np.int64)
            np.concatenate(each_size, out=edges[1:], casting="unsafe")
            arrays[name + _EDGES] = edges.cumsum(dtype=edges.dtype, out=edges)
            arrays[name + _BYTES] = np.frombuffer(joined or bytes(8), np.uint8)
        return arrays

    def __getstate__(self) -> tuple[Table, "tuple[_Memory, Placement] | None"]:
        """A spawned worker maps what is shared; any other copy loads its own when it needs to."""
        return self.table, self._shared if system.is_spawning() else None

    def __setstate__(self, state: tuple[Table, "tuple[_Memory, Placement] | None"]) -> None:
        self.table, self._shared = state
        self._values = {}
        self._arrays = self._shared[0].arrays(self._shared[1]) if self._shared else {}


def share(tables: Iterable[Columns]) -> None:
    """Move loaded columns to where spawned workers can map them.

    One file serves them all, since a new process can be handed only so many descriptors.
    """
    placements: dict[Columns, Placement] = {}
    size = 0
    for columns in dict.fromkeys(tables):
        if arrays := columns.unshared():
            placements[columns], size = node.place(arrays, size)
    if not 0 < size <= system.largest_file():  # if it is too large, each worker loads its own
        return
    memory = _Memory(system.SharedFile(size))
    for columns, placement in placements.items():
        columns.move_to(memory, placement)


class _Memory:
    """A shared file that each process maps once."""

    def __init__(self, file: system.SharedFile) -> None:
        self._file = file
        self._mapping = file.map(0, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Memory, (self._file,)

    def arrays(self, placement: Placement) -> dict[str, NDArray[Any]]:
        return node.arrays_in(self._mapping, placement)


def _numbers(column: pa.ChunkedArray) -> NDArray[Any]:
    if pa.types.is_floating(column.type):
        return index.to_numpy(column, missing=float("nan"))
    if pa.types.is_uint64(column.type):
        return index.to_numpy(column, missing=0)
    if not pa.types.is_int64(column.type):  # casting loads all of Arrow's compute functions
        column = column.cast(pa.int64())
    return _narrow(index.to_numpy(column, missing=-1))


def _narrow(values: NDArray[np.int64]) -> NDArray[Any]:
    reach = max(int(values.max(initial=0)), -int(values.min(initial=0)))
    return values.astype(np.int16 if reach < 1 << 15 else np.int32 if reach < 1 << 31 else np.int64)
