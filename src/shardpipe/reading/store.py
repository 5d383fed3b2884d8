"""One stored dataset, which resolves each of its samples to checked byte ranges."""

import copy
import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, Self, cast

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from shardpipe import codecs, system
from shardpipe.codecs.files import npy
from shardpipe.errors import DamagedSampleError, DataError
from shardpipe.format import dense
from shardpipe.format.columns import header_bytes, stored_members
from shardpipe.format.index import (
    FIRST_BYTES,
    MEMBER_COLUMNS,
    from_numpy,
    member_column,
)
from shardpipe.format.manifest import Field, Items, Manifest, Shard, is_dense
from shardpipe.format.parts import StoredTable, has_pieces
from shardpipe.plan.draws import Ints
from shardpipe.reading.columns import Columns, Excerpt, Table
from shardpipe.reading.extents import CheckedReader, Extents
from shardpipe.storage import Location
from shardpipe.storage.location import ChainedReader, RangeReader, Ranges

_OF_SEGMENTS = ("length", "start")

#: Errors by a sample's place among those that were read.
Damage = dict[int, DamagedSampleError]


def open_store(
    folder: Location,
    manifest: Manifest,
    shard_folder: Location | None = None,
    table: Table | None = None,
) -> "Store":
    """Return the kind of store that a manifest calls for."""
    if manifest.items:
        return SegmentStore(folder, manifest, shard_folder, manifest.items, table)
    return Store(folder, manifest, shard_folder, table)


