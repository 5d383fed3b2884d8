"""Unpack a tar archive into one scratch file, so that its members can be read in any order.

Member names are only keys of a table here. They never become paths.
"""

import contextlib
import posixpath
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import xxhash

from shardpipe.errors import DataError
from shardpipe.format.walk import Walk
from shardpipe.storage import Location
from shardpipe.tables.compressed import plain
from shardpipe.writing.scratch import append, scratch_file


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
                members = _unpack(raw, plain(raw, str(archive)), scratch, wanted, advance)
        except ValueError as error:
            raise DataError(
                f"{archive} is cut, damaged or no .tar.gz file: {error}. Download or copy it again."
            ) from None
        yield Spool(location, members)


def _unpack(
    raw: IO[bytes],
    unpacked: IO[bytes],
    scratch: IO[bytes],
    wanted: Callable[[str], bool],
    advance: Callable[[int], object],
) -> dict[str, Member]:
    members: dict[str, Member] = {}
    reported = 0
    with unpacked:
        for entry in Walk(unpacked.read):
            name, target = posixpath.normpath(entry.name), posixpath.normpath(entry.target)
            if wanted(name) and entry.kind == "file":
                version = xxhash.xxh3_64_hexdigest(entry.data)
                members[name] = Member(len(entry.data), version, scratch.tell())
                append(scratch, entry.data, "the archive")
            elif wanted(name) and entry.kind == "hard link" and target in members:
                members[name] = members[target]
            advance(raw.tell() - reported)
            reported = raw.tell()
    return members
