"""Draw an epoch from one dataset by a weight per sample."""

import numpy as np
from numpy.typing import NDArray

from shardpipe.format.dense import numbered
from shardpipe.plan.buckets import Buckets
from shardpipe.plan.draws import Ints, compact, derive, fractions, permutations
from shardpipe.plan.mixing import Draw
from shardpipe.plan.order import Listed, Order, shuffled

_ROUNDING = 1e-9
_FEW_COPIES = 4  # up to this many copies of a sample are shuffled in blocks, to keep reads large


class Weighting:
    """Draws each sample its expected number of times, rounded up or down at random. See `Blend`."""

    def __init__(self, weights: NDArray[np.float64], epoch_size: int) -> None:
        self.epoch_size = epoch_size
        scaled = weights / weights.max()
        self._due = scaled * (epoch_size / scaled.sum())

    def due(self, buckets: Buckets) -> NDArray[np.float64]:
        return buckets.totals(self._due)

    def batch_bound(self, buckets: Buckets, *, drop_last: bool) -> int:
        sure, more = map(buckets.totals, self._parts())
        counts = sure + (np.floor(more * (1 - 1e-6)) if drop_last else np.ceil(more * (1 + 1e-6)))
        return min(buckets.batches(counts.astype(np.int64), drop_last=drop_last), self.epoch_size)

    def draw(self, how: Draw) -> Order:
        """Return an epoch's positions, with each sample's copies spread evenly over it."""
        key, size = derive(how.key, 2, how.epoch), len(self._due)
        counts = self._counts(key, how.buckets)
        samples, copies = numbered(counts)
        phases = (samples + 0.5) / size
        if how.shuffles:
            phases = fractions(derive(key, 2), np.arange(len(samples)))
            few, places = counts[samples] <= _FEW_COPIES, np.empty(size)
            for copy in range(copies[few].max(initial=-1) + 1):
                order = shuffled(size, how.shuffles[0], derive(key, 3, copy)).take(0, size)
                places[order] = (np.arange(size) + 0.5) / size
                chosen = few & (copies == copy)
                phases[chosen] = places[samples[chosen]]
        times = (copies + phases) / counts[samples]
        return Listed(len(samples), compact(samples[np.argsort(times, kind="stable")], size))

    def _parts(self) -> tuple[Ints, NDArray[np.float64]]:
        """Return each sample's guaranteed number of copies, and its probability of one more."""
        whole = np.floor(self._due + _ROUNDING).astype(np.int64)
        return whole, np.where(self._due - whole > _ROUNDING, self._due - whole, 0)

    def _counts(self, key: int, buckets: Buckets | None) -> Ints:
        """Return each sample's copies in an epoch, by systematic sampling in a random order."""
        counts, odds = self._parts()
        if left := self.epoch_size - int(counts.sum()):
            order = permutations(derive(key, 0), len(counts))[0]
            if buckets is not None:  # keep each bucket within one sample of its expected count
                order = order[np.argsort(buckets.of[order], kind="stable")]
            ends = odds[order].cumsum()
            marks = np.floor(ends / ends[-1] * left + fractions(derive(key, 1), np.arange(1)))
            counts[order] += np.diff(marks.clip(max=left).astype(np.int64), prepend=0)
        return counts
