"""Read runs of values out of a stored array field, checking only the pages that they touch."""

import operator
from collections.abc import Callable, Iterator
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from shardpipe.codecs.files import npy
from shardpipe.format import dense
from shardpipe.format.index import member_column
from shardpipe.format.manifest import Field
from shardpipe.plan.draws import Ints
from shardpipe.reading.extents import Extents
from shardpipe.reading.rows import take
from shardpipe.reading.store import Damage, Store, mismatch
from shardpipe.storage.location import Ranges

_SHARED_FROM = 16 << 10  # if pages are this large on average, several rows often share one
_part: Callable[[bytes, slice], bytes] = operator.getitem  # type: ignore[assignment]


def can_slice(store: Store, field: Field) -> bool:
    """Tell whether the index alone shows where each of a field's values is."""
    if npy.row_shape(field) is None:
        return False
    types = store.types(slice(None), field.member) if field.mixed else None
    return not field.mixed or (types is not None and bool((types > 0).all()))


class Runs(NamedTuple):
    """Some runs of values."""

    positions: Ints  # of their samples
    starts: Ints
    counts: Ints
    chains: Ints  # neighbours with equal numbers are used end to end, so one read may serve them


class Slicer:
    """One field of a store."""

    def __init__(self, store: Store, field: Field) -> None:
        self._store, self._member = store, field.member
        self._type = dense.type_code(npy.stored_dtype(field))
        self._row_values = npy.row_bytes(field) // npy.stored_dtype(field).itemsize
        pages = member_column(field.member, "pages")
        self._pages = [pages] if pages in store.columns.table.schema.names else []

    def load(self) -> None:
        """Bring into memory all that reading needs."""
        self._store.columns.load([*self._store.locating([self._member]), *self._pages])

    def counts(self, positions: Ints) -> Ints:
        """Return the length of each sample's array, which is negative if it has none."""
        _, headers, widths = self._forms(positions)
        sizes = self._store.columns[member_column(self._member, "size")][positions]
        counts: Ints = (sizes - headers) // widths
        return counts

    def prefetch(self, runs: Runs) -> None:
        """Announce runs that will be read soon."""
        if self._store.prefetch_bytes:
            pages, types = self._locate(runs)
            self._store.reader.prefetch(_merged(pages.checked, _firsts(pages, runs, types)))

    def read(self, runs: Runs, damage: Damage) -> tuple[list[bytes], Ints, Ints]:
        """Return the runs' checked bytes in parts, each part's first run, and each run's type code.

        A damaged run is added to `damage`, and has zeros for the bytes that failed.
        """
        pages, types = self._locate(runs)
        if pages.checked.sizes.mean() < _SHARED_FROM:
            firsts = _firsts(pages, runs, types)
            if data := self._read_spans(pages, firsts):
                return data, pages.rows[firsts], types
        cuts = _cuts(pages.wanted, pages.checked.offsets)
        return list(map(_part, self._read_pages(pages, runs, damage), cuts)), pages.rows, types

    def _read_spans(self, pages: Extents, firsts: Ints) -> list[bytes] | None:
        """Read the pages from each of `firsts` to the next as one. None if any is damaged."""
        wanted, checked, hashes, _ = pages
        spans, counts = _merged(checked, firsts), np.diff(firsts, append=len(hashes))
        data = self._store.reader.read(spans)
        holders = chain.from_iterable(map(repeat, data, counts.tolist()))
        parts = map(_part, holders, _cuts(checked, spans.offsets.repeat(counts)))
        if not np.array_equal(np.fromiter(map(xxh3_64_intdigest, parts), np.uint64), hashes):
            return None
        return list(map(_part, data, _cuts(_merged(wanted, firsts), spans.offsets)))

    def _read_pages(self, pages: Extents, runs: Runs, damage: Damage) -> list[bytes]:
        """Read each page alone and only once, and find those that are damaged."""
        store, (_, checked, hashes, owners) = self._store, pages
        places = np.stack(checked[:2], axis=1)
        _, firsts, copies = np.unique(places, return_index=True, return_inverse=True, axis=0)
        data, wrong = store.reader.read_checked(checked.take(firsts), hashes[firsts])
        for number in wrong:
            size = int(checked.sizes[firsts[number]])
            cause, data[number] = mismatch(self._member, len(data[number]), size), bytes(size)
            for run in owners[copies == number].tolist():
                damage.setdefault(run, store.damaged(int(runs.positions[run]), cause, self._member))
        return take(data, copies)

    def _forms(self, positions: Ints) -> tuple[Ints, Ints, Ints]:
        """Return each member's type code, and the bytes of its header and of each of its rows."""
        stored = self._store.types(positions, self._member)
        bare = np.zeros(len(positions), bool) if stored is None else stored > 0
        types = np.where(bare, 0 if stored is None else stored, np.int64(self._type))
        return (
            types,
            np.where(bare, 0, npy.HEADER_BYTES),
            dense.value_bytes(types) * self._row_values,
        )

    def _locate(self, given: Runs) -> tuple[Extents, Ints]:
        """Return an extent for each page of each run, whose `rows` are the runs, and their types."""
        positions, starts, counts, _ = given
        members = self._store.locate(positions, self._member)
        files, offsets, sizes = members.checked
        types, headers, widths = self._forms(positions)
        bases, ends = offsets + headers, offsets.astype(np.int64) + sizes
        low = bases + starts * widths
        high = low + counts * widths
        if not self._pages:
            wanted, runs = Ranges(files, low, high - low), np.arange(len(files))
            return Extents(wanted, members.checked, members.hashes, runs), types

        table, edges = self._store.columns.strings(self._pages[0])
        first_hash = edges[positions].astype(np.int64)
        paged = edges[1:][positions] > first_hash
        first, last = starts // dense.PAGE_VALUES, (starts + counts - 1) // dense.PAGE_VALUES
        runs, pages = dense.numbered((last - first) * paged + 1)
        pages += first[runs]
        paged, page_bytes = paged[runs], dense.PAGE_VALUES * widths[runs]
        begin = np.where(paged, bases[runs] + pages * page_bytes, offsets[runs])
        end = np.where(paged, np.minimum(begin + page_bytes, ends[runs]), ends[runs])
        page_hashes = table.view("<u8")[(first_hash[runs] // 8 + pages) * paged]
        hashes = np.where(paged, page_hashes, members.hashes[runs])
        files, low, high = files[runs], np.maximum(low[runs], begin), np.minimum(high[runs], end)
        wanted, checked = Ranges(files, low, high - low), Ranges(files, begin, end - begin)
        return Extents(wanted, checked, hashes, runs), types


def _firsts(pages: Extents, runs: Runs, types: Ints) -> Ints:
    """Return the pages that start a new read: those that do not continue the page before."""
    (files, starts, sizes), checked, _, owners = pages
    kinds = (runs.chains << 16 | types)[owners]
    goes_on = (kinds[1:] == kinds[:-1]) & (files[1:] == files[:-1])
    goes_on &= (starts[1:] == (starts + sizes)[:-1]) & (starts == checked.offsets)[1:]
    return np.flatnonzero(np.append(True, ~goes_on))


def _merged(ranges: Ranges, firsts: Ints) -> Ranges:
    sizes = np.add.reduceat(ranges.sizes, firsts, dtype=np.int64)
    return Ranges(ranges.files[firsts], ranges.offsets[firsts], sizes)


def _cuts(ranges: Ranges, bases: Ints) -> Iterator[slice]:
    """Yield the slice of each range, within bytes that were read from its base on."""
    starts = ranges.offsets.astype(np.int64, copy=False) - bases
    return map(slice, starts.tolist(), (starts + ranges.sizes).tolist())
