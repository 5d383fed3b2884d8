"""One stored dataset: find samples' bytes through its index, read them, and check them."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardpipe.dataset.columns import Columns, Table
from shardpipe.errors import DamagedSampleError, DataError
from shardpipe.format import npy
from shardpipe.format.index import MEMBER_COLUMNS, StoredTable, member_column
from shardpipe.format.manifest import Manifest
from shardpipe.format.tar import BLOCK
from shardpipe.plan.draws import Ints
from shardpipe.storage import Location
from shardpipe.storage.location import Ranges

_ARRAYS_AT_ONCE = 32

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

    def read(self, rows: Ints, member: str, damage: Damage) -> tuple[list[Any], Ints]:
        """Return a member's checked bytes, and size, for each row; None where it has no such member."""
        ranges = self.ranges(rows, member)
        if ranges.sizes.min() < 0:
            present = np.flatnonzero(ranges.sizes >= 0).tolist()
            found: Damage = {}
            some = self.read(rows[present], member, found)[0] if present else []
            damage |= {present[place]: error for place, error in found.items()}
            by_place = dict(zip(present, some, strict=True))
            return list(map(by_place.get, range(len(rows)))), ranges.sizes
        hashes = self.columns[member_column(member, "xxh3")][rows]
        payloads, wrong = self.reader.read_checked(ranges, hashes)
        for place in wrong:
            cause = _mismatch(member, len(payloads[place]), int(ranges.sizes[place]))
            damage.setdefault(place, self.damaged(int(rows[place]), cause))
        return payloads, ranges.sizes

    def read_segments(self, positions: Ints, targets: list[memoryview], damage: Damage) -> None:
        """Read items into their places in a batch. A local array is checked whole, but only once."""
        assert self.items is not None and self.manifest.items is not None
        member = self.manifest.fields[self.manifest.items.field].member
        rows, size = self.rows(positions), len(targets[0])
        files, offsets, sizes = self.ranges(rows, member)
        starts = self.items["start"][positions].astype(np.int64)
        skips = npy.HEADER_BYTES + starts * (size // self.manifest.items.length)
        if ((starts < 0) | (skips + size > sizes)).any():
            raise DataError(f"{self.folder} has an item outside its array. Convert it again.")
        known = self._verified[rows]
        fresh = (~known).nonzero()[0]
        for first in range(0, len(fresh), _ARRAYS_AT_ONCE):
            places = fresh[first : first + _ARRAYS_AT_ONCE]
            found: Damage = {}
            payloads, _ = self.read(rows[places], member, found)
            for number, place in enumerate(places.tolist()):
                if number in found:
                    damage[place] = found[number]
                else:
                    targets[place][:] = memoryview(payloads[number])[skips[place] :][:size]
                    # A remote array may be evicted and fetched anew, so it is checked every time.
                    self._verified[rows[place]] = not self.reader.prefetch_bytes
        rest = known.nonzero()[0].tolist()
        segments = Ranges(files[known], (offsets + skips)[known], np.full(len(rest), size))
        counts = self.reader.read_into(segments, [targets[place] for place in rest])
        for place, count in zip(rest, counts, strict=True):
            if count != size:
                damage[place] = self.damaged(int(rows[place]), _mismatch(member, count, size))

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
    return (
        f"the checksum of its {member!r} is not the one in the index, so it was changed or replaced"
    )
