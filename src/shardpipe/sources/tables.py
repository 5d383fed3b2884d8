"""Parquet and Arrow files, in chunks that workers turn into records."""

import io
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from shardpipe.errors import DataError
from shardpipe.storage import Location

SUFFIXES = (".parquet", ".arrow", ".feather")
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class Rows(NamedTuple):
    """Rows of one file, as an Arrow stream."""

    file: str
    first: int  # the number of the first row, from 0
    data: bytes

    def stamp(self) -> str:
        """Return a hash of the content, for `Piece.stamp`."""
        return xxhash.xxh3_128_hexdigest(self.data)

    def records(self) -> Iterator[tuple[str, dict[str, Any] | DataError]]:
        """Yield the place and the fields of each row. Lists of numbers come as arrays."""
        batch = pa.ipc.open_stream(self.data).read_next_batch()
        columns: dict[str, list[Any]] = {}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if name in columns:
                raise DataError(f"{self.file} has two columns named {name!r}. Rename one.")
            try:
                columns[name] = _values(column)
            except (pa.ArrowException, OverflowError, ValueError) as error:
                raise DataError(
                    f"{self.file}: the column {name!r} of {column.type} cannot be read from row "
                    f"{self.first} on ({error}). Leave it out, or make it text or numbers."
                ) from None
        for number, values in enumerate(zip(*columns.values(), strict=True), self.first):
            yield f"{self.file}, row {number}", dict(zip(columns, values, strict=True))


def read_rows(file: Location, size: int) -> Iterator[Rows]:
    """Yield a file's rows in chunks of about `size` bytes."""
    number = 0
    try:
        with file.open() as raw:
            for batch in _batches(raw):
                batch.validate(full=True)  # Arrow follows damaged offsets without a look
                step = max(1, size * batch.num_rows // max(1, batch.nbytes))
                for start in range(0, batch.num_rows, step):
                    sink = pa.BufferOutputStream()
                    with pa.ipc.new_stream(sink, batch.schema) as writer:
                        writer.write_batch(batch.slice(start, step))
                    yield Rows(str(file), number + start, sink.getvalue().to_pybytes())
                number += batch.num_rows
    except (pa.ArrowException, OSError) as error:
        raise DataError(
            f"{file} is cut, damaged or no Parquet or Arrow file (at row {number}): {error}. Copy "
            "the file again."
        ) from None


def _batches(raw: IO[bytes]) -> Iterator[pa.RecordBatch]:
    magic = raw.read(6)
    raw.seek(0)
    if magic.startswith(b"PAR1"):
        table = pq.ParquetFile(
            raw, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        yield from table.iter_batches(1024, use_threads=False)
    elif magic == b"ARROW1":
        reader = pa.ipc.open_file(raw)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:  # as Hugging Face `datasets` saves them
        yield from pa.ipc.open_stream(raw)
        # A writer that was killed leaves whole batches, which Arrow reads without complaint.
        raw.seek(-len(_END_OF_STREAM), io.SEEK_END)
        if raw.read() != _END_OF_STREAM:
            raise pa.ArrowInvalid("it has no end marker, so its writer did not finish")


def _values(column: pa.Array) -> list[Any]:
    kind = column.type
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        column = column.cast(pa.string())
    inner = getattr(kind, "value_type", None)
    is_list = inner is not None and hasattr(column, "value_lengths")
    if is_list and (pa.types.is_integer(inner) or pa.types.is_floating(inner)):
        flat = column.flatten()
        if len(flat) and not (column.null_count or flat.null_count):  # else 50 times slower
            ends = np.cumsum(column.value_lengths().to_pylist())
            return np.split(np.from_dlpack(flat), ends[:-1])
    values: list[Any] = column.to_pylist()
    return values
