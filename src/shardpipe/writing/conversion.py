"""Convert one source: choose shard boundaries, have the shards packed, and commit."""

import functools
import itertools
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import pyarrow as pa
import xxhash

import shardpipe
from shardpipe.errors import DataError, StorageError
from shardpipe.format import pictures
from shardpipe.format.assemble import Assembler
from shardpipe.format.conform import conform, lift
from shardpipe.format.index import member_column
from shardpipe.format.manifest import Field, Items, Manifest, Shard, features, list_attachments
from shardpipe.format.record import merge_fields
from shardpipe.storage import Location, locate
from shardpipe.tables.files import changed_meanwhile
from shardpipe.writing.ahead import portable, read_ahead
from shardpipe.writing.comparing import Comparison, TakenError, agrees
from shardpipe.writing.engines import LocalWorkers, drain
from shardpipe.writing.grouping import Grouping
from shardpipe.writing.index_rows import mismatch
from shardpipe.writing.output import Listing, Output
from shardpipe.writing.settings import Settings
from shardpipe.writing.sharding import (
    GroupTask,
    Receipt,
    pack,
    read_heading,
    read_receipt,
    read_used,
)
from shardpipe.writing.source import Adapter, Piece, Source, read_piece

_FEW_GROUPS = 8  # with this few, one group per worker would leave workers idle for long


@dataclass
class Summary:
    """How a conversion ended."""

    manifest: Manifest | None = None  # None while other parts have shards to write
    unchanged: bool = False  # the folder held this very dataset already
    appended: int | None = None  # how many samples were added to those that the folder held
    kept_shards: int = 0
    redone_shards: int = 0  # finished earlier, but from another source or other options
    missing_shards: int = 0
    foreign_shards: int = 0  # of the missing: finished, but from another source or other options
    skipped: list[str] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)


