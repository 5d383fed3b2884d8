"""Write one shard. This is all that a conversion worker does."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shardpipe.errors import DataError
from shardpipe.format import index
from shardpipe.format.encode import natural_length
from shardpipe.format.manifest import Field, Length, Shard
from shardpipe.format.record import Record, merge_fields
from shardpipe.format.tar import MAX_MEMBER_BYTES, TarWriter
from shardpipe.sources.source import Note, Piece
from shardpipe.storage import Location, Stat

_RECEIPT_KEY = b"shardpipe"


class Receipt(msgspec.Struct):
    """What became of one shard's pieces."""

    shard: Shard
    first_key: str
    fields: dict[str, Field]
    length: Length | None
    skipped: list[str]
    notes: dict[str, int]
    written: Stat | None = None  # the shard's file, just after it was written
    rows: bytes = b""  # the index rows, where they are not stored with the receipt


class Destination(NamedTuple):
    """Where a shard and its receipt go, unless another run writes the manifest first."""

    shard: Location
    receipt: Location
    manifest: Location
    replacing: Stat | None  # the manifest as this run found it


@dataclass
class ShardTask:
    """The pieces of one shard, and where it goes."""

    source: str
    name: str
    pieces: list[Piece]
    read: Callable[[Any], Any]
    length: Length | None
    max_errors: int
    destination: Destination | None  # None only measures what would be written


class _OvertakenError(Exception):
    """Another run has committed, so the shard must not replace one of that dataset."""


def pack(task: ShardTask) -> Receipt:
    """Write the shard, then its receipt, which tells a later run that the shard is finished."""
    skipped: list[str] = []
    notes: Counter[str] = Counter()
    rows, destination = _Rows(task.source), task.destination
    try:
        with destination.shard.create() if destination else contextlib.nullcontext() as file:
            writer = TarWriter(file.write if file else len)
            for found in _read(task):
                if isinstance(found, Record):
                    rows.add(found, writer)
                elif isinstance(found, Note):
                    notes[found.what] += found.times
                else:
                    skip(found, skipped, task.max_errors)
            checksum = writer.finish()
            if destination and destination.manifest.stat() not in (None, destination.replacing):
                raise _OvertakenError
    except _OvertakenError:
        destination = None

    table, length = rows.table(), task.length or rows.natural_length
    total = longest = None
    if length and length.column in table.column_names:
        lengths = index.to_numpy(table[length.column], missing=0).astype(np.float64)
        total, longest = round(float(lengths.sum()), 6), float(lengths.max())
    shard = Shard(task.name, rows.count, writer.size, checksum, total, longest)
    receipt = Receipt(shard, rows.first_key, dict(rows.fields), length, skipped, dict(notes))
    if destination:
        receipt.written = destination.shard.stat()
        metadata = {_RECEIPT_KEY: msgspec.json.encode(receipt)}
        destination.receipt.write(index.encode_table(table.replace_schema_metadata(metadata)))
    else:
        receipt.rows = index.encode_table(table)
    return receipt


def read_receipt(file: Location) -> tuple[Receipt, pa.Table]:
    """Return a finished shard's receipt and index rows."""
    table = index.decode_table(file.read())
    receipt = msgspec.json.decode(table.schema.metadata[_RECEIPT_KEY], type=Receipt)
    return receipt, table.replace_schema_metadata(None)


def skip(error: DataError, skipped: list[str], max_errors: int) -> None:
    """List a bad sample, or raise if that makes too many."""
    if len(skipped) < max_errors:
        skipped.append(str(error))
    elif max_errors:
        raise DataError(f"{error} That is one more bad sample than --max-errors {max_errors}.")
    else:
        raise DataError(f"{error} To skip bad samples, pass --max-errors N.")


def mismatch(source: str, key: str, cause: Exception) -> DataError:
    """Word the error for a sample whose fields differ from those before it."""
    return DataError(
        f"{source}, sample {key!r}: {cause}. Give all samples the same fields and types."
    )


def _read(task: ShardTask) -> Iterator[Record | Note | DataError]:
    for piece in task.pieces:
        try:
            yield from task.read(piece.payload)
        except DataError as error:
            yield error


class _Rows:
    """The index rows of the shard being written."""

    def __init__(self, source: str) -> None:
        self.count = 0
        self.first_key = ""
        self.fields: Mapping[str, Field] = {}
        self.natural_length: Length | None = None
        self._source = source
        self._last_fields: Mapping[str, Field] = {}
        self._keys: list[str] = []
        self._columns: defaultdict[str, list[Any]] = defaultdict(list)
        self._placed: defaultdict[str, list[int]] = defaultdict(list)

    def add(self, record: Record, writer: TarWriter) -> None:
        self._check(record)
        for member, placed in writer.add(record.key, record.members).items():
            self._placed[member].extend(placed)
        for name, value in record.columns.items():
            column = self._columns[name]
            column.extend([None] * (self.count - len(column)))
            column.append(value)
        self._keys.append(record.key)
        self.count += 1

    def table(self) -> pa.Table:
        columns = {"key": pa.array(self._keys, pa.string())}
        for name, values in self._columns.items():
            try:
                columns[name] = pa.array(values + [None] * (self.count - len(values)))
            except (pa.ArrowException, OverflowError, UnicodeError) as error:
                cause = ValueError(f"from here on, {name!r} does not fit one column ({error})")
                raise mismatch(self._source, self.first_key, cause) from None
        for member, placed in self._placed.items():
            for place, (what, kind) in enumerate(index.MEMBER_COLUMNS.items()):
                columns[index.member_column(member, what)] = pa.array(placed[place::3], kind)
        return pa.table(columns)

    def _check(self, record: Record) -> None:
        if max(map(len, record.members.values())) > MAX_MEMBER_BYTES:
            raise DataError(
                f"{self._source}, sample {record.key!r}: a field is larger than the limit of "
                "2 GiB. Split the sample."
            )
        if not self.count:
            self.first_key, self.fields = record.key, record.fields
            self.natural_length = natural_length(record)
        elif record.fields is not self._last_fields:
            try:
                self.fields = merge_fields(self.fields, record.fields)
            except ValueError as error:
                raise mismatch(self._source, record.key, error) from None
        self._last_fields = record.fields
