"""Draw an epoch from several sources, each of which continues its own endless sequence."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from shardpipe.plan.buckets import Buckets
from shardpipe.plan.draws import Ints, compact, derive, draws, permutations
from shardpipe.plan.order import Blocks, Listed, shuffled

_SMALL_SOURCE = 4096  # its passes are shuffled many at a time


class Blend:
    """Sources that lie end to end among the positions, and their shares of an epoch."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], epoch_size: int) -> None:
        self.epoch_size = epoch_size
        self.edges: list[int] = np.cumsum([0, *sizes]).tolist()
        self._sizes = list(sizes)
        self._weights = [Fraction(weight) for weight in weights]

    def drawn_before(self, epoch: int) -> list[int]:
        """Count each source's draws in earlier epochs. No count ever falls as epochs go on."""
        left, counts = epoch * self.epoch_size, []
        for source, weight in enumerate(self._weights):
            counts.append(round(left * weight / sum(self._weights[source:])))
            left -= counts[-1]
        return counts

    def draw(
        self,
        epoch: int,
        key: int,
        blocks: Sequence[Blocks | None] | None,
        buckets: Buckets | None,
    ) -> Ints:
        """Return an epoch's positions, sources evenly interleaved. No `blocks` is no shuffle."""
        positions, times = [], []
        spans = zip(self.drawn_before(epoch), self.drawn_before(epoch + 1), strict=True)
        for source, (start, stop) in enumerate(spans):
            if start < stop:
                drawn = self._sequence(source, start, stop, derive(key, 0, source), blocks, buckets)
                positions.append(compact(drawn + self.edges[source], self.edges[-1]))
                turns = np.arange(stop - start)
                jitter = (draws(derive(key, 1, source), turns + start) >> np.uint64(11)) * 2.0**-53
                times.append((turns + jitter) / (stop - start))
        return np.concatenate(positions)[np.argsort(np.concatenate(times), kind="stable")]

    def batch_bound(self, buckets: Buckets, *, drop_last: bool) -> int:
        """Bound any epoch's number of batches: from above or, for `drop_last`, from below."""
        total = error = 0.0
        for source, size in enumerate(self._sizes):
            of = np.sort(self._buckets_of(source, buckets))
            load = np.cumsum(np.append(0, np.tile(1 / buckets.batch_sizes[of[_spread(of)]], 2)))
            share = self.epoch_size * self._weights[source] / sum(self._weights)
            slack = min(source + 1, len(self._sizes) - 1)  # rounding adds up along the sources
            count = math.ceil(share) - slack if drop_last else math.floor(share) + slack
            passes, rest = divmod(max(count, 0), size)
            stretches = load[rest : rest + size] - load[:size]
            total += passes * load[size] + (stretches.min() if drop_last else stretches.max())
            error += (passes + 1) * load[size] * size * 2.0**-52  # of so long a sum of floats
        unfilled = float((1 - 1 / buckets.batch_sizes).sum()) + 1e-6 + error
        if drop_last:
            return max(0, math.ceil(total - unfilled))
        return min(self.epoch_size, math.floor(total + unfilled))

    def _buckets_of(self, source: int, buckets: Buckets) -> Ints:
        return buckets.of[self.edges[source] : self.edges[source + 1]]

    def _sequence(
        self,
        source: int,
        start: int,
        stop: int,
        key: int,
        blocks: Sequence[Blocks | None] | None,
        buckets: Buckets | None,
    ) -> Ints:
        size = self._sizes[source]
        first, last = start // size, -(-stop // size)
        if size <= _SMALL_SOURCE:
            count = last - first
            plain = np.broadcast_to(np.arange(size), (count, size))
            passes = permutations(key, size, first, count) if blocks else plain
        else:
            orders = {
                turn * size: shuffled(size, blocks[source], derive(key, turn))
                if blocks
                else Listed(size)
                for turn in range(first, last)
            }
            if buckets is None:  # then a huge source need not be worked out whole
                cuts = (
                    (max(start - at, 0), min(stop - at, size), each) for at, each in orders.items()
                )
                return np.concatenate([order.take(low, high) for low, high, order in cuts])
            passes = np.stack([order.take(0, size) for order in orders.values()])
        if buckets is not None:
            # Every pass visits the buckets in one even pattern, so that all epochs need nearly
            # the same number of batches, whichever stretch of the sequence they get.
            of = self._buckets_of(source, buckets)
            grouped = np.argsort(of[passes], axis=1, kind="stable")
            passes = np.take_along_axis(passes, grouped[:, _spread(np.sort(of))], axis=1)
        return passes.reshape(-1)[start - first * size : stop - first * size]


def _spread(sorted_buckets: Ints) -> Ints:
    """Return the order that spreads each bucket's samples evenly over a pass."""
    counts = np.bincount(sorted_buckets)
    turns = np.arange(len(sorted_buckets)) - (np.cumsum(counts) - counts)[sorted_buckets]
    return np.argsort((turns + 0.5) / counts[sorted_buckets], kind="stable")
