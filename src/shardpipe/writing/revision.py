"""`Revision`: the files and the index of a version after the first, before it is committed."""

import contextlib
import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import xxhash
from msgspec.structs import replace
from numpy.typing import NDArray

from shardpipe.format import index, versions
from shardpipe.format.columns import completed
from shardpipe.format.manifest import Attachment, Fill, Manifest, Shard, TablePart
from shardpipe.format.parts import PLACE, StoredTable, encode_part, has_pieces
from shardpipe.format.tar import TarWriter
from shardpipe.storage import Location

_PATCHED_FROM_BYTES = 64 << 10
_MOST_PATCHED = 1 / 8  # of a part's rows


class Revision:
    """One attempt at the version after `base`."""

    def __init__(self, folder: Location, base: Manifest) -> None:
        self.folder = folder
        self.base = base
        self.deletions = sum(each.what in ("delete", versions.ERASE) for each in base.history)
        #: The staged file that the commit copies to each final name.
        self.staged: dict[str, str] = {}
        self._written: list[Location] = []  # to be removed unless the attempt is committed

    def read(self, part: TablePart) -> pa.Table:
        return StoredTable(self.folder, [part]).read()

    def write(self, table: pa.Table, kind: str = "index") -> TablePart:
        """Store one part of a table."""
        stem = f"{versions.ADDED}/{kind}-{secrets.token_hex(8)}"
        # Index pieces would change the shuffle order of a large dataset that version 0.1 wrote.
        part, files = encode_part(stem, table, pieced=has_pieces(self.base.index) is not False)
        for path, data in files.items():
            self._own(path).write(data)
        return part

    def write_values(self, data: bytes, samples: int) -> Shard:
        """Store values that lie end to end, as one member of an added file."""
        path = f"{versions.ADDED}/fields-{secrets.token_hex(8)}.tar"
        with self._own(path).create() as file:
            (writer := TarWriter(file.write)).add("values", {"bin": data})
            checksum = writer.finish()
        return Shard(path, samples, writer.size, checksum)

    @contextlib.contextmanager
    def new_shard(self) -> Iterator[tuple[str, TarWriter]]:
        """Write a shard, and yield its path."""
        with self._own(path := f"shard-x{secrets.token_hex(6)}-000000.tar").create() as file:
            yield path, TarWriter(file.write)

    def attach(self, kind: str, data: bytes) -> Attachment:
        self._own(path := f"{versions.ADDED}/{kind}-{secrets.token_hex(8)}.json").write(data)
        return Attachment(path, len(data), xxhash.xxh3_64_hexdigest(data))

    def place(self, shard: Shard, staged: str, name: Callable[[str], str]) -> Shard:
        """Have the commit copy a staged shard to the `name` of a hash.

        A second run of the same change gives the same names, unless a deletion came between, whose
        erasing may remove the files of the first.
        """
        origin = self.base.lineage
        path = name(xxhash.xxh3_64_hexdigest(f"{origin} {self.deletions} {shard.xxh3}".encode()))
        self.staged[path] = staged
        return replace(shard, path=path)

    def abandon(self) -> None:
        for file in self._written:
            file.delete()

    def patched(
        self,
        part: TablePart,
        table: pa.Table,
        places: NDArray[np.int64],
        fills: Sequence[Fill] = (),
    ) -> TablePart:
        """Store a part that has become `table`: its rows at `places` are new, and so may be columns.

        A patch joins those before it that are no larger, so a part has few, and each row is
        written only a few times.
        """
        patches, stored = list(part.patches), StoredTable(self.folder, [part])
        while patches and (patches[-1].rows <= len(places) or stored.schema != table.schema):
            earlier = StoredTable(self.folder, [patches.pop()]).read([PLACE])
            places = np.union1d(places, index.to_numpy(earlier[PLACE], missing=0))
        is_large = len(places) + sum(each.rows for each in patches) > part.rows * _MOST_PATCHED
        if part.pieces and "length" in stored.schema.names:  # whose sums the pieces' directory has
            is_large |= not stored.read(["length"])["length"].equals(table["length"])
        if is_large or part.bytes < _PATCHED_FROM_BYTES:
            return self.write(table)
        numbers = index.from_numpy(places)
        patch = self.write(table.take(numbers).append_column(PLACE, numbers))
        return replace(part, patches=(*patches, patch), fills=(*part.fills, *fills))

    def rewritten(
        self,
        manifest: Manifest,
        edit: Callable[[pa.Table, NDArray[np.int64]], pa.Table],
        changed: NDArray[np.bool_],
        fills: Sequence[Fill] | None = None,
    ) -> Manifest:
        """Return the manifest with an edited index. `edit` gets each part and its rows' positions.

        Without `fills`, the `changed` rows are dropped first. With them, a part is patched at those
        rows, and its new columns must be empty elsewhere, or among the `fills`. A part that stays
        as it is remains shared with the earlier versions.
        """
        counts, totals, longest = np.zeros((3, len(manifest.shards)))
        parts, with_nulls, start = [], set[str](), 0
        for part in manifest.index:
            positions = np.arange(start, start := start + part.rows)
            own, new = changed[positions], (old := self.read(part))
            if fills is None and own.any():
                new, positions = old.filter(~own), positions[~own]
            if not (new := edit(new, positions)).num_rows:
                continue
            if new is old:
                parts.append(part)
            elif fills is None:
                parts.append(self.write(new))
            else:
                parts.append(self.patched(part, new, np.flatnonzero(own), fills))
            with_nulls.update(name for name in new.column_names if new[name].null_count)
            owners = manifest.shard_numbers(positions)
            counts += np.bincount(owners, minlength=len(counts))
            if manifest.length:
                lengths = index.to_numpy(new[manifest.length.column], missing=0)
                totals += np.bincount(owners, lengths, len(counts))
                np.maximum.at(longest, owners, lengths.astype(float))
        shards, totals = [], totals.round(6)
        for shard, count, total, most in zip(manifest.shards, counts, totals, longest, strict=True):
            if manifest.length:
                shard = replace(shard, total_length=float(total), max_length=float(most))
            shards.append(replace(shard, samples=int(count)))
        fields, samples = completed(manifest.fields, with_nulls), int(counts.sum())
        return replace(manifest, index=parts, shards=shards, samples=samples, fields=fields)

    def _own(self, path: str) -> Location:
        self._written.append(self.folder / path)
        return self._written[-1]


def digest(*tables: pa.Table) -> str:
    """Hash the content of tables, however their rows were read."""
    hashed = xxhash.xxh3_128()
    for table in tables:
        hashed.update(repr(table.column_names).encode())
        starts = range(0, table.num_rows, index.PART_ROWS)
        for column, start in itertools.product(table.columns, starts):
            part = column.slice(start, index.PART_ROWS)
            hashed.update(part.is_valid().to_numpy().tobytes())
            for array in index.string_buffers(part.drop_null().cast(pa.large_string())):
                hashed.update(array.data)
    return hashed.hexdigest()
