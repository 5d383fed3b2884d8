"""Convert one source: choose shard boundaries, have the shards packed, and commit."""

import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import pyarrow as pa
import xxhash

import shardpipe
from shardpipe.convert.comparing import Comparison, agrees
from shardpipe.convert.engines import LocalWorkers
from shardpipe.convert.output import Listing, Output, shard_name
from shardpipe.convert.packing import Receipt, ShardTask, mismatch, pack, read_receipt, skip
from shardpipe.errors import DataError, StorageError
from shardpipe.format.assemble import Assembler
from shardpipe.format.manifest import Items, Manifest, Shard, list_attachments
from shardpipe.format.record import merge_fields
from shardpipe.sources.source import Piece, Source, Workers
from shardpipe.storage import Location

DEFAULT_SHARD_BYTES = 256_000_000


@dataclass(frozen=True)
class Settings:
    """The options that all conversions share."""

    shard_bytes: int = DEFAULT_SHARD_BYTES
    workers: Workers = field(default_factory=LocalWorkers)
    max_errors: int = 0
    overwrite: bool = False
    part: tuple[int, int] = (0, 1)  # this run writes the shards whose number is I modulo N
    workers_are_remote: bool = False


@dataclass
class Summary:
    """How a conversion ended."""

    manifest: Manifest | None = None  # None while other parts have shards to write
    unchanged: bool = False  # the folder held this very dataset already
    kept_shards: int = 0
    redone_shards: int = 0  # finished earlier, but from another source or other options
    missing_shards: int = 0
    foreign_shards: int = 0  # of the missing: finished, but from another source or other options
    skipped: list[str] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)


def convert(
    source: Source, out: Location, settings: Settings, advance: Callable[[int], object] = int
) -> Summary:
    """Write a source as a dataset, reporting progress in the bytes of its pieces."""
    return _Conversion(source, Output(out, overwrite=settings.overwrite), settings, advance).run()


