"""Read a user's file whether or not it is compressed."""

import contextlib
import io
from collections.abc import Iterator
from typing import IO, Any

from xopen import xopen

from shardpipe.errors import DamagedFileError, ShardpipeError
from shardpipe.format.walk import compression
from shardpipe.storage import Location

SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")

_KNOWN = (None, "gzip", "bzip2", "xz", "zstd")


@contextlib.contextmanager
def unpacked(file: Location) -> Iterator[IO[bytes]]:
    """Open a file for reading its plain bytes in order."""
    with file.open() as raw:
        yield plain(raw, str(file))


def plain(stream: IO[bytes], label: str) -> IO[bytes]:
    """Return the plain bytes of a stream that need not be seekable. Its content decides."""
    start = stream.read(16)
    if (method := compression(start)) not in _KNOWN:
        raise DamagedFileError(
            f"{label} is compressed with {method}. Unpack it, or use gzip, zstd, bzip2 or xz."
        )
    whole: IO[bytes] = io.BufferedReader(_Stream(start, stream, label), 1 << 16)
    if method is None:
        return whole
    return io.BufferedReader(_Stream(b"", xopen(whole, "rb", threads=0), label), 1 << 16)


class _Stream(io.RawIOBase):
    """Some bytes and then a stream, whose failures get the file's name."""

    def __init__(self, start: bytes, rest: IO[bytes], label: str) -> None:
        self._start, self._rest, self._label = io.BytesIO(start), rest, label

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        try:
            return self._start.readinto(buffer) or int(self._rest.readinto(buffer))  # type: ignore[attr-defined]
        except (ShardpipeError, MemoryError):
            raise
        except Exception as error:  # each decompressor has errors of its own
            raise DamagedFileError(
                f"{self._label} is cut or damaged: {error}. Copy the file again."
            ) from None
