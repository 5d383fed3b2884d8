"""Unpack a .tar.gz into one scratch file, so that its members can be read in any order.

Member names are only keys of a table here. They never become paths.
"""

import contextlib
import gzip
import os
import posixpath
import sys
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import xxhash

from shardpipe.errors import DataError, StorageError
from shardpipe.format.tar import BLOCK
from shardpipe.storage import Location, locate

_CHUNK = 1 << 20


class Member(NamedTuple):
    """One file of the archive, in the scratch file."""

    size: int
    version: str  # a hash of its bytes
    offset: int
    content: bytes | None = None  # for a worker on another machine, which has no scratch file


class Spool(NamedTuple):
    """The scratch file, which worker processes can open too, and what is in it."""

    file: Location
    members: dict[str, Member]


def read_member(file: Location, member: Member) -> bytes:
    """Read one member back from the scratch file."""
    if member.content is not None:
        return member.content
    with file.open() as scratch:
        scratch.seek(member.offset)
        return scratch.read(member.size)


@contextlib.contextmanager
def spool(
    archive: Location,
    wanted: Callable[[str], bool],
    progress: contextlib.AbstractContextManager[Callable[[int], object]],
) -> Iterator[Spool]:
    """Read the whole archive, check it, and keep the wanted members until the block ends."""
    with scratch_file() as (scratch, location):
        try:
            with progress as advance, archive.open() as raw:
                members = _unpack(raw, scratch, wanted, advance)
        except (EOFError, gzip.BadGzipFile, tarfile.TarError, zlib.error) as error:
            raise DataError(
                f"{archive} is cut, damaged or no .tar.gz file: {error}. Download or copy it again."
            ) from None
        yield Spool(location, members)


@contextlib.contextmanager
def scratch_file() -> Iterator[tuple[IO[bytes], Location]]:
    """Yield an unbuffered temporary file, and where this machine's workers can open it."""
    # Without a name, not even a kill leaves the file's many gigabytes behind.
    nameless = sys.platform == "linux"
    make = tempfile.TemporaryFile if nameless else tempfile.NamedTemporaryFile
    with make(buffering=0, prefix="shardpipe-") as scratch:
        path = f"/proc/{os.getpid()}/fd/{scratch.fileno()}" if nameless else scratch.name
        yield scratch, locate(path)


def _unpack(
    raw: IO[bytes],
    scratch: IO[bytes],
    wanted: Callable[[str], bool],
    advance: Callable[[int], object],
) -> dict[str, Member]:
    members: dict[str, Member] = {}
    reported = 0
    with gzip.GzipFile(fileobj=raw, mode="rb") as plain, tarfile.TarFile(fileobj=plain) as tar:
        for entry in tar:
            name = posixpath.normpath(entry.name)
            if wanted(name) and entry.isfile() and (content := tar.extractfile(entry)):
                members[name] = _copy(content, scratch)
            elif wanted(name) and entry.islnk() and posixpath.normpath(entry.linkname) in members:
                members[name] = members[posixpath.normpath(entry.linkname)]
            advance(raw.tell() - reported)
            reported = raw.tell()
        # tarfile takes a cut or damaged header for the end. The real end is zeros and nothing
        # else, and reading them all also makes gzip check its checksum.
        only_zeros = not any(chunk.strip(b"\0") for chunk in iter(lambda: plain.read(_CHUNK), b""))
        if not only_zeros or plain.tell() < tar.offset + 2 * BLOCK:
            raise tarfile.ReadError(f"its list of files breaks off at byte {tar.offset:,}")
    return members


def _copy(content: IO[bytes], scratch: IO[bytes]) -> Member:
    offset, digest = scratch.tell(), xxhash.xxh3_64()
    while chunk := content.read(_CHUNK):
        digest.update(chunk)
        try:
            while chunk:
                chunk = chunk[scratch.write(chunk) :]
        except OSError as error:
            raise StorageError(
                f"Cannot unpack the archive into {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room for all that it holds."
            ) from None
    return Member(scratch.tell() - offset, digest.hexdigest(), offset)