class _Conversion:
    def __init__(
        self, source: Source, output: Output, settings: Settings, advance: Callable[[int], object]
    ) -> None:
        self._source = source
        self._output = output
        self._settings = settings
        self._advance = advance
        self._summary = Summary()
        self._receipts: list[Location] = []  # of all parts
        self._own: list[Shard] = []  # this part's, kept or written
        self._unlisted: list[str] = []  # bad samples that never became pieces
        self._in_flight: deque[int] = deque()
        self._packed = False
        # Without leave to replace a dataset, the source is only compared with it.
        self._comparing = output.holds_dataset and not settings.overwrite

    def run(self) -> Summary:
        if self._comparing:
            return self._compare()
        summary, output = self._summary, self._output
        try:
            for receipt in self._pack():
                self._own.append(receipt.shard)
            if not self._receipts:
                raise self._empty()
            summary.manifest = self._commit()
        except StorageError:
            # Whoever commits removes the receipts and temporary files that other parts are using.
            if not output.committed_meanwhile():
                raise
            if not self._packed:
                raise StorageError(
                    f"Another run finished {output.folder} while this one was writing the same "
                    "shards. Run again to check that it holds the dataset that you want."
                ) from None
        if summary.manifest is None and (theirs := output.committed_meanwhile()):
            if not agrees(theirs, self._source, self._own, len(self._receipts)):
                raise DataError(
                    f"Another run has just written another dataset to {output.folder}. Give all "
                    "parts the same source and options, and each conversion a folder of its own."
                )
            output.clear_up(theirs)
            summary.manifest = theirs
        if summary.manifest is None and self._settings.part[1] == 1:
            raise StorageError(
                f"{output.folder} lacks {summary.missing_shards:,} of the shards just written. "
                "Check that no other run writes there, and that all workers share the folder."
            )
        return summary

    def _pack(self) -> Iterator[Receipt]:
        for receipt in self._settings.workers.map(pack, self._tasks()):
            self._advance(self._in_flight.popleft())
            self._count_errors(receipt)
            yield receipt
        self._packed = True

    def _commit(self) -> Manifest | None:
        """Publish the dataset, if all parts have finished their shards."""
        summary, now = self._summary, Listing(self._output.folder)
        missing = [n for n, file in enumerate(self._receipts) if file.name not in now.receipts[n]]
        found = []
        if not missing:
            try:
                found = [(each, rows.schema) for each, rows in map(read_receipt, self._receipts)]
            except StorageError:
                # A part that runs again withdraws some receipts, and commits when it is done.
                left = Listing(self._output.folder).work_files
                missing = [n for n, file in enumerate(self._receipts) if file.name not in left]
                if not missing:
                    raise
        missing += [n for n, (receipt, _) in enumerate(found) if not now.has_shard(n, receipt)]
        if missing:
            summary.missing_shards = len(missing)
            summary.foreign_shards = sum(bool(now.receipts[number]) for number in missing)
            return None
        with tempfile.TemporaryDirectory(prefix="shardpipe-") as scratch:
            manifest = self._describe(found, Path(scratch))
            return manifest if self._output.commit(manifest, Path(scratch)) else None

    def _groups(self) -> Iterator[list[Piece]]:
        """Group pieces by their sizes alone, so that no number of workers can move a boundary."""
        group: list[Piece] = []
        filled = 0
        for piece in self._source.pieces:
            if isinstance(piece, DataError):
                skip(piece, self._summary.skipped, self._settings.max_errors)
                self._unlisted.append(str(piece))
                continue
            if group and filled + piece.size > self._settings.shard_bytes:
                yield group
                group, filled = [], 0
            group.append(piece)
            filled += piece.size
        if group:
            yield group

    def _tasks(self) -> Iterator[ShardTask]:
        source, output = self._source, self._output
        part, parts = self._settings.part
        recipe = [shardpipe.__version__, source.kind, source.options, source.info, source.length]
        common = xxhash.xxh3_128_hexdigest(msgspec.json.encode(recipe))
        for number, pieces in enumerate(self._groups()):
            what = msgspec.msgpack.encode([common, [piece.stamp for piece in pieces]])
            receipt = output.receipt(number, xxhash.xxh3_128_hexdigest(what))
            self._receipts.append(receipt)
            size = sum(piece.size for piece in pieces)
            if number % parts != part or (not self._comparing and self._keep(number, receipt)):
                self._advance(size)
                continue
            self._in_flight.append(size)
            if source.embed_bytes and self._settings.workers_are_remote:
                pieces = [
                    piece._replace(payload=source.embed_bytes(piece.payload)) for piece in pieces
                ]
            yield ShardTask(
                source=source.name,
                name=shard_name(number),
                pieces=pieces,
                read=source.read,
                length=source.length,
                max_errors=self._settings.max_errors,
                destination=None if self._comparing else output.claim(number, receipt),
            )

    def _keep(self, number: int, file: Location) -> bool:
        """Tell whether an earlier run finished this shard from the same input."""
        found = self._output.found
        if file.name not in found.receipts[number]:
            self._summary.redone_shards += bool(found.receipts[number])
            return False
        try:
            receipt, _ = read_receipt(file)
        except StorageError:
            if file.stat() is not None:
                raise
            return False  # another part has committed and cleared up
        # A sample that was skipped may have been mended, or the trouble may have passed.
        if receipt.skipped or not found.has_shard(number, receipt):
            return False
        self._summary.kept_shards += 1
        self._own.append(receipt.shard)
        return True

    def _count_errors(self, receipt: Receipt) -> None:
        for message in receipt.skipped:
            skip(DataError(message), self._summary.skipped, self._settings.max_errors)

    def _describe(self, found: list[tuple[Receipt, pa.Schema]], scratch: Path) -> Manifest:
        """Write the attachments and, from all parts' receipts, the index. Return the manifest."""
        source, summary = self._source, self._summary
        summary.skipped, summary.notes = list(self._unlisted), source.notes.copy()
        files, receipts, schemas = [], [], []
        for file, (receipt, columns) in zip(self._receipts, found, strict=True):
            self._count_errors(receipt)
            summary.notes.update(receipt.notes)
            if receipt.shard.samples:
                files.append(file)
                receipts.append(receipt)
                schemas.append(columns)
        if not receipts:
            raise self._empty()
        fields, schema = receipts[0].fields, schemas[0]
        for receipt, other in zip(receipts, schemas, strict=True):
            try:
                fields = merge_fields(fields, receipt.fields)
                schema = pa.unify_schemas([schema, other], promote_options="permissive")
            except (ValueError, pa.ArrowException) as error:
                raise mismatch(source.name, receipt.first_key, error) from None

        assembler = Assembler(scratch)
        index = assembler.write("index", (read_receipt(file)[1] for file in files), schema)
        items = _write_items(source, assembler)
        for name, data in source.attachments.items():
            (scratch / name).write_bytes(data)
        return Manifest(
            requires=["items"] if items else [],
            kind=source.kind,
            fingerprint=assembler.fingerprint(fields, source.info, items and items.length),
            samples=sum(receipt.shard.samples for receipt in receipts),
            fields=fields,
            length=receipts[0].length,
            info=source.info,
            options=source.options,
            items=items,
            index=index,
            shards=[receipt.shard for receipt in receipts],
            attachments=list_attachments(source.attachments),
        )

    def _compare(self) -> Summary:
        """Succeed if the folder holds just what this conversion would write."""
        output, whole = self._output, self._settings.part[1] == 1
        comparison = Comparison(output.folder, self._source)
        for receipt in self._pack():
            comparison.add(receipt)
        with tempfile.TemporaryDirectory(prefix="shardpipe-") as scratch:
            items = _write_items(self._source, Assembler(Path(scratch)))
        manifest = comparison.finish(len(self._receipts), items, whole=whole)
        if whole:
            output.clear_up(manifest)
        self._summary.manifest, self._summary.unchanged = manifest, True
        return self._summary

    def _empty(self) -> DataError:
        skipped = self._summary.skipped
        why = f" All {len(skipped):,} were bad; the first: {skipped[0]}" if skipped else ""
        why += "".join(f" {what}: {count:,}." for what, count in self._summary.notes.items())
        return DataError(
            f"{self._source.name} holds no samples. Check the source and options.{why}"
        )


def _write_items(source: Source, assembler: Assembler) -> Items | None:
    if not source.items:
        return None
    columns = pa.schema({"row": pa.int64(), "start": pa.int64()})
    parts = assembler.write("items", source.items.tables(), columns)
    return Items(source.items.field, source.items.length, parts)
