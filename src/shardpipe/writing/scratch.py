"""A temporary file for what can only be read once, such as a compressed archive or a pipe."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import IO

from shardpipe.errors import StorageError
from shardpipe.storage import Location, locate


@contextlib.contextmanager
def scratch_file() -> Iterator[tuple[IO[bytes], Location]]:
    """Yield an unbuffered temporary file, and where this machine's workers can open it."""
    # Without a name, not even a kill leaves the file's many gigabytes behind.
    nameless = sys.platform == "linux"
    make = tempfile.TemporaryFile if nameless else tempfile.NamedTemporaryFile
    with make(buffering=0, prefix="shardpipe-") as scratch:
        path = f"/proc/{os.getpid()}/fd/{scratch.fileno()}" if nameless else scratch.name
        yield scratch, locate(path)


def append(scratch: IO[bytes], data: bytes, label: str) -> None:
    """Write all of `data`, which comes from what `label` names."""
    rest = memoryview(data)
    try:
        while rest:
            rest = rest[scratch.write(rest) :]
    except OSError as error:
        raise StorageError(
            f"Cannot unpack {label} into {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to "
            "a folder with room for all that is unpacked."
        ) from None
