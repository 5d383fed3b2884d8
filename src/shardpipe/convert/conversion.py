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
from shardpipe.convert.engines import LocalWorkers
from shardpipe.convert.output import Output, shard_name
from shardpipe.convert.packing import Receipt, ShardTask, mismatch, pack, read_receipt, skip
from shardpipe.errors import DataError, StorageError
from shardpipe.format.assemble import Assembler
from shardpipe.format.manifest import Items, Manifest, readable_manifest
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


@dataclass
class Summary:
    """How a conversion ended."""

    manifest: Manifest | None = None  # None while other parts have shards to write
    unchanged: bool = False  # the folder held this very dataset already
    kept_shards: int = 0
    redone_shards: int = 0  # finished earlier, but from another source or other options
    missing_shards: int = 0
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
        self._unlisted: list[str] = []  # bad samples that never became pieces
        self._in_flight: deque[int] = deque()
        # Without leave to replace a dataset, the source is only compared with it.
        self._comparing = output.holds_dataset and not settings.overwrite

    def run(self) -> Summary:
        if self._comparing:
            return self._compare()
        for receipt in self._pack():
            self._count_errors(receipt)
        if not self._receipts:
            raise self._empty()
        summary, output = self._summary, self._output
        try:
            summary.missing_shards = output.count_missing(self._receipts)
            if not summary.missing_shards:
                with tempfile.TemporaryDirectory(prefix="shardpipe-") as scratch:
                    summary.manifest = self._describe(Path(scratch))
                    output.commit(summary.manifest, Path(scratch))
        except StorageError:
            if summary.manifest or self._settings.part[1] == 1 or not output.committed_by_another():
                raise
        if summary.manifest is None and output.committed_by_another():
            summary.manifest = readable_manifest(output.folder)
        return summary

    def _pack(self) -> Iterator[Receipt]:
        for receipt in self._settings.workers.map(pack, self._tasks()):
            self._advance(self._in_flight.popleft())
            yield receipt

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
        for number, pieces in enumerate(self._groups()):
            what = [shardpipe.__version__, source.kind, source.options, [p.stamp for p in pieces]]
            receipt = output.receipt(
                number, xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(what))
            )
            self._receipts.append(receipt)
            size = sum(piece.size for piece in pieces)
            if number % parts != part or (not self._comparing and self._keep(number, receipt)):
                self._advance(size)
                continue
            self._in_flight.append(size)
            yield ShardTask(
                source=source.name,
                name=shard_name(number),
                pieces=pieces,
                read=source.read,
                length=source.length,
                max_errors=self._settings.max_errors,
                target=None if self._comparing else output.claim(number),
                receipt=None if self._comparing else receipt,
            )

    def _keep(self, number: int, file: Location) -> bool:
        """Tell whether an earlier run finished this shard from the same input."""
        found = self._output.receipts_found(number)
        if file.name not in found:
            self._summary.redone_shards += bool(found)
            return False
        receipt, _ = read_receipt(file)
        # A sample that was skipped may have been mended, or the trouble may have passed.
        if receipt.skipped or receipt.shard.bytes != self._output.size_on_disk(number):
            return False
        self._summary.kept_shards += 1
        return True

    def _count_errors(self, receipt: Receipt) -> None:
        for message in receipt.skipped:
            skip(DataError(message), self._summary.skipped, self._settings.max_errors)

    def _describe(self, scratch: Path) -> Manifest:
        """Write the index from all parts' receipts, and return the manifest."""
        source, summary = self._source, self._summary
        summary.skipped, summary.notes = list(self._unlisted), source.notes.copy()
        files, receipts, schemas = [], [], []
        for file in self._receipts:
            receipt, table = read_receipt(file)
            self._count_errors(receipt)
            summary.notes.update(receipt.notes)
            if receipt.shard.samples:
                files.append(file)
                receipts.append(receipt)
                schemas.append(table.schema)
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
        items = None
        if source.items:
            columns = pa.schema({"row": pa.int64(), "start": pa.int64()})
            parts = assembler.write("items", source.items.tables(), columns)
            items = Items(source.items.field, source.items.length, parts)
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
        )

    def _compare(self) -> Summary:
        """Succeed if the folder holds just what this conversion would write."""
        source, output = self._source, self._output
        taken = DataError(
            f"{output.folder} already holds another dataset. Choose another folder, or pass "
            "--overwrite (overwrite=True) to replace it."
        )
        manifest = readable_manifest(output.folder)
        described = msgspec.json.decode(msgspec.json.encode([source.options, source.info]))
        if manifest is None or [manifest.options, manifest.info] != described:
            raise taken
        shards, on_disk = {shard.path: shard for shard in manifest.shards}, output.folder.files()
        for receipt in self._pack():
            self._count_errors(receipt)
            shard, status = receipt.shard, on_disk.get(receipt.shard.path)
            if shards.get(shard.path) != (shard if shard.samples else None):
                raise taken
            if shard.samples and (status is None or status.size != shard.bytes):
                raise DataError(
                    f"{output.folder / shard.path} is missing or has the wrong size. Pass "
                    "--overwrite (overwrite=True) to write the dataset again."
                )
        if not set(shards) <= {shard_name(number) for number in range(len(self._receipts))}:
            raise taken
        if self._settings.part[1] == 1:
            output.clear_up(manifest)
        self._summary.manifest, self._summary.unchanged = manifest, True
        return self._summary

    def _empty(self) -> DataError:
        skipped = self._summary.skipped
        why = f" All {len(skipped):,} were bad; the first: {skipped[0]}" if skipped else ""
        return DataError(f"{self._source.name} holds no samples. Check the source.{why}")
