"""Text files, plain or compressed, in chunks of whole lines; and JSON Lines."""

import codecs
import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shardpipe.errors import DataError
from shardpipe.storage import Location
from shardpipe.tables import compressed
from shardpipe.tables.contract import CHUNK_BYTES, MAX_COLUMNS, Row, TableFile, Types, sound

MAX_LINE_BYTES = 256 << 20
SUFFIXES = (".jsonl", ".jsonl.gz", ".ndjson", ".ndjson.gz", ".json.gz")
PACKED_SUFFIXES = tuple(a + b for a in (".jsonl", ".ndjson", ".json") for b in compressed.SUFFIXES)
ALL_SUFFIXES = (*SUFFIXES, *PACKED_SUFFIXES, ".json")

_OBJECT = msgspec.json.Decoder(dict[str, Any])


class Lines(NamedTuple):
    """Whole lines of one file."""

    file: str
    first: int  # the number of the first line, from 1
    data: bytes

    def records(self) -> Iterator[Row]:
        for number, line in enumerate(self.data.splitlines(), self.first):
            # In concatenated files, any line may start with a byte-order mark.
            if line := line.removeprefix(codecs.BOM_UTF8).strip():
                place = f"{self.file}, line {number}"
                yield place, _parse(place, line)

    def record_count(self) -> int:
        lines = self.data.splitlines()
        return sum(bool(line.removeprefix(codecs.BOM_UTF8).strip()) for line in lines)

    def objects(self) -> list[dict[str, Any]]:
        """Return just the objects, quickly."""
        try:
            return _OBJECT.decode_lines(self.data)
        except (ValueError, RecursionError):
            return [each for _, each in self.records() if isinstance(each, dict)]


class JsonLines(TableFile):
    """A file with one object on each line. A key that some of them lack is None there."""

    def survey(self, texts: Collection[str]) -> Types:
        types: Types = defaultdict(set)
        for chunk in read_lines(self.file, CHUNK_BYTES):
            for row in {(*r, *map(type, r.values())): r for r in chunk.objects()}.values():
                for name, value in row.items():
                    types[name] |= {type(value)} - {type(None)}
            if len(types) > MAX_COLUMNS:
                raise DataError(
                    f"{self.file} has more than {MAX_COLUMNS:,} different keys, which is the limit. "
                    "Put keys that vary within an object of their own."
                )
        return types

    def chunks(self, size: int, types: Types) -> Iterator[Lines]:
        return read_lines(self.file, size)

    def columns(self, types: Types) -> Iterator[pa.Table]:
        for chunk in self.chunks(CHUNK_BYTES, types):
            rows = [sound(row) for _, row in chunk.records()]
            yield pa.table({name: [row.get(name) for row in rows] for name in types})


def chunk_bytes(shard_bytes: int) -> int:
    """Return a chunk size that lets shards come close to the size asked for."""
    return max(1, min(CHUNK_BYTES, shard_bytes // 32))


def read_lines(file: Location, size: int) -> Iterator[Lines]:
    """Yield a file's lines in chunks of about `size` bytes."""
    number = 1
    with compressed.unpacked(file) as stream:
        while data := stream.read(size):
            rest = b"" if data.endswith(b"\n") else stream.readline(MAX_LINE_BYTES)
            if len(rest) == MAX_LINE_BYTES:
                raise DataError(
                    f"{file}: a line from line {number} on is longer than the limit of "
                    f"{MAX_LINE_BYTES >> 20} MiB. Put one record on each line."
                )
            yield Lines(str(file), number, data := data + rest)
            number += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
            if b"\r" in data:
                number += data.count(b"\r") - data.count(b"\r\n")


def _parse(place: str, line: bytes) -> dict[str, Any] | DataError:
    try:
        return _OBJECT.decode(line)
    except (ValueError, RecursionError):
        pass  # Python's parser is slower, but takes NaN, and says more about what is wrong
    try:
        value = json.loads(line.decode())
    except UnicodeDecodeError:
        return DataError(f"{place}: the text is not UTF-8. Give JSON Lines saved as UTF-8.")
    except RecursionError:
        cause = "it is nested too deeply"
    except json.JSONDecodeError as error:
        cause = f"it is not JSON ({error.msg} at column {error.colno})"
        if line in (b"[", b"{"):
            cause = "it opens a value that runs over several lines"
    except ValueError as error:
        cause = f"it is not JSON ({error})"
    else:
        if isinstance(value, dict):
            return value
        cause = f"it holds a {type(value).__name__}"
    return DataError(f"{place}: {cause}. Put one JSON object on each line.")
