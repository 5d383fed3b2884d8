"""The protocol between an input format and the converter.

A source lists *pieces* cheaply and in order. The converter groups them into shards by size, and
a worker, perhaps on another machine, turns each piece into records.

A source that cannot know the sizes of its pieces gives weights instead. A pilot
(`writing/grouping.py`) then reads the first pieces to scale them. `write(read=)` is the public
form of this protocol.
"""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import msgspec
import pyarrow as pa
import xxhash

from shardpipe.errors import DamagedFileError, DataError
from shardpipe.format import pictures
from shardpipe.format.manifest import Length
from shardpipe.format.record import Record
from shardpipe.storage import Location, Stat, locate

T = TypeVar("T")
R = TypeVar("R")

#: Shows a bar with this label and total, and yields a function that advances it by some bytes.
Progress = Callable[[str, int | None], AbstractContextManager[Callable[[int], object]]]


class Piece(NamedTuple):
    """The least work that a worker takes: usually one sample, or a run of small ones."""

    size: int  # see `Source.sizes`
    stamp: str  # changes whenever its records would; equal on every machine and run
    payload: Any  # picklable, for `Source.read`


class Note(NamedTuple):
    """Something to count for the closing summary, such as "boxes without area"."""

    what: str
    times: int = 1


class Used(NamedTuple):
    """A file that was read. A rerun keeps the shard unread only if the file has not changed."""

    url: str
    state: str

    def has_changed(self) -> bool:
        """Tell whether the file may be another by now."""
        file = locate(self.url)
        return [self] != local_use(file) if file.path else self.state != repr(file.stat())


def local_use(file: Location) -> list[Used]:
    """Note the state of a local file that is about to be read.

    A stamp can hold only its size and modification time, which copies on other machines share, but
    which an edit may also keep. No edit keeps the change time. A remote file's version suffices.
    """
    if file.path is None:
        return []
    try:
        now = os.stat(file.path)
    except OSError:  # which reading reports
        return [Used(str(file), "")]
    return [Used(str(file), f"{now.st_size} {now.st_mtime_ns} {now.st_ctime_ns} {now.st_ino}")]


#: Changes a record on its way into a shard, or raises ValueError.
Adapter = Callable[[Record], Record]
Found = Record | Note | Used | DataError


class Read(list[Found]):
    """The payload of a piece that has been read already."""


class ItemTable(NamedTuple):
    """Segments of an array field that take the place of whole samples."""

    field: str
    length: int
    tables: Callable[[], Iterable[pa.Table]]  # columns `row` and `start`


@dataclass(kw_only=True)
class Source:
    """One dataset to be written.

    A `DataError` that `pieces` or `read` yields, or that `read` raises, is one bad sample, which
    `--max-errors` may skip. One that `pieces` raises ends the conversion.
    """

    name: str  # for messages
    kind: str  # speech, features, detection, tokens, ...
    pieces: Iterable[Piece | DataError]
    read: Callable[[Any], Iterable[Found]] = iter  # not called for a payload that is `Read`
    # What the size of a piece is. "exact": very nearly its `format.tar.packed_size`, so that a group
    # of pieces is one shard. "rough": a guess at that, so that a group may be cut into several.
    # "weights": only in proportion to that, at a ratio that a pilot finds.
    sizes: Literal["exact", "rough", "weights"] = "exact"
    computes: bool = False  # reading takes much longer than writing what was read
    holds_input: bool = False  # payloads hold the data itself, so few groups fit in memory
    opaque: bool = False
    single: bool = False  # no piece holds more than one sample
    options: dict[str, Any] = field(default_factory=dict)  # all that shapes the records; no paths
    info: dict[str, Any] = field(default_factory=dict)  # becomes `Dataset.info`
    length: Length | None = None  # inferred from the records if not given
    items: ItemTable | None = None
    lifted: Collection[str] = ()  # values of the samples to put in the index as well
    adapters: Sequence[Adapter] = ()
    across_rules: Callable[[Record, str], Record] = pictures.remeasured  # see `conform`
    # Files that many samples come from. If one has changed by the end, nothing is committed.
    watched: dict[Location, Stat | None] = field(default_factory=dict)
    attachments: dict[str, bytes] = field(default_factory=dict)  # named as `ATTACHMENT_NAME` says
    roots: Sequence[Location] = ()
    total_size: int | None = None  # of the pieces, for the progress bar, unless they are a list
    notes: Counter[str] = field(default_factory=Counter)


class Workers(Protocol):
    """The conversion's workers, for a source that must survey its input before listing it."""

    count: int  # of the tasks that run at once

    def map(self, function: Callable[[T], R], tasks: Iterable[T]) -> Iterator[R]:
        """Yield results in order, with few tasks in flight. Make each worth 50 ms or more."""


def encoded_piece(record: Record) -> Piece:
    """Make a piece of a sample that was encoded as it was listed."""
    stamp = xxhash.xxh3_128(record.key.encode())
    stamp.update(msgspec.json.encode(record.fields))  # equal bytes may be of another type
    stamp.update(repr(record.columns).encode())
    for member, payload in record.members.items():
        stamp.update(f"/{member}/{len(payload)}/".encode())
        stamp.update(payload)
    return Piece(record.size, stamp.hexdigest(), Read([record]))


def read_piece(read: Callable[[Any], Iterable[Found]], payload: Any) -> Iterator[Found]:
    """Yield what a piece holds. A `DataError` that ends the reading comes last."""
    try:
        yield from payload if type(payload) is Read else read(payload)
    except DamagedFileError:
        raise
    except DataError as error:
        yield error
