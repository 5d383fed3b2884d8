"""Tell whether a folder's dataset is the one that a conversion would write.

The source is read again, and its shard hashes, index, fields and segments are compared. Of the stored
shards, only the sizes are checked. Where an earlier release stored wrong samples, such as the boxes
of a rotated photo, the conversion now differs and needs `--overwrite`.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import msgspec
import pyarrow as pa
import xxhash

from shardpipe.errors import DataError
from shardpipe.format import index
from shardpipe.format.manifest import (
    Attachment,
    Field,
    Items,
    Manifest,
    Shard,
    TableFile,
    list_attachments,
    readable_manifest,
)
from shardpipe.format.parts import lacks_pieces
from shardpipe.format.record import merge_fields
from shardpipe.storage import Location
from shardpipe.writing.sharding import Receipt, group_of
from shardpipe.writing.source import Source

_LENGTHS = ("length", "duration")
_REMEDY = "--overwrite (overwrite=True)"


class TakenError(DataError):
    """The folder holds another dataset than the conversion would write."""


def agrees(manifest: Manifest, source: Source, shards: Iterable[Shard], count: int) -> bool:
    """Tell whether a manifest fits a source that makes `count` groups, with these shards."""
    listed = {shard.path: shard for shard in manifest.shards}
    return (
        _describes(manifest, source)
        and all(0 <= group_of(path) < count for path in listed)
        and all(listed.get(shard.path) == (shard if shard.samples else None) for shard in shards)
    )


class Comparison:
    """Takes the receipts of one part's groups in order, and raises at the first difference."""

    def __init__(self, folder: Location, source: Source) -> None:
        self._folder = folder
        self._source = source
        manifest = readable_manifest(folder)
        if manifest is None or not _describes(manifest, source):
            raise self._taken()
        self.manifest = manifest
        self._listed = {shard.path: shard for shard in manifest.shards}
        self._files = folder.files()
        self.notes: Counter[str] = Counter()
        self._groups = Counter(map(group_of, self._listed))
        self._stored = self._stored_rows()
        self._fields: Mapping[str, Field] | None = None

    def add(self, receipt: Receipt) -> None:
        """Compare one group's shards, their fields and their index rows."""
        if self._groups[group_of(receipt.shards[0].path)] > len(receipt.shards):
            raise self._taken()
        for shard, rows in receipt.split(index.decode_table(receipt.rows)):
            self._add(receipt, shard, rows)

    def _add(self, receipt: Receipt, shard: Shard, rows: pa.Table) -> None:
        listed = self._listed.get(shard.path)
        if (listed and listed.xxh3) != (shard.xxh3 if shard.samples else None):
            raise self._taken()
        if not shard.samples:
            return
        if shard.path not in self._files or self._files[shard.path].size != shard.bytes:
            raise self._broken(shard.path, "has the wrong size")
        stored = next(rows for path, rows in self._stored if path == shard.path)
        is_first = listed == self.manifest.shards[0]
        if listed != shard or (is_first and receipt.length != self.manifest.length):
            # The bytes are the same, so the first release measured them wrongly.
            self.notes["shards with wrong lengths in the index, which --overwrite corrects"] += 1
        rows, stored = (
            t.select([n for n in t.column_names if n not in _LENGTHS]) for t in (rows, stored)
        )
        with contextlib.suppress(ValueError, KeyError, pa.ArrowException):  # of other types
            self._fields = merge_fields(self._fields or receipt.fields, receipt.fields)
            fits = _alike(merge_fields(self.manifest.fields, receipt.fields), self.manifest.fields)
            if fits and _same_rows(rows, stored):
                return
        raise self._taken()

    def finish(self, count: int, items: Items | None, *, whole: bool) -> Manifest:
        """Compare what belongs to no one shard, and return the manifest."""
        manifest = self.manifest
        if (
            not agrees(manifest, self._source, [], count)
            or manifest.items != items
            or (whole and not _alike(manifest.fields, self._fields or {}))
        ):
            raise self._taken()
        for part in items.parts if items else []:
            self._read(part)
        for part in manifest.index:
            if lacks_pieces(self._folder, part):
                raise self._broken(part.paths[-1], "has the wrong size")
        for attachment in manifest.attachments:
            self._read(attachment)
        return manifest

    def _stored_rows(self) -> Iterator[tuple[str, pa.Table]]:
        parts, rows = iter(self.manifest.index), pa.table({})
        for shard in self.manifest.shards:
            if not rows.num_rows:
                rows = index.decode_table(self._read(next(parts)))
            yield shard.path, rows.slice(0, shard.samples)
            rows = rows.slice(shard.samples)

    def _read(self, part: TableFile | Attachment) -> bytes:
        data = (self._folder / part.path).read() if part.path in self._files else b""
        if xxhash.xxh3_64_hexdigest(data) != part.xxh3:
            raise self._broken(part.path, "damaged")
        return data

    def _taken(self) -> DataError:
        return TakenError(
            f"{self._folder} already holds another dataset. Choose another folder, or pass "
            f"{_REMEDY} to replace it with all its versions. (The same source can also give other "
            "samples than it did in an older release of shardpipe.)"
        )

    def _broken(self, name: str, how: str) -> DataError:
        return DataError(
            f"{self._folder / name} is missing or {how}. Pass {_REMEDY} to write the dataset again."
        )


def _alike(*both: Mapping[str, Field]) -> bool:
    """Compare fields apart from `partial`, which only the whole index can tell."""
    one, other = (
        {n: msgspec.structs.replace(f, partial=False) for n, f in b.items()} for b in both
    )
    return one == other


def _describes(manifest: Manifest, source: Source) -> bool:
    described = msgspec.json.encode([source.kind, source.options, source.info])
    same = [manifest.kind, manifest.options, manifest.info] == msgspec.json.decode(described)
    return same and manifest.attachments == list_attachments(source.attachments)


def _same_rows(rows: pa.Table, stored: pa.Table) -> bool:
    """Compare rows. Other shards may have widened types, or added columns that are null here."""
    derived = (n for n in rows.column_names if n in index.DERIVED_COLUMNS or index.is_pages(n))
    rows = rows.drop_columns([name for name in derived if name not in stored.column_names])
    schema = pa.unify_schemas([stored.schema, rows.schema], promote_options="permissive")
    if schema != stored.schema:
        return False
    for name, column in zip(stored.column_names, stored.columns, strict=True):
        if name in rows.column_names:
            ours = rows[name].cast(column.type, safe=False)
        else:
            ours = pa.chunked_array([pa.nulls(len(column), column.type)])
        # As text, NaN equals itself.
        if not ours.equals(column) and repr(ours.to_pylist()) != repr(column.to_pylist()):
            return False
    return True
