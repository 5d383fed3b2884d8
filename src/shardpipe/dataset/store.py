"""One stored dataset: find samples' bytes through its index, read them, and check them."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from shardpipe.dataset.columns import Columns, Table
from shardpipe.errors import DamagedSampleError, DataError
from shardpipe.format import npy
from shardpipe.format.index import MEMBER_COLUMNS, StoredTable, member_column
from shardpipe.format.manifest import Manifest
from shardpipe.format.tar import BLOCK
from shardpipe.plan.draws import Ints
from shardpipe.storage import Location
from shardpipe.storage.location import Ranges

#: Errors by a sample's place in the batch.
Damage = dict[int, DamagedSampleError]


class Store:
    """The samples of one manifest. With an items table, positions are items and not rows."""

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
        self.items = Columns(StoredTable(folder, manifest.items.parts)) if manifest.items else None
        self.size = (self.items or self.columns).table.rows
        shards = manifest.shards
        self.reader = self.shard_folder.reader(
            [shard.path for shard in shards],
            [shard.bytes for shard in shards],
            [shard.xxh3 for shard in shards],
        )
        self._shard_ends = np.cumsum([shard.samples for shard in shards])
        self._verified = np.zeros(manifest.samples if self.items else 0, bool)

    def rows(self, positions: Ints) -> Ints:
        """Return the index row of each position."""
        return self.items["row"][positions] if self.items else positions

    def load(self, members: Collection[str]) -> None:
        """Bring into memory all that reading these members needs."""
        names = [member_column(member, what) for member in members for what in MEMBER_COLUMNS]
        self.columns.load(["key", *names])
        if self.items:
            self.items.load(["row", "start"])

    def public_table(self) -> pa.Table:
        """Return the key and metadata columns, with a row per position."""
        table = self.columns.table
        names = [name for name in table.schema.names if not name.startswith("_")]
        rows = pa.concat_tables(table.scan(names))
        if self.items is None or self.manifest.items is None:
            return rows
        rows = rows.drop_columns([name for name in ("start", "length") if name in names])
        rows = rows.set_column(0, "key", rows["key"].cast(pa.large_string())).take(
            self.items["row"]
        )
        rows = rows.append_column("length", pa.repeat(self.manifest.items.length, self.size))
        return rows.append_column("start", pa.array(self.items["start"], pa.int64()))

    def numbers(self, name: str, positions: Ints | slice) -> NDArray[Any]:
        """Return a numeric column of `public_table` at some positions."""
        if self.items is None or self.manifest.items is None:
            return self.columns[name][positions]
        if name == "length":
            return np.full(len(self.items["row"][positions]), self.manifest.items.length)
        rows: Ints = self.items["row"][positions]
        return self.columns[name][rows]

    def sample_bytes(self, positions: Ints) -> Ints:
        """Return about how many bytes each position takes in its shard."""
        members = sorted({field.member for field in self.manifest.fields.values()})
        self.columns.load(member_column(member, "size") for member in members)
        rows, total = self.rows(positions), np.full(len(positions), BLOCK * len(members))
        for member in members:
            total += self.columns[member_column(member, "size")][rows]
        return total

    def ranges(self, rows: Ints, member: str) -> Ranges:
        """Return where a member of these rows is. Its size is -1 where a row has none."""
        offsets, sizes = (self.columns[member_column(member, each)] for each in ("offset", "size"))
        return Ranges(self._shard_ends.searchsorted(rows, "right"), offsets[rows], sizes[rows])

    def read(self, rows: Ints, member: str, damage: Damage) -> list[Any]:
        """Return a member's checked bytes for each row; None where it has no such member."""
        ranges = self.ranges(rows, member)
        if ranges.sizes.min() < 0:
            present = np.flatnonzero(ranges.sizes >= 0).tolist()
            found: Damage = {}
            some = self.read(rows[present], member, found) if present else []
            damage |= {present[place]: error for place, error in found.items()}
            return list(map(dict(zip(present, some, strict=True)).get, range(len(rows))))
        payloads = self.reader.read(ranges)
        expected = self.columns[member_column(member, "xxh3")][rows].tolist()
        actual = list(map(xxh3_64_intdigest, payloads))
        if actual != expected:
            for place, payload in enumerate(payloads):
                if actual[place] != expected[place]:
                    cause = _mismatch(member, len(payload), int(ranges.sizes[place]))
                    damage.setdefault(place, self.damaged(int(rows[place]), cause))
        return payloads

    def read_segments(self, positions: Ints, targets: list[NDArray[Any]], damage: Damage) -> None:
        """Read items straight into their places in a batch, checking each array once."""
        assert self.items is not None and self.manifest.items is not None
        member = self.manifest.fields[self.manifest.items.field].member
        rows = self.rows(positions)
        for place in np.flatnonzero(~self._verified[rows]).tolist():
            if not self._verified[rows[place]]:
                found: Damage = {}
                self.read(rows[place : place + 1], member, found)
                self._verified[rows[place]] = not found
                if found:
                    damage[place] = found[0]
        files, offsets, sizes = self.ranges(rows, member)
        size = targets[0].nbytes
        row_bytes = targets[0].itemsize * math.prod(targets[0].shape[1:])
        skip = npy.HEADER_BYTES + self.items["start"][positions].astype(np.int64) * row_bytes
        if (skip < npy.HEADER_BYTES).any() or (skip + size > sizes).any():
            raise DataError(f"{self.folder} has an item outside its array. Convert it again.")
        segments = Ranges(files, offsets + skip, np.full(len(rows), size))
        for place, count in enumerate(self.reader.read_into(segments, targets)):
            if count != size:
                damage.setdefault(
                    place, self.damaged(int(rows[place]), _mismatch(member, count, size))
                )

    def damaged(self, row: int, cause: str) -> DamagedSampleError:
        """Word the error for a sample that cannot be delivered."""
        shard = self.reader.describe(int(self._shard_ends.searchsorted(row, "right")))
        key = self.columns.keys(np.array([row]))[0]
        return DamagedSampleError(
            f"{shard} is damaged at sample {key!r}: {cause}. Copy the shard again, or convert the "
            "source again."
        )


def _mismatch(member: str, found: int, expected: int) -> str:
    if found < expected:
        return f"the shard is cut short, with {found:,} of the {expected:,} bytes of its {member!r}"
    return f"the checksum of its {member!r} is not the one in the index"
