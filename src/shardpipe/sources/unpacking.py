"""Scan shards that can only be read from start to end, keeping a plain copy in a scratch file."""

import bz2
import contextlib
import gzip
import io
import lzma
import signal
import subprocess
import zlib
from collections.abc import Callable
from typing import IO, Any

from shardpipe.adoption.scan import Scan, scan
from shardpipe.errors import DataError
from shardpipe.format.tar import BLOCK
from shardpipe.format.walk import compression
from shardpipe.sources.scratch import append

_OPENERS: dict[str, Callable[[Any], Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
_BROKEN_PIPE = (-signal.SIGPIPE, 128 + signal.SIGPIPE)


def unpack(stream: IO[bytes], label: str, scratch: IO[bytes]) -> Scan:
    """Scan a shard, compressed or not, and append its plain bytes to `scratch`."""
    start = stream.read(BLOCK)
    method = compression(start)
    if method and method not in _OPENERS:
        raise DataError(
            f"{label} is compressed with {method}. Unpack it through a command, as in "
            f"'pipe:{method} -dc FILE'."
        )
    plain = io.BufferedReader(_Rejoined(start, stream), 1 << 16)
    if method:
        plain = _OPENERS[method](plain)

    def read(size: int) -> bytes:
        try:
            data = plain.read(size)
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"it is cut or damaged ({error})") from None
        append(scratch, data, label)
        return data

    return scan(read, label)


def unpack_output(command: str, label: str, scratch: IO[bytes]) -> Scan:
    """Do the same with what a shell command writes. It may hold credentials, so is never shown."""
    with subprocess.Popen(command, shell=True, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        try:
            result = unpack(process.stdout, f"The output of {label}", scratch)
        except BaseException as error:
            process.stdout.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            if not isinstance(error, DataError) or process.returncode in (None, 0, *_BROKEN_PIPE):
                process.kill()
                raise
    if process.returncode:
        raise DataError(
            f"{label.capitalize()} ended with status {process.returncode}. Run it on its own to see "
            "why."
        )
    return result


class _Rejoined(io.RawIOBase):
    """A stream that cannot seek, with the bytes that were read from it put back."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start = io.BytesIO(start)
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        data = self._start.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