class Store:
    """The samples of one manifest: a row of the index each, with whole members."""

    #: What datasets must have in common for their segments to share a batch.
    segment_form: tuple[Any, ...] | None = None
    #: The tokens in each sample, if the samples are packed rows.
    row_length = 0

    def __init__(
        self,
        folder: Location,
        manifest: Manifest,
        shard_folder: Location | None = None,
        table: Table | None = None,
    ) -> None:
        self.folder = folder
        self.shard_folder = shard_folder or folder
        self.manifest = manifest
        self.columns = Columns(table or StoredTable(folder, manifest.index))
        self.tables = [self.columns]
        self.size = self.columns.table.rows
        #: How many index rows its samples take up. A packed row takes one for each document.
        self.index_rows = self.size
        #: Whether its index has pieces; None if it is too small to have or need any.
        self.has_pieces: bool | None = False if manifest.items else has_pieces(manifest.index)
        #: Whether `excerpt` can load some rows of the index without the others.
        self.is_lazy = bool(self.has_pieces) and table is None
        self.held: Ints | None = None  # in an excerpt, the position that each sample had
        shards = manifest.shards
        if manifest.added and self.shard_folder != folder:
            own, added = _reader(self.shard_folder, shards), _reader(folder, manifest.added)
            self.reader: RangeReader = ChainedReader(own, len(shards), added)
        else:
            self.reader = _reader(self.shard_folder, [*shards, *manifest.added])
        self.prefetch_bytes = self.reader.prefetch_bytes
        self.versions = [manifest.version]
        self._shard_ends = np.cumsum([shard.samples for shard in shards])
        self._member_readers: defaultdict[str, CheckedReader] = defaultdict(
            functools.partial(CheckedReader, self.reader, self.size)
        )

    @property
    def fields(self) -> dict[str, Field]:
        """The fields as a sample has them."""
        return self.manifest.fields

    def rows(self, positions: Any) -> Any:
        """Return the index rows of an array or slice of positions."""
        return positions

    def excerpt(self, positions: Ints) -> Self:
        """Return a store of just these samples, which ascend. This one must be `is_lazy`."""
        other = self.eager()
        assert isinstance(self.columns.table, StoredTable)
        other.columns = Columns(Excerpt(self.columns.table, positions))
        other.tables, other.size = [other.columns], len(positions)
        other.index_rows, other.held = len(positions), positions
        return other

    def eager(self) -> Self:
        """Return the same store, but one that loads whole columns of its index."""
        other = copy.copy(self)
        other.is_lazy = False
        return other

    def origins(self, positions: Any) -> Any:
        """Return the positions that samples have in the whole dataset."""
        return positions if self.held is None else self.held[positions]

    def keys(self, positions: Ints) -> list[str]:
        """Return the key of each position."""
        return self.columns.keys(self.rows(positions))

    def load(self, members: Collection[str]) -> None:
        """Bring into memory all that reading these members needs."""
        self.columns.load(["key", *self.locating(members)])

    def locating(self, members: Collection[str]) -> list[str]:
        """List the columns that say where these members are."""
        names = [member_column(member, what) for member in members for what in MEMBER_COLUMNS]
        more = (member_column(member, what) for member in members for what in ("file", "type"))
        return [*names, *self._further.intersection(more)]

    def values(self, positions: Ints, name: str) -> list[Any]:
        """Return a column's value for each position."""
        return list(self.columns.values(name).take(from_numpy(self.rows(positions))).to_pylist())

    @system.cached_property
    def _further(self) -> frozenset[str]:
        """The index's columns, if the manifest shows that some members have more than three."""
        has_more = self.manifest.added or is_dense(self.manifest.fields)
        return frozenset(self.columns.table.schema.names if has_more else ())

    def types(self, positions: Ints | slice, member: str) -> Ints | None:
        """Return the `dense.type_code` of each sample's member, unless all have headers."""
        column = member_column(member, "type")
        return self.columns[column][self.rows(positions)] if column in self._further else None

    @property
    def public_names(self) -> list[str]:
        """The key and the metadata columns."""
        return [name for name in self.columns.table.schema.names if name[:1] != "_"]

    def public_table(self, names: Sequence[str]) -> pa.Table:
        """Return some of the `public_names`, at least one, with a row per position."""
        return pa.concat_tables(self.columns.table.scan(names))

    def numbers(self, name: str) -> NDArray[Any]:
        """Return a numeric column of `public_table`."""
        values: NDArray[Any] = self.columns[name][self.rows(slice(None))]
        return values

    def has_field(self, name: str) -> NDArray[np.bool_]:
        """Tell for each position whether its sample has a field."""
        if name not in self.fields:
            return np.zeros(self.size, bool)
        if codecs.of(self.fields[name]).in_index:
            valid = self.columns.values(name).is_valid().to_numpy(zero_copy_only=False)
            return np.asarray(valid[self.rows(slice(None))])
        return self.numbers(member_column(self.fields[name].member, "size")) >= 0

    def sample_bytes(self, positions: Ints) -> Ints:
        """Return about how many bytes each position takes in its shard, as it was first written."""
        if FIRST_BYTES in self._further:
            return np.asarray(self.columns[FIRST_BYTES][self.rows(positions)], np.int64)
        members = sorted(stored_members(self.manifest.fields))
        self.columns.load(member_column(member, "size") for member in members)
        rows, total = (
            self.rows(positions),
            np.full(len(positions), header_bytes(self.manifest.fields)),
        )
        for member in members:
            total += self.columns[member_column(member, "size")][rows]
        return total

    def stretches(self, positions: Ints) -> Ints | None:
        """Give equal numbers to samples whose bytes are interleaved, if there are such."""
        return None

    def prefetch(self, positions: Ints, members: Sequence[str]) -> None:
        """Announce that these members will be read soon, sample by sample."""
        if self.prefetch_bytes and members and len(positions):
            each = [self.locate(positions, member).checked for member in members]
            ranges = [np.stack(column, axis=1).ravel() for column in zip(*each, strict=True)]
            self.reader.prefetch(Ranges(*(column[ranges[2] > 0] for column in ranges)))

    def locate(self, positions: Ints, member: str) -> Extents:
        """Return where a member of these samples is."""
        rows = self.rows(positions)
        offsets, sizes, hashes = (
            self.columns[member_column(member, what)][rows] for what in MEMBER_COLUMNS
        )
        ranges = Ranges(self._files(rows, member), offsets, sizes)
        return Extents(ranges, ranges, hashes, rows)

    def read(
        self, positions: Ints, member: str, damage: Damage, into: Sequence[memoryview] = ()
    ) -> tuple[Sequence[Any], Ints]:
        """Return a member's checked bytes and size for each sample, and add to `damage`.

        Parts of members are read `into` memory that the caller provides.
        """
        extents, reader = self.locate(positions, member), self._member_readers[member]
        payloads, faults = (into, reader.read_into(extents, into)) if into else reader.read(extents)
        for place, found in faults.items():
            cause = mismatch(member, found, int(extents.checked.sizes[place]))
            damage.setdefault(place, self.damaged(int(positions[place]), cause, member))
        sizes = extents.wanted.sizes
        if (types := self.types(positions, member)) is not None:
            payloads = list(map(dense.with_header, cast(list[bytes], payloads), types.tolist()))
            sizes = sizes + np.where(types > 0, npy.HEADER_BYTES, 0)
        return payloads, sizes

    def damaged(self, position: int, cause: str, member: str = "") -> DamagedSampleError:
        """Return the error for a sample that cannot be delivered."""
        shard = self.reader.describe(int(self._files(self.rows(position), member)))
        key = self.keys(np.array([position]))[0]
        return DamagedSampleError(
            f"{shard} is damaged at sample {key!r}: {cause}. Copy the shard again, or convert the "
            "source again."
        )

    def _files(self, rows: Any, member: str) -> Any:
        """Number the files that hold a member of some rows: the shards, and then the added ones."""
        own = self._shard_ends.searchsorted(self.origins(rows), "right")
        if (column := member_column(member, "file")) not in self._further:
            return own
        added = self.columns[column][rows].astype(np.int64)
        return np.where(added < 0, own, added + len(self._shard_ends))


