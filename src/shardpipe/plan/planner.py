"""Put order, mixing, batching and resuming together, and remember the results."""

import copy
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from shardpipe.errors import StateError
from shardpipe.plan.batches import (
    Batches,
    BucketBatches,
    FixedBatches,
    GreedyBatches,
    Sizing,
    fixed_steps,
    steps_for,
)
from shardpipe.plan.buckets import Buckets, Lengths, capacity, count_batches, make_buckets
from shardpipe.plan.draws import Ints, derive, permutations, permute
from shardpipe.plan.mixing import Blend
from shardpipe.plan.order import Blocks, Listed, Order, shuffled, without
from shardpipe.plan.state import MAX_RESIZES, History, Position, malformed

_STEPS_AT_ONCE = 64
_SLOW_TO_PLAN = 100_000  # samples
_ORDER, _MIX = 0, 1
_NEAR_STEPS = 64  # before and after a step, whose samples are in the cache or on their way
_MOST_FAR_TRIES = 10_000


class Step(NamedTuple):
    """One rank's batch."""

    positions: Ints
    slots: Ints  # tell apart the occurrences of one position in an epoch
    real: int  # the samples after this many are fillers


class Epoch:
    """An epoch under one sizing. What is left after a resize takes the epoch's last steps."""

    def __init__(self, batches: Batches, whole_steps: int, size: int, drawn: Ints | None) -> None:
        self.batches = batches
        self._size = size
        self.first = max(0, whole_steps - batches.steps)
        self.stop = self.first + batches.steps
        self.drawn = drawn
        self._chunk: tuple[int, int, Ints, list[int]] | None = None

    def step(self, rank: int, step: int) -> Step:
        """Return one batch, fillers included."""
        step -= self.first
        start = step - step % _STEPS_AT_ONCE
        chunk = self._chunk  # read once: another thread may replace it
        if chunk is None or chunk[:2] != (rank, start):
            span = self.batches.span(rank, start, min(start + _STEPS_AT_ONCE, self.batches.steps))
            self._chunk = chunk = rank, start, span.samples, [0, *span.sizes.cumsum().tolist()]
        samples, edges = chunk[2:]
        slots = samples[edges[step - start] : edges[step - start + 1]]
        real = len(slots)
        if fillers := self.batches.filled_size(step, real) - real:
            slots = np.append(slots, self.batches.order.take(0, 1).repeat(fillers))
        return Step(self._positions(slots), slots, real)

    def positions(self, rank: int, start: int, stop: int) -> Ints:
        """Return the positions that these steps read, in order."""
        span = self.batches.span(rank, start - self.first, stop - self.first)
        return self._positions(span.samples)

    def stand_ins(self, rank: int, step: int, size: int, key: int) -> Iterator[tuple[int, int]]:
        """Yield positions that could fill a place in a batch, each with its `Batches.capacity`.

        First come some from the rank's nearby steps in the same window that fit a batch of `size`,
        the longest first, and then any of the whole epoch.
        """
        batches, step = self.batches, step - self.first
        cuts = batches.window_steps(rank)
        start = max(cuts[cuts <= step].max(initial=0), step - _NEAR_STEPS)
        stop = min(cuts[cuts > step].min(initial=batches.steps), step + _NEAR_STEPS)
        near = batches.span(rank, int(start), int(stop)).samples
        near = near[permutations(derive(key, 0), len(near))[0]]
        room = batches.capacity(near)
        order = np.argsort(room, kind="stable")
        order = order[room[order] >= size][: 32 + 8 * size]
        yield from zip(self._positions(near[order]).tolist(), room[order].tolist(), strict=True)
        # A small epoch is gone through several times, since a transform may skip at random.
        turns = np.arange(min(4 * self._size, _MOST_FAR_TRIES)) % self._size
        far = permute(derive(key, 1), self._size, turns)
        yield from zip(self._positions(far).tolist(), batches.capacity(far).tolist(), strict=True)

    def stretches(self, rank: int, longest: int) -> list[int]:
        """Cut a rank's steps into stretches, at windows where it can, to keep blocks whole."""
        windows = self.batches.window_steps(rank) + self.first
        cuts = [
            self.first,
            *windows[(windows > self.first) & (windows < self.stop)].tolist(),
            self.stop,
        ]
        ends = [self.first]
        for cut, following in itertools.pairwise([*cuts[1:], math.inf]):
            if following - ends[-1] > longest:
                pieces = max(1, round((cut - ends[-1]) / longest))
                ends += np.linspace(ends[-1], cut, pieces + 1).astype(int)[1:].tolist()
        return ends

    def _positions(self, slots: Ints) -> Ints:
        return slots if self.drawn is None else self.drawn[slots]


