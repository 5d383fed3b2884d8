"""What every change does: stage new files, make the next manifest, and try again if it loses a race."""

import contextlib
import dataclasses
import itertools
import random
import secrets
import time
from collections.abc import Callable, Iterator

import msgspec
import numpy as np
import pyarrow as pa
import xxhash
from msgspec.structs import replace

from shardpipe import codecs
from shardpipe.errors import DataError, StorageError
from shardpipe.format import index, versions
from shardpipe.format.manifest import (
    Change,
    Manifest,
    Shard,
    TableFile,
    features,
    readable_manifest,
)
from shardpipe.format.parts import StoredTable, encode_part, has_pieces
from shardpipe.storage import Location
from shardpipe.writing.conversion import Summary, convert
from shardpipe.writing.engines import drain
from shardpipe.writing.output import file_hash
from shardpipe.writing.settings import Settings
from shardpipe.writing.source import Piece, Source

_MOST_TRIES = 1000
_PIECES_NAMED = 1024
_SHARD = "_shard"


class Revision:
    """One attempt at the version after `base`."""

    def __init__(self, folder: Location, base: Manifest) -> None:
        self.folder = folder
        self.base = base
        self.written: list[Location] = []  # to be removed unless the attempt is committed

    def read(self, part: TableFile) -> pa.Table:
        """Return one part of a table."""
        stored = StoredTable(self.folder, [part])
        return next(stored.scan(stored.schema.names))

    def write(self, table: pa.Table, kind: str = "index") -> TableFile:
        """Store one part of a table."""
        stem = f"{versions.ADDED}/{kind}-{secrets.token_hex(8)}"
        # Index pieces would change the shuffle order of a large dataset that version 0.1 wrote.
        part, files = encode_part(stem, table, pieced=has_pieces(self.base.index) is not False)
        for path, data in files.items():
            self.written.append(self.folder / path)
            self.written[-1].write(data)
        return part

    def abandon(self) -> None:
        """Remove what this attempt wrote."""
        for file in self.written:
            file.delete()

    def rewritten(self, manifest: Manifest, edit: Callable[[pa.Table, int], pa.Table]) -> Manifest:
        """Return the manifest with an edited index. `edit` gets each part and its first row.

        A part that comes back as it is stays shared with the earlier versions.
        """
        ends = np.cumsum([shard.samples for shard in manifest.shards])
        counts, totals, longest = np.zeros((3, len(ends)))
        parts, with_nulls, start = [], set[str](), 0
        for part in manifest.index:
            owners = ends.searchsorted(np.arange(start, start + part.rows), "right")
            old = self.read(part).append_column(_SHARD, index.from_numpy(owners))
            new, start = edit(old, start), start + part.rows
            if not new.num_rows:
                continue
            parts.append(part if new is old else self.write(new.drop_columns([_SHARD])))
            with_nulls.update(name for name in new.column_names if new[name].null_count)
            owners = index.to_numpy(new[_SHARD], missing=0)
            counts += np.bincount(owners, minlength=len(ends))
            if manifest.length:
                lengths = index.to_numpy(new[manifest.length.column], missing=0)
                totals += np.bincount(owners, lengths, len(ends))
                np.maximum.at(longest, owners, lengths.astype(float))
        shards = [
            replace(each, samples=int(n)) for each, n in zip(manifest.shards, counts, strict=True)
        ]
        if manifest.length:
            sums = zip(shards, totals.round(6).tolist(), longest.tolist(), strict=True)
            shards = [
                replace(each, total_length=total, max_length=most) for each, total, most in sums
            ]
        fields = {
            name: replace(
                each,
                partial=(
                    name if codecs.of(each).in_index else index.member_column(each.member, "size")
                )
                in with_nulls,
            )
            if each.partial
            else each
            for name, each in manifest.fields.items()
        }
        return replace(
            manifest, index=parts, shards=shards, samples=int(counts.sum()), fields=fields
        )


def latest(folder: Location) -> Manifest:
    """Return the version that a change starts from."""
    if (manifest := versions.read_version(folder)) is None:
        raise DataError(
            f"There is no dataset at {folder}. Check the path; tar files of other writers need "
            "`shardpipe index` first."
        )
    return manifest