class SegmentStore(Store):
    """A store whose samples are equally long runs of rows of its arrays, listed in a table."""

    def __init__(
        self,
        folder: Location,
        manifest: Manifest,
        shard_folder: Location | None,
        items: Items,
        table: Table | None,
    ) -> None:
        super().__init__(folder, manifest, shard_folder, table)
        self.segments = Columns(StoredTable(folder, items.parts))
        self.tables.append(self.segments)
        self.size = self.segments.table.rows
        whole = manifest.fields[items.field]
        row = npy.row_shape(whole)
        self.segment_form = items.field, items.length, row, whole.dtype
        self._name, self._length = items.field, items.length
        shape = (items.length, *(row or ()))
        self._field = replace(whole, codec=npy.ROWS_CODEC, layout="stack", shape=shape, pad=0)

    @property
    def fields(self) -> dict[str, Field]:
        return self.manifest.fields | {self._name: self._field}

    def rows(self, positions: Any) -> Any:
        return self.segments["row"][positions]

    def load(self, members: Collection[str]) -> None:
        super().load(members)
        self.segments.load(["row", "start"])

    @property
    def public_names(self) -> list[str]:
        return [*(name for name in super().public_names if name not in _OF_SEGMENTS), *_OF_SEGMENTS]

    def public_table(self, names: Sequence[str]) -> pa.Table:
        rows = super().public_table([n for n in names if n not in _OF_SEGMENTS] or ["key"])
        if "key" in rows.column_names:
            rows = rows.set_column(
                rows.column_names.index("key"), "key", rows["key"].cast(pa.large_string())
            )
        rows = rows.take(self.segments["row"])
        rows = rows.append_column("length", pa.repeat(self._length, self.size))
        return rows.append_column("start", pa.array(self.segments["start"], pa.int64())).select(
            names
        )

    def numbers(self, name: str) -> NDArray[Any]:
        return np.full(self.size, self._length) if name == "length" else super().numbers(name)

    def locate(self, positions: Ints, member: str) -> Extents:
        extents = super().locate(positions, member)
        if member != self._field.member:
            return extents
        files, offsets, sizes = extents.checked
        row_bytes = npy.row_bytes(self._field)
        starts, size = self.segments["start"][positions].astype(np.int64), self._length * row_bytes
        skips = npy.HEADER_BYTES + starts * row_bytes
        if ((starts < 0) | (skips + size > sizes)).any():
            raise DataError(f"{self.folder} has an item outside its array. Convert it again.")
        return extents._replace(wanted=Ranges(files, offsets + skips, np.full(len(files), size)))


def _reader(folder: Location, files: Sequence[Shard]) -> RangeReader:
    return folder.reader([each.path for each in files], [each.xxh3 for each in files])


def mismatch(member: str, found: int, expected: int) -> str:
    """Describe why a checksum failed."""
    if found < expected:
        return f"the shard is cut short, with {found:,} of the {expected:,} bytes of its {member!r}"
    return (
        f"the checksum of its {member!r} is not the one in the index, so it was changed or replaced"
    )
