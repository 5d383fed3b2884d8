"""Text files, plain or compressed, in chunks of whole lines; and JSON Lines."""

import codecs
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from shardpipe.errors import DataError
from shardpipe.storage import Location
from shardpipe.tables import compressed

MAX_LINE_BYTES = 256 << 20
SUFFIXES = (".jsonl", ".jsonl.gz", ".ndjson", ".ndjson.gz", ".json.gz")
PACKED_SUFFIXES = tuple(a + b for a in (".jsonl", ".ndjson", ".json") for b in compressed.SUFFIXES)

_OBJECT = msgspec.json.Decoder(dict[str, Any])


class Lines(NamedTuple):
    """Whole lines of one file."""

    file: str
    first: int  # the number of the first line, from 1
    data: bytes

    def stamp(self) -> str:
        """Return a hash of the content, for `Piece.stamp`."""
        return xxhash.xxh3_128_hexdigest(self.data)

    def records(self) -> Iterator[tuple[str, dict[str, Any] | DataError]]:
        """Yield the place and the object, or what is wrong with it, of each line that has text."""
        for number, line in enumerate(self.data.splitlines(), self.first):
            # In concatenated files, any line may start with a byte-order mark.
            if line := line.removeprefix(codecs.BOM_UTF8).strip():
                place = f"{self.file}, line {number}"
                yield place, _parse(place, line)

    def record_count(self) -> int:
        """Count what `records` yields, without parsing it."""
        lines = self.data.splitlines()
        return sum(bool(line.removeprefix(codecs.BOM_UTF8).strip()) for line in lines)

    def objects(self) -> list[dict[str, Any]]:
        """Return just the objects, quickly."""
        try:
            return _OBJECT.decode_lines(self.data)
        except (ValueError, RecursionError):
            return [each for _, each in self.records() if isinstance(each, dict)]


def chunk_bytes(shard_bytes: int) -> int:
    """Return a chunk size that lets shards come close to the size asked for."""
    return max(1, min(1 << 20, shard_bytes // 32))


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
