"""Unpack a tar archive into one scratch file, so that its members can be read in any order.

Member names are only keys of a table here. They never become paths.
"""

import contextlib
import posixpath
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import xxhash

from shardpipe.format.walk import Walk
from shardpipe.storage import Location
from shardpipe.tables.compressed import plain
from shardpipe.tables.files import blaming
from shardpipe.writing.scratch import append, scratch_file


class Archived(NamedTuple):
    """One file of the archive."""

    size: int
    version: str  # a hash of its bytes
    home: Location | bytes  # the scratch file, which this machine's workers can open, or the bytes
    offset: int

    def read(self) -> bytes:
        if isinstance(self.home, bytes):
            return self.home
        with self.home.open() as scratch:
            scratch.seek(self.offset)
            return scratch.read(self.size)

    def portable(self) -> Self:
        """Return the member for a worker on another machine, which has no scratch file."""
        return self._replace(home=self.read())


@contextlib.contextmanager
def spool(
    archive: Location,
    wanted: Callable[[str], bool],
    progress: contextlib.AbstractContextManager[Callable[[int], object]],
) -> Iterator[dict[str, Archived]]:
    """Read the whole archive, check it, and keep the wanted members until the block ends."""
    members: dict[str, Archived] = {}
    cause = f"{archive} is cut, damaged or no .tar.gz file"
    with scratch_file() as (scratch, home):
        with (
            blaming(cause, "Download or copy it again."),
            progress as advance,
            archive.open() as raw,
        ):
            reported = 0
            for entry in Walk(plain(raw, str(archive)).read):
                name, target = posixpath.normpath(entry.name), posixpath.normpath(entry.target)
                if wanted(name) and entry.kind == "file":
                    version = xxhash.xxh3_64_hexdigest(entry.data)
                    members[name] = Archived(len(entry.data), version, home, scratch.tell())
                    append(scratch, entry.data, "the archive")
                elif wanted(name) and entry.kind == "hard link" and target in members:
                    members[name] = members[target]
                advance(raw.tell() - reported)
                reported = raw.tell()
        yield members
