"""Scan shards that can only be read from start to end, keeping a plain copy in a scratch file."""

import contextlib
import signal
import subprocess
from typing import IO

from shardpipe.errors import DataError
from shardpipe.format.scan import Scan, scan
from shardpipe.tables.compressed import plain
from shardpipe.writing.scratch import append

_BROKEN_PIPE = (-signal.SIGPIPE, 128 + signal.SIGPIPE)


def unpack(stream: IO[bytes], label: str, scratch: IO[bytes]) -> Scan:
    """Scan a shard, compressed or not, and append its plain bytes to `scratch`."""
    source = plain(stream, label)

    def read(size: int) -> bytes:
        append(scratch, data := source.read(size), label)
        return data

    return scan(read, label)


def unpack_output(command: str, label: str, scratch: IO[bytes]) -> Scan:
    """Unpack a shell command's output. The command may hold credentials, so it is never shown."""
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
