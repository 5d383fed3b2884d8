"""Dense shards, where many documents share each member, and checksums finer than a member.

A dense document is an ordinary row of the index. Its offset, size and hash refer to its own bytes
within the member; for a list of numbers, those are the bare values without a header.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from shardpipe import codecs
from shardpipe.codecs.files import npy
from shardpipe.format.index import member_column
from shardpipe.format.manifest import IDS, Field, is_dense
from shardpipe.format.record import Record, merge_fields
from shardpipe.format.tar import packed_size

#: A document longer than this many values has a checksum for each such page.
PAGE_VALUES = 1024

_BUNDLE_BYTES = 8 << 20
_MOST_DOCUMENTS = 1 << 16  # in a bundle, since they may be empty
_PAGED_FROM = 64 << 10  # the bytes from which a member of its own has pages too

Sizes = NDArray[np.int64]


@dataclasses.dataclass(slots=True)
class Bundle(Record):
    """Neighbouring documents as one sample of a shard. Each column has a list of their values."""

    keys: Sequence[str] = ()
    # By member, the bytes of each document.
    sizes: Mapping[str, Sizes] = dataclasses.field(default_factory=dict)

    @property
    def size(self) -> int:
        return packed_size(*map(len, self.with_lengths().values()))

    def spans(self) -> Iterator[tuple[str, int, Sizes, Sizes]]:
        """Yield each member with its `type_code`, and its documents' offsets and sizes."""
        for member, sizes in self.sizes.items():
            code = _member_type(self, member)
            gap = int(_is_json(member))  # a bracket or a comma before each
            yield member, code, (sizes + gap).cumsum() - sizes + (code and npy.HEADER_BYTES), sizes

    def documents(self) -> Iterator[Record]:
        """Yield the records that this was made of."""
        spans = [(m, code, starts.tolist(), n.tolist()) for m, code, starts, n in self.spans()]
        for at, key in enumerate(self.keys):
            members = {
                member: with_header(self.members[member][starts[at] : starts[at] + n[at]], code)
                for member, code, starts, n in spans
            }
            yield Record(key, members, self.fields, {n: v[at] for n, v in self.columns.items()})

    def with_lengths(self) -> dict[str, bytes]:
        """Return the members, and others that tell a reader without the index where to cut them."""
        members = dict(self.members)
        for member, code, _, sizes in self.spans():
            if not _is_json(member):
                lengths = (sizes // (value_bytes(code) or 1)).astype(np.int32)
                members[f"{member.removesuffix('.npy')}.lengths.npy"] = npy.encode(lengths)
        return members


def type_code(dtype: np.dtype[Any]) -> int:
    """Number a type for the index. The code 0 stands for a member with a header of its own."""
    return ord(dtype.kind) << 8 | dtype.itemsize


def value_bytes(codes: Any) -> Any:
    """Return the size of one value, for a `type_code` or an array of them."""
    return codes & 0xFF


@functools.cache
def dtype_of(code: int) -> np.dtype[Any]:
    return np.dtype(f"<{chr(code >> 8)}{value_bytes(code)}")


def with_header(data: bytes, code: int) -> bytes:
    """Return a document's bytes as they would be in a member of their own."""
    return _header(code, len(data)) + data if code > 0 else data


def with_headers(data: list[bytes], codes: NDArray[Any]) -> list[bytes]:
    """Do as `with_header` does for many documents; where all are bare, without a Python call each."""
    if codes.min() <= 0:
        return list(map(with_header, data, codes.tolist()))
    return list(map(operator.add, map(_header, codes.tolist(), map(len, data)), data))


@functools.lru_cache(maxsize=1 << 14)
def _header(code: int, size: int) -> bytes:
    return npy.header(dtype_of(code), (size // value_bytes(code),))


def bundle_bytes(shard_bytes: int | None) -> int:
    """Return how large a bundle may be, if shards are to come close to a size."""
    return min(_BUNDLE_BYTES, shard_bytes // 8) if shard_bytes else _BUNDLE_BYTES


def bundle_of_ids(keys: Sequence[str], ids: NDArray[Any], lengths: Sizes, field: Field) -> Bundle:
    """Make a bundle of documents that have ids alone, and lie end to end already."""
    members, sizes = {field.member: npy.encode(ids)}, {field.member: lengths * ids.itemsize}
    return Bundle(keys[0], members, {IDS: field}, {"length": lengths.tolist()}, keys, sizes)


def bundled(records: Iterable[Record], most_bytes: int) -> Iterator[Record]:
    """Join each run of dense records that are alike. All other records pass as they are."""
    for likeness, run in itertools.groupby(records, _likeness):
        yield from run if likeness is None else _bundles(run, most_bytes)  # noqa: B031


def long_pages(record: Record) -> dict[str, bytes]:
    """Return the `pages` columns of a document that is not dense, if it is long."""
    columns = {}
    for member, data in record.members.items():
        if len(data) >= _PAGED_FROM and (code := _member_type(record, member)):
            span = np.array([[npy.HEADER_BYTES], [len(data) - npy.HEADER_BYTES]])
            columns[member_column(member, "pages")] = pages(data, span[0], span[1], code)[0].as_py()
    return columns


def numbered(counts: NDArray[Any]) -> tuple[Sizes, Sizes]:
    """For runs of these lengths, return each entry's run and its place within the run."""
    runs = np.arange(len(counts)).repeat(counts)
    return runs, np.arange(len(runs)) - (counts.cumsum() - counts)[runs]


def pages(data: bytes, starts: Sizes, sizes: Sizes, code: int) -> pa.Array:
    """Return the joined hashes of each document's pages, or nothing where it has only one."""
    page = PAGE_VALUES * value_bytes(code)
    counts = np.where(sizes > page, -(-sizes // page), 0)
    owners, numbers = numbered(counts)
    skipped = numbers * page
    found = hashes(data, starts[owners] + skipped, np.minimum(sizes[owners] - skipped, page))
    buffers = np.append(0, 8 * counts.cumsum()).astype(np.int32), found.astype("<u8")
    return pa.Array.from_buffers(pa.binary(), len(sizes), [None, *map(pa.py_buffer, buffers)])


def hashes(data: bytes, starts: Sizes, sizes: Sizes) -> NDArray[np.uint64]:
    """Hash these parts of a member."""
    parts = map(data.__getitem__, map(slice, starts.tolist(), (starts + sizes).tolist()))
    return np.fromiter(map(xxh3_64_intdigest, parts), np.uint64, len(sizes))


def _is_json(member: str) -> bool:
    return member.rpartition(".")[2] == "json"


def _member_type(record: Record, member: str) -> int:
    """Return the `type_code` of a member that is a flat array, and 0 for any other."""
    for field in record.fields.values():
        if field.member == member and codecs.of(field).is_array and len(field.shape or ()) == 1:
            return type_code(npy.dtype_in(record.members[member]))
    return 0


def _likeness(record: Record) -> object:
    if type(record) is Bundle or not is_dense(record.fields):
        return None
    return [(member, _member_type(record, member)) for member in record.members]


def _bundles(records: Iterable[Record], most_bytes: int) -> Iterator[Bundle]:
    some: list[Record] = []
    fields: Mapping[str, Field] = {}
    filled = 0
    for record in records:
        size, both = record.size, fields
        if some and record.fields != fields:
            try:
                both = merge_fields(fields, record.fields)
            except ValueError:  # raised again, with the sample's key, when it is written
                filled = most_bytes + 1
        if some and (filled + size > most_bytes or len(some) == _MOST_DOCUMENTS):
            yield _joined(some, fields)
            some, filled = [], 0
        fields = both if some else record.fields
        some.append(record)
        filled += size
    yield _joined(some, fields)


def _joined(records: list[Record], fields: Mapping[str, Field]) -> Bundle:
    first, members, sizes = records[0], {}, {}
    for member in first.members:
        code = _member_type(first, member)
        parts = [memoryview(r.members[member])[code and npy.HEADER_BYTES :] for r in records]
        sizes[member] = np.fromiter(map(len, parts), np.int64, len(parts))
        if _is_json(member):
            members[member] = b"[%b]" % b",".join(parts)
        else:
            members[member] = with_header(b"".join(parts), code)
    names = dict.fromkeys(name for record in records for name in record.columns)
    columns = {name: [record.columns.get(name) for record in records] for name in names}
    return Bundle(first.key, members, fields, columns, [r.key for r in records], sizes)