def convert(
    source: Source, out: Location, settings: Settings, advance: Callable[[int], object] = int
) -> Summary:
    """Write a source as a dataset, reporting progress in the sizes of its pieces."""
    output = Output(out, overwrite=settings.overwrite)
    try:
        return _Conversion(source, output, settings, advance).run()
    except TakenError:
        if source.earlier is None:
            raise
    return _Conversion(source.earlier(), output, settings, advance).run()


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
        self._in_flight: deque[list[int]] = deque()  # the sizes of each task's pieces
        self._packed = False
        # Without `overwrite`, an existing dataset is only compared with the source.
        self._comparing = output.holds_dataset and not settings.overwrite

    def run(self) -> Summary:
        if self._comparing:
            return self._compare()
        summary, output = self._summary, self._output
        try:
            for receipt in self._pack(None):
                self._own += receipt.shards
            for file, status in self._source.watched.items():
                if file.stat() != status:
                    raise changed_meanwhile(str(file))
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

    def _pack(self, stored: Mapping[str, Field] | None) -> Iterator[Receipt]:
        source, workers = self._source, self._settings.workers
        grouping = Grouping(source, self._settings)
        tasks = self._tasks(grouping, stored or grouping.known)
        shares_groups = source.computes and workers.count > 1
        if shares_groups and source.holds_input and isinstance(workers, LocalWorkers):
            yield from map(self._pack_together, tasks)
        elif shares_groups:
            few = max(_FEW_GROUPS, workers.count)
            first = list(itertools.islice(tasks, few + 1))
            if len(first) <= few and grouping.pieces_are_small:
                yield from map(self._pack_together, drain(first))
            tasks = itertools.chain(drain(first), tasks)
        for receipt in workers.map(functools.partial(pack, source.read), tasks):
            self._advance(sum(self._in_flight.popleft()))
            self._count_errors(receipt)
            yield receipt
        self._packed = True

    def _pack_together(self, task: GroupTask) -> Receipt:
        """Have all workers read one group, and write its shards in this process.

        This keeps the workers busy in a small job that computes, and changes no byte of the result.
        """

        def payloads() -> Iterator[object]:
            sizes = self._in_flight.popleft()
            readings = read_ahead(self._source, self._settings, list(task.payloads))
            for reading, size in zip(readings, sizes, strict=True):
                yield reading.payload
                self._advance(size)

        receipt = pack(self._source.read, replace(task, payloads=payloads()))
        self._count_errors(receipt)
        return receipt

    def _commit(self) -> Manifest | None:
        """Publish the dataset, if all parts have finished their shards."""
        summary, now = self._summary, Listing(self._output.folder)
        missing = [n for n, file in enumerate(self._receipts) if file.name not in now.receipts[n]]
        found = []
        if not missing:
            try:
                found = list(map(read_heading, self._receipts))
            except StorageError:
                # A part that runs again withdraws some receipts, and commits when it is done.
                left = Listing(self._output.folder).work_files
                missing = [n for n, file in enumerate(self._receipts) if file.name not in left]
                if not missing:
                    raise
        missing += [n for n, (receipt, _) in enumerate(found) if not now.has_shards(n, receipt)]
        if missing:
            summary.missing_shards = len(missing)
            summary.foreign_shards = sum(bool(now.receipts[number]) for number in missing)
            return None
        with tempfile.TemporaryDirectory(prefix="shardpipe-") as scratch:
            manifest = self._describe(found, Path(scratch))
            return manifest if self._output.commit(manifest, Path(scratch)) else None

    def _tasks(self, grouping: Grouping, known: Mapping[str, Field]) -> Iterator[GroupTask]:
        source, output, settings = self._source, self._output, self._settings
        part, parts = settings.part
        cut_at = None if source.sizes == "exact" else settings.shard_bytes
        recipe = [shardpipe.__version__, source.kind, source.options, source.info, source.length]
        common = xxhash.xxh3_128_hexdigest(msgspec.json.encode([recipe, cut_at, grouping.known]))
        outdated = self._outdated()
        fit = functools.partial(conform, known=known, across_rules=source.across_rules)
        adapters: list[Adapter] = [fit, *source.adapters, pictures.marked]
        if source.lifted:
            adapters.append(functools.partial(lift, source.lifted))
        for number, pieces in enumerate(grouping.groups(self._skip_unlisted)):
            what = msgspec.msgpack.encode([common, [piece.stamp for piece in pieces]])
            receipt = output.receipt(number, xxhash.xxh3_128_hexdigest(what))
            self._receipts.append(receipt)
            sizes = [piece.size for piece in pieces]
            if number % parts != part or self._keep(number, receipt, pieces, outdated):
                self._advance(sum(sizes))
                continue
            self._in_flight.append(sizes)
            yield GroupTask(
                source=source.name,
                number=number,
                payloads=[portable(source, settings, piece.payload) for piece in pieces],
                cut_at=cut_at,
                adapters=adapters,
                length=source.length,
                errors=settings.error_limit,
                destination=None if self._comparing else output.claim(number, receipt),
            )

    def _outdated(self) -> set[str]:
        """Name this part's receipts for which a file that was used has changed since."""
        part, parts = self._settings.part
        found = self._output.found.receipts if self._source.sizes != "exact" else {}
        names = [name for number, each in found.items() if number % parts == part for name in each]
        files = [self._output.work / name for name in names]
        return set(itertools.compress(names, list(self._settings.workers.map(_is_outdated, files))))

    def _keep(self, number: int, file: Location, pieces: list[Piece], outdated: set[str]) -> bool:
        """Tell whether an earlier run finished this group from the same input."""
        found = self._output.found
        if self._comparing:
            return False
        if file.name not in found.receipts[number] or file.name in outdated:
            self._summary.redone_shards += bool(found.receipts[number])
            return False
        try:
            receipt, _ = read_heading(file)
        except StorageError:
            if file.stat() is not None:
                raise
            return False  # another part has committed and cleared up
        # A skipped sample may have been repaired, or its failure may have been temporary.
        still_bad = sum(
            isinstance(each, DataError)
            for place in dict(receipt.skipped)
            for each in read_piece(self._source.read, pieces[place].payload)
        )
        if still_bad != len(receipt.skipped) or not found.has_shards(number, receipt):
            return False
        self._count_errors(receipt)
        self._summary.kept_shards += len(receipt.shards)
        self._own += receipt.shards
        return True

    def _skip(self, error: DataError) -> None:
        skipped = self._summary.skipped
        skipped.append(self._settings.error_limit.admit(error, len(skipped)))

    def _skip_unlisted(self, error: DataError) -> None:
        self._skip(error)
        self._unlisted.append(str(error))

    def _count_errors(self, receipt: Receipt) -> None:
        for _, message in receipt.skipped:
            self._skip(DataError(message))

    def _describe(self, found: list[tuple[Receipt, pa.Schema]], scratch: Path) -> Manifest:
        """Write the attachments and, from all parts' receipts, the index. Return the manifest."""
        source, summary = self._source, self._summary
        summary.skipped, summary.notes = list(self._unlisted), source.notes.copy()
        files, receipts, schemas = [], [], []
        for file, (receipt, columns) in zip(self._receipts, found, strict=True):
            self._count_errors(receipt)
            summary.notes.update(receipt.notes)
            if receipt.shards[0].samples:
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

        if absent := [name for name in source.lifted if name not in schema.names]:
            raise DataError(
                f"No sample of {source.name} has a number or string {absent[0]!r} for the index."
            )
        assembler = Assembler(scratch)
        tables = (rows for each, table in map(read_receipt, files) for _, rows in each.split(table))
        try:
            index = assembler.write("index", tables, schema)
        except pa.ArrowInvalid as error:  # such as a whole number that no float holds
            cause = ValueError(f"from here on, a field does not fit one column ({error})")
            raise mismatch(source.name, receipts[0].first_key, cause) from None
        for name, each in fields.items():
            if each.partial and member_column(each.member, "size") not in assembler.with_nulls:
                fields[name] = msgspec.structs.replace(each, partial=False)
        shards = [shard for receipt in receipts for shard in receipt.shards]
        items = _write_items(source, assembler)
        for name, data in source.attachments.items():
            (scratch / name).write_bytes(data)
        return Manifest(
            requires=features(fields, items),
            kind=source.kind,
            fingerprint=assembler.fingerprint(fields, source.info, items and items.length),
            samples=sum(shard.samples for shard in shards),
            fields=fields,
            length=receipts[0].length,
            info=source.info,
            options=source.options,
            items=items,
            index=index,
            shards=shards,
            attachments=list_attachments(source.attachments),
        )

    def _compare(self) -> Summary:
        """Succeed if the folder holds just what this conversion would write."""
        output, whole = self._output, self._settings.part[1] == 1
        comparison = Comparison(output.folder, self._source)
        for receipt in self._pack(comparison.manifest.fields):
            comparison.add(receipt)
        with tempfile.TemporaryDirectory(prefix="shardpipe-") as scratch:
            items = _write_items(self._source, Assembler(Path(scratch)))
        manifest = comparison.finish(len(self._receipts), items, whole=whole)
        if whole:
            output.clear_up(manifest)
        self._summary.notes = comparison.notes
        self._summary.manifest, self._summary.unchanged = manifest, True
        return self._summary

    def _empty(self) -> DataError:
        skipped = self._summary.skipped
        why = f" All {len(skipped):,} were bad; the first: {skipped[0]}" if skipped else ""
        why += "".join(f" {what}: {count:,}." for what, count in self._summary.notes.items())
        return DataError(
            f"{self._source.name} holds no samples. Check the source and options.{why}"
        )


def _is_outdated(receipt: Location) -> bool:
    try:
        return any(locate(each.url).stat() != each.status for each in read_used(receipt))
    except StorageError:  # such as a receipt that another part's commit has cleared up
        return True


def _write_items(source: Source, assembler: Assembler) -> Items | None:
    if not source.items:
        return None
    columns = pa.schema({"row": pa.int64(), "start": pa.int64()})
    parts = assembler.write("items", source.items.tables(), columns)
    return Items(source.items.field, source.items.length, parts)
