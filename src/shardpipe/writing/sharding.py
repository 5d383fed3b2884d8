"""Write the shards of one group of pieces. This is all that a conversion worker does."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardpipe.errors import DataError
from shardpipe.format import dense, index
from shardpipe.format.manifest import Field, Length, Shard
from shardpipe.format.record import Record
from shardpipe.format.tar import BLOCK, TarWriter
from shardpipe.storage import Location, Stat
from shardpipe.writing.index_rows import Rows
from shardpipe.writing.settings import ErrorLimit
from shardpipe.writing.source import Adapter, Found, Note, Used, read_piece

_RECEIPT_KEY, _USED_KEY = b"shardpipe", b"used"


class Receipt(msgspec.Struct):
    """What became of one group's pieces."""

    shards: list[Shard] = []  # at least one, which is empty if the group has no samples
    written: list[Stat | None] = []  # the shards' files, just after they were written
    first_key: str = ""
    fields: dict[str, Field] = {}
    length: Length | None = None
    skipped: list[tuple[int, str]] = []  # the place of each bad sample's piece, and the message
    notes: dict[str, int] = {}
    rows: bytes = b""  # the index rows, where they are not stored with the receipt

    def split(self, rows: pa.Table) -> Iterator[tuple[Shard, pa.Table]]:
        """Yield each shard with its part of the group's index rows."""
        for shard in self.shards:
            yield shard, rows.slice(0, shard.samples)
            rows = rows.slice(shard.samples)


class Destination(NamedTuple):
    """Where shards and their receipt go, unless another run writes the manifest first."""

    folder: Location
    suffix: str  # of the shards' names
    receipt: Location
    manifest: Location
    replacing: Stat | None  # the manifest as this run found it


@dataclass
class GroupTask:
    """The pieces of one group, and where its shards go."""

    source: str
    number: int
    payloads: Iterable[Any]
    cut_at: int | None  # the most bytes in a shard, if the group may become several
    adapters: Sequence[Adapter]
    length: Length | None
    errors: ErrorLimit
    destination: Destination | None  # None only measures what would be written


class _OvertakenError(Exception):
    """Another run has committed, so the shard must not replace one of that dataset."""


def shard_name(number: int, within: int = 0) -> str:
    """Name a shard by its group and its place there, so that names sort as the samples do."""
    return f"shard-{number:06d}{f'_{within:04d}' if within else ''}.tar"


def group_of(name: str) -> int:
    """Return the group that a shard's name gives, or -1 for any other name."""
    match = re.match(r"shard-(\d+)", name)
    return int(match[1]) if match else -1


def pack(read: Callable[[Any], Iterable[Found]], task: GroupTask) -> Receipt:
    """Write the shards, then their receipt, which tells a later run that they are finished."""
    receipt, rows, destination = Receipt(), Rows(task.source), task.destination
    used: list[Used] = []
    records = dense.bundled(_records(read, task, receipt, used), dense.bundle_bytes(task.cut_at))
    record = next(records, None)
    while record or not receipt.shards:
        name, before = shard_name(task.number, len(receipt.shards)), rows.count
        place = destination.folder / (name + destination.suffix) if destination else None
        try:
            with place.create() if place else contextlib.nullcontext() as file:
                writer = TarWriter(file.write if file else len)
                while record and _fits(record, writer, task.cut_at):
                    rows.add(record, writer)
                    record = next(records, None)
                checksum = writer.finish()
                if destination and destination.manifest.stat() not in (None, destination.replacing):
                    raise _OvertakenError
        except _OvertakenError:
            destination = None
        receipt.shards.append(Shard(name, rows.count - before, writer.size, checksum))
        receipt.written.append(place.stat() if place else None)

    table = rows.table()
    receipt.first_key, names = rows.first_key, table.column_names
    receipt.fields = {
        name: field
        for name, field in rows.fields.items()
        if not field.partial or index.member_column(field.member, "size") in names
    }
    receipt.length = length = task.length or rows.natural_length
    if length and length.column in table.column_names:
        receipt.shards = [_measured(s, each[length.column]) for s, each in receipt.split(table)]
    if destination:
        metadata = {
            _RECEIPT_KEY: msgspec.json.encode(receipt),
            _USED_KEY: msgspec.json.encode(used),
        }
        destination.receipt.write(index.encode_table(table.replace_schema_metadata(metadata)))
    else:
        receipt.rows = index.encode_table(table)
    return receipt


def read_receipt(file: Location) -> tuple[Receipt, pa.Table]:
    """Return a finished group's receipt and index rows."""
    table = index.decode_table(file.read())
    receipt = msgspec.json.decode(table.schema.metadata[_RECEIPT_KEY], type=Receipt)
    return receipt, table.replace_schema_metadata(None)


def read_heading(file: Location) -> tuple[Receipt, pa.Schema]:
    """Return a receipt and the columns of its index rows, without decoding those."""
    schema = pq.read_schema(pa.BufferReader(file.read()))
    return msgspec.json.decode(
        schema.metadata[_RECEIPT_KEY], type=Receipt
    ), schema.remove_metadata()


def read_used(file: Location) -> list[Used]:
    """Return the files that a receipt's group was read from, beyond those in its stamps."""
    metadata = index.decode_table(file.read(), []).schema.metadata
    return msgspec.json.decode(metadata.get(_USED_KEY, b"[]"), type=list[Used])


def _records(
    read: Callable[[Any], Iterable[Found]], task: GroupTask, receipt: Receipt, used: list[Used]
) -> Iterator[Record]:
    """Yield the group's records, and collect its notes, bad samples and used files."""
    notes: Counter[str] = Counter()
    for place, payload in enumerate(task.payloads):
        for found in _conformed(read_piece(read, payload), task):
            if isinstance(found, Record):
                yield found
            elif isinstance(found, Used):
                used.append(found)
            elif isinstance(found, Note):
                notes[found.what] += found.times
            else:
                message = task.errors.admit(found, len(receipt.skipped))
                receipt.skipped.append((place, message))
    receipt.notes = dict(notes)


def _conformed(everything: Iterable[Found], task: GroupTask) -> Iterator[Found]:
    for found in everything:
        adapted = _adapted(found, task) if isinstance(found, Record) else found
        if adapted is not found and isinstance(found, dense.Bundle):  # adapters take one document
            yield from _conformed(found.documents(), task)
        else:
            yield adapted


def _adapted(record: Record, task: GroupTask) -> Record | DataError:
    try:
        for adapt in task.adapters:
            record = adapt(record)
        return record
    except ValueError as error:
        return DataError(f"{task.source}, sample {record.key!r}: {error}. Replace or remove it.")


def _fits(record: Record, writer: TarWriter, limit: int | None) -> bool:
    return not (limit and writer.size and writer.size + record.size + 2 * BLOCK > limit)


def _measured(shard: Shard, column: pa.ChunkedArray) -> Shard:
    lengths = index.to_numpy(column, missing=0).astype(np.float64)
    total, longest = round(float(lengths.sum()), 6), float(lengths.max())
    return msgspec.structs.replace(shard, total_length=total, max_length=longest)
