"""Join the index rows of finished shards into index parts, and fingerprint their content."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import xxhash
from msgspec.structs import replace

from shardpipe.format import index
from shardpipe.format.manifest import Field, Shard, TablePart
from shardpipe.format.parts import encode_part


def measured(shard: Shard, column: pa.ChunkedArray) -> Shard:
    """Return a shard with the sum and the greatest of its samples' lengths."""
    lengths = index.to_numpy(column, missing=0).astype(np.float64)
    total, longest = round(float(lengths.sum()), 6), float(lengths.max())
    return replace(shard, total_length=total, max_length=longest)


class Assembler:
    """Writes tables to a scratch folder in parts, holding one part in memory at a time."""

    def __init__(self, scratch: Path) -> None:
        self.with_nulls: set[str] = set()  # the columns written so far that have any
        self._scratch = scratch
        # A hash per column, so that where shards and parts end makes no difference.
        self._hashes: defaultdict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)

    def write(self, name: str, tables: Iterable[pa.Table], schema: pa.Schema) -> list[TablePart]:
        """Write the tables as `name-NNNNN.parquet`. No table is split between parts."""
        parts: list[TablePart] = []
        pending: list[pa.Table] = []
        rows = pages = 0
        for table in tables:
            pending.append(index.with_schema(table, schema))
            rows += table.num_rows
            pages += sum(table[name].nbytes for name in filter(index.is_pages, table.column_names))
            if rows >= index.PART_ROWS or pages >= index.PART_PAGE_BYTES:
                parts.append(self._write_part(name, len(parts), pending))
                pending, rows, pages = [], 0, 0
        return [*parts, self._write_part(name, len(parts), pending)] if rows else parts

    def fingerprint(self, fields: Mapping[str, Field], *more: Any) -> str:
        """Hash the logical content: the fields, `more`, and everything written but offsets."""
        derived = {f"index/{name}" for name in index.DERIVED_COLUMNS if name not in fields}
        columns = {n: each.hexdigest() for n, each in self._hashes.items() if n not in derived}
        return xxhash.xxh3_128_hexdigest(
            msgspec.json.encode([columns, (fields, *more)], order="sorted")
        )

    def _write_part(self, name: str, number: int, tables: list[pa.Table]) -> TablePart:
        table = pa.concat_tables(tables).combine_chunks()
        self.with_nulls.update(name for name in table.column_names if table[name].null_count)
        for column in table.column_names:
            if not column.startswith(index.member_column("", "offset")):
                self._hash(f"{name}/{column}", table[column])
        part, files = encode_part(f"{name}-{number:05d}", table)
        for path, data in files.items():
            (self._scratch / path).write_bytes(data)
        return part

    def _hash(self, name: str, column: pa.ChunkedArray) -> None:
        if pa.types.is_string(column.type):
            sizes, data = index.string_buffers(column)
            self._hashes[f"{name}/sizes"].update(sizes.data)
            self._hashes[name].update(data.data)
        elif pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            self._hashes[name].update(np.ascontiguousarray(index.to_numpy(column, missing=0)).data)