class Planner:
    """Plans for one dataset or mixture, seed and way of shuffling.

    `blocks` has an entry per source, or is None for no shuffle.
    """

    def __init__(
        self,
        size: int,
        seed: int,
        blocks: Sequence[Blocks | None] | None,
        lengths: Callable[[str], Lengths],
        blend: Blend | None = None,
    ) -> None:
        self.size = blend.epoch_size if blend else size
        self._seed = seed
        self._blocks = blocks
        self._lengths = lengths
        self._blend = blend
        self.in_order = blocks is None and blend is None  # then all epochs are the same
        self._buckets: dict[Sizing, Buckets] = {}
        self._steps: dict[Sizing, int] = {}
        self._epochs: dict[tuple[int, Sizing, History], Epoch | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_epochs": {}}

    def __deepcopy__(self, _: object) -> Self:
        return copy.copy(self)  # its arrays never change

    def steps(self, sizing: Sizing) -> int:
        """Return the steps of a whole epoch, which are the same in all."""
        if sizing not in self._steps:
            if sizing.budget is None:
                steps = fixed_steps(self.size, sizing)
            elif self.in_order:
                batches = self._batches(Listed(self.size), sizing, None, None)
                self._epochs[0, sizing, ()] = Epoch(batches, batches.steps, self.size, None)
                steps = batches.steps
            else:
                buckets, drop = self.buckets(sizing), sizing.drop_last
                if self._blend:
                    count = self._blend.batch_bound(buckets, drop_last=drop)
                else:
                    count = count_batches(buckets.counts, buckets.batch_sizes, drop_last=drop)
                steps = steps_for(count, sizing)
            self._steps[sizing] = steps
        return self._steps[sizing]

    def prepare(self, sizing: Sizing) -> None:
        """Do the work that needs no world size now, so that forked workers share the result."""
        if sizing.budget is not None and not self.in_order:
            self.buckets(sizing)

    def buckets(self, sizing: Sizing) -> Buckets:
        """Return the length buckets of a sizing with a budget."""
        assert sizing.budget is not None and sizing.length is not None
        key = replace(sizing, world_size=1)
        if key not in self._buckets:
            lengths, limit = self._lengths(sizing.length), sizing.batch_size or self.size
            self._buckets[key] = make_buckets(lengths, sizing.budget, limit, all_fill=key.drop_last)
        return self._buckets[key]

    def epoch(self, epoch: int, sizing: Sizing, history: History = ()) -> Epoch:
        """Plan an epoch, or what `history` has left of it."""
        self.steps(sizing)
        key = 0 if self.in_order else epoch, sizing, history
        plan = self._epochs.get(key)
        if plan is None:
            plan = self._plan(*key)
            later = {
                other: each for other, each in [*self._epochs.items()] if other[0] == epoch + 1
            }
            self._epochs = {**later, key: plan}
        return plan

    def plan_ahead(self, epoch: int, sizing: Sizing) -> None:
        """Start planning a large epoch in the background, so that it begins without a pause."""
        key = epoch, sizing, ()
        if self.in_order or self.size < _SLOW_TO_PLAN or key in self._epochs:
            return
        self._epochs[key] = None

        def work() -> None:  # takes no lock, so a fork meanwhile is harmless
            plan = self._plan(*key)
            self._epochs[key] = plan

        threading.Thread(target=work, daemon=True).start()

    def resize(self, position: Position, sizing: Sizing) -> Position:
        """Return the same place in the epoch, counted under another sizing."""
        epoch, history, old = position.epoch, position.history, position.sizing
        if old is None or old == sizing:
            return replace(position, sizing=sizing)
        if taken := position.step - self.bounds(position)[0]:
            history = (*history, (old, taken))
        if len(history) > MAX_RESIZES:
            raise StateError(
                f"This epoch has been resumed at {MAX_RESIZES} different sizes, which is the limit. "
                f"Finish it at world size {old.world_size} with the batch limits it had."
            )
        moved = Position(epoch, 0, sizing, history)
        return replace(moved, step=self.bounds(moved)[0])

    def bounds(self, position: Position) -> tuple[int, int]:
        """Return the first step of a position's epoch, and the one after its last."""
        assert position.sizing is not None
        if not position.history:
            return 0, self.steps(position.sizing)
        epoch = self.epoch(position.epoch, position.sizing, position.history)
        return epoch.first, epoch.stop

    def _plan(self, epoch: int, sizing: Sizing, history: History) -> Epoch:
        original = history[0][0] if history else sizing
        drawn = None
        order: Order = Listed(self.size)
        if self._blend:
            buckets = None if original.budget is None else self.buckets(original)
            drawn = self._blend.draw(epoch, derive(self._seed, _MIX), self._blocks, buckets)
        elif self._blocks:
            order = shuffled(self.size, self._blocks[0], derive(self._seed, _ORDER, epoch))
        steps: int | None = self.steps(original)
        for old, taken in history:
            batches = self._batches(order, old, drawn, steps)
            if taken > batches.steps:
                raise malformed(f"it counts {taken:,} steps where there are {batches.steps:,}")
            order, steps = without(order, batches.consumed(taken), self.size), None
        return Epoch(
            self._batches(order, sizing, drawn, steps), self.steps(sizing), self.size, drawn
        )

    def _batches(
        self, order: Order, sizing: Sizing, drawn: Ints | None, steps: int | None
    ) -> Batches:
        if sizing.budget is None or sizing.length is None:
            return FixedBatches(order, sizing, shuffle=self._blocks is not None)
        if self.in_order:
            lengths, budget = self._lengths(sizing.length), sizing.budget
            limit = sizing.batch_size or self.size
            return GreedyBatches(order, sizing, lambda some: capacity(lengths[some], budget, limit))
        buckets = self.buckets(sizing)
        if drawn is not None:
            buckets = buckets._replace(of=buckets.of[drawn])
        return BucketBatches(order, sizing, buckets, steps)
