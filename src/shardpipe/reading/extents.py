"""Byte ranges with their checksums, and a reader that delivers only checked bytes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.plan.draws import Ints
from shardpipe.storage.location import RangeReader, Ranges

_CHECKED_AT_ONCE = 32

#: For each place whose checksum failed, how many bytes were there.
Faults = dict[int, int]


class Extents(NamedTuple):
    """Where one member of some samples is. The size is -1 where a sample has none."""

    wanted: Ranges  # each sample's own bytes
    checked: Ranges  # the same or more: the bytes that its checksum covers
    hashes: NDArray[np.uint64]
    rows: Ints  # of the index, each of which stands for one checked range


class CheckedReader:
    """Reads the extents of one member of a dataset."""

    def __init__(self, reader: RangeReader, rows: int) -> None:
        self._reader = reader
        self._rows = rows
        self._passed: NDArray[np.int64] | None = None  # by row, its file's version when it passed

    def read(self, extents: Extents) -> tuple[list[Any], Faults]:
        """Return the bytes of each checked range, or None where there is none."""
        ranges, hashes = extents.checked, extents.hashes
        if ranges.sizes.min() >= 0:
            return self._read(ranges, hashes)
        present = np.flatnonzero(ranges.sizes >= 0)
        payloads, faults = self._read(ranges.take(present), hashes[present])
        by_place = dict(zip(present.tolist(), payloads, strict=True))
        faults = {int(present[place]): found for place, found in faults.items()}
        return list(map(by_place.get, range(len(hashes)))), faults

    def read_into(self, extents: Extents, targets: Sequence[memoryview]) -> Faults:
        """Fill each target from its wanted range.

        The larger range around it is checked once, and again whenever its file has changed.
        """
        wanted, checked, hashes, rows = extents
        if self._passed is None:
            self._passed = np.zeros(self._rows, np.int64)
        passed = self._passed[rows]
        known = passed.nonzero()[0]
        counts = self._reader.read_into(wanted.take(known), [targets[n] for n in known.tolist()])
        # After the copies and before the checks, so that no change can slip between them.
        versions = self._reader.versions(wanted.files)
        doubtful = (passed == 0) | (passed != versions)
        doubtful[known] |= counts != wanted.sizes[known]
        faults: Faults = {}
        places = doubtful.nonzero()[0]
        for first in range(0, len(places), _CHECKED_AT_ONCE):
            some = places[first : first + _CHECKED_AT_ONCE]
            payloads, found = self._read(checked.take(some), hashes[some])
            for number, place in enumerate(some.tolist()):
                if number in found:
                    faults[place] = found[number]
                    continue
                start = wanted.offsets[place] - checked.offsets[place]
                targets[place][:] = memoryview(payloads[number])[start:][: wanted.sizes[place]]
                self._passed[rows[place]] = versions[place]
        return faults

    def _read(self, ranges: Ranges, hashes: NDArray[np.uint64]) -> tuple[list[bytes], Faults]:
        payloads, wrong = self._reader.read_checked(ranges, hashes)
        return payloads, {place: len(payloads[place]) for place in wrong}