def commit(
    folder: Location, what: str, id: str, build: Callable[[Revision], Manifest | None]
) -> tuple[Manifest, bool]:
    """Commit what `build` returns as the next version, and retry if another writer was first.

    Return the latest manifest, and whether it is new. If `build` returns None, nothing changes.
    """
    for attempt in range(_MOST_TRIES):
        revision, started = Revision(folder, base := latest(folder)), time.monotonic()
        try:
            new = build(revision)
        except BaseException:
            revision.abandon()
            raise
        if new is None:
            return base, False
        new = replace(
            new,
            requires=features(new.fields, new.items),
            fingerprint=xxhash.xxh3_128_hexdigest(f"{base.fingerprint} {id}".encode()),
            history=[*base.history, Change(what, id, new.samples)],
            origin=base.origin or base.fingerprint,
        )
        # If publishing raises, it may yet have succeeded, so the files must stay.
        if published := versions.publish(folder, base, new):
            return published, True
        revision.abandon()
        time.sleep(random.Random().random() * min(attempt + 1, 16) * (time.monotonic() - started))
    raise StorageError(f"Other writers changed {folder} first, {_MOST_TRIES} times. Run again.")


def digest(*tables: pa.Table) -> str:
    """Hash the content of tables, however their rows were read."""
    hashed = xxhash.xxh3_128()
    for table in tables:
        hashed.update(repr(table.column_names).encode())
        for column, start in itertools.product(
            table.columns, range(0, table.num_rows, index.PART_ROWS)
        ):
            part = column.slice(start, index.PART_ROWS)
            hashed.update(part.is_valid().to_numpy().tobytes())
            for array in index.string_buffers(part.drop_null().cast(pa.large_string())):
                hashed.update(array.data)
    return hashed.hexdigest()


def named(source: Source, settings: Settings) -> tuple[str, Source]:
    """Return a name that a source has in every run and part, and the source to use from now on."""
    pieces, head, size = iter(source.pieces), [], 0
    for piece in itertools.islice(pieces, _PIECES_NAMED):
        head.append(piece)
        if (size := size + getattr(piece, "size", 0)) > settings.shard_bytes:
            break
    stamps = [piece.stamp for piece in head if isinstance(piece, Piece)]
    name = xxhash.xxh3_64_hexdigest(msgspec.json.encode([source.options, source.info, stamps]))
    return name, dataclasses.replace(source, pieces=itertools.chain(drain(head), pieces))


class Staged:
    """A source, converted to a temporary dataset inside the folder of the one that it will join.

    Its folder is named after the source, so that a second run, or another part, finds it again.
    """

    def __init__(
        self,
        source: Source,
        dataset: Location,
        settings: Settings,
        advance: Callable[[int], object],
    ) -> None:
        name, whole = named(source, settings)
        self.folder = dataset / versions.ADDED / f"incoming-{name}"
        whole = dataclasses.replace(whole, earlier=None)
        self.summary: Summary = convert(
            whole, self.folder, dataclasses.replace(settings, overwrite=True), advance
        )

    def tables(self, parts: list[TableFile]) -> Iterator[pa.Table]:
        """Yield the parts of its index or its segments."""
        stored = StoredTable(self.folder, parts)
        return stored.scan(stored.schema.names)

    def move(self, shards: list[Shard], targets: list[Location]) -> None:
        """Move shards to their final places, unless an identical run has already done so."""
        moves = [(s, t) for s, t in zip(shards, targets, strict=True) if not _has_size(t, s.bytes)]
        try:
            for shard, target in moves:
                with contextlib.suppress(StorageError):
                    (self.folder / shard.path).move(target)
                if not _has_size(target, shard.bytes):
                    raise StorageError(
                        f"Cannot move {self.folder / shard.path} to {target}. Run again."
                    )
        finally:
            self._refuse_foreign(moves)

    def _refuse_foreign(self, moves: list[tuple[Shard, Location]]) -> None:
        """Remove moved shards that came from a source that begins alike, and so shares this folder."""
        now = readable_manifest(self.folder)  # which that source removes before it replaces a shard
        own = {(shard.path, shard.xxh3) for shard in now.shards} if now else set()
        doubtful = [(s, t) for s, t in moves if (s.path, s.xxh3) not in own and t.stat()]
        if foreign := [target for shard, target in doubtful if file_hash(target) != shard.xxh3]:
            for target in foreign:
                target.delete()
            raise StorageError(f"Another change wrote to {self.folder} meanwhile. Run again.")

    def remove(self) -> None:
        """Remove what is left of it."""
        with contextlib.suppress(StorageError):
            for name in self.folder.files():
                (self.folder / name).delete()
            self.folder.delete()


def _has_size(file: Location, size: int) -> bool:
    return (status := file.stat()) is not None and status.size == size
