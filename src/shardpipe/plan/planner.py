"""Put order, mixing, batching and resuming together, and remember the results."""

import copy
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from shardpipe.errors import StateError
from shardpipe.plan.batches import (
    Batches,
    BucketBatches,
    FixedBatches,
    GreedyBatches,
    Layout,
    fixed_steps,
    steps_for,
)
from shardpipe.plan.buckets import Buckets, Lengths, capacity, count_batches, make_buckets
from shardpipe.plan.draws import Ints, derive
from shardpipe.plan.mixing import Blend
from shardpipe.plan.order import Blocks, Listed, Order, shuffled, without
from shardpipe.plan.state import MAX_RESIZES, History, Position, malformed

_STEPS_AT_ONCE = 64
_SLOW_TO_PLAN = 100_000  # samples
_ORDER, _MIX = 0, 1


class Step(NamedTuple):
    """One rank's batch."""

    positions: Ints
    slots: Ints  # tell apart the occurrences of one position in an epoch
    real: int  # the samples after this many are fillers


class Epoch:
    """An epoch under one layout. What is left after a resize takes the epoch's last steps."""

    def __init__(self, batches: Batches, whole_steps: int, drawn: Ints | None) -> None:
        self.batches = batches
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
        self._in_order = blocks is None and blend is None  # then all epochs are the same
        self._buckets: dict[Layout, Buckets] = {}
        self._steps: dict[Layout, int] = {}
        self._epochs: dict[tuple[int, Layout, History], Epoch | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_epochs": {}}

    def __deepcopy__(self, _: object) -> Self:
        return copy.copy(self)  # its arrays never change

    def steps(self, layout: Layout) -> int:
        """Return the steps of a whole epoch, which are the same in all."""
        if layout not in self._steps:
            if layout.budget is None:
                steps = fixed_steps(self.size, layout)
            elif self._in_order:
                batches = self._batches(Listed(self.size), layout, None, None)
                self._epochs[0, layout, ()] = Epoch(batches, batches.steps, None)
                steps = batches.steps
            else:
                buckets, drop = self.buckets(layout), layout.drop_last
                if self._blend:
                    count = self._blend.batch_bound(buckets, drop_last=drop)
                else:
                    count = count_batches(buckets.counts, buckets.batch_sizes, drop_last=drop)
                steps = steps_for(count, layout)
            self._steps[layout] = steps
        return self._steps[layout]

    def prepare(self, layout: Layout) -> None:
        """Do the work that needs no world size now, so that forked workers share the result."""
        if layout.budget is not None and not self._in_order:
            self.buckets(layout)

    def buckets(self, layout: Layout) -> Buckets:
        """Return the length buckets of a layout with a budget."""
        assert layout.budget is not None and layout.length is not None
        key = replace(layout, world_size=1)
        if key not in self._buckets:
            lengths, limit = self._lengths(layout.length), layout.batch_size or self.size
            self._buckets[key] = make_buckets(lengths, layout.budget, limit, all_fill=key.drop_last)
        return self._buckets[key]

    def epoch(self, epoch: int, layout: Layout, history: History = ()) -> Epoch:
        """Plan an epoch, or what `history` has left of it."""
        self.steps(layout)
        key = 0 if self._in_order else epoch, layout, history
        plan = self._epochs.get(key)
        if plan is None:
            plan = self._plan(*key)
            later = {
                other: each for other, each in [*self._epochs.items()] if other[0] == epoch + 1
            }
            self._epochs = {**later, key: plan}
        return plan

    def plan_ahead(self, epoch: int, layout: Layout) -> None:
        """Start planning a large epoch in the background, so that it begins without a pause."""
        key = epoch, layout, ()
        if self._in_order or self.size < _SLOW_TO_PLAN or key in self._epochs:
            return
        self._epochs[key] = None

        def work() -> None:  # takes no lock, so a fork meanwhile is harmless
            plan = self._plan(*key)
            self._epochs[key] = plan

        threading.Thread(target=work, daemon=True).start()

    def resize(self, position: Position, layout: Layout) -> Position:
        """Return the same place in the epoch, counted under another layout."""
        epoch, history, old = position.epoch, position.history, position.layout
        if old is None or old == layout:
            return replace(position, layout=layout)
        if taken := position.step - self.bounds(position)[0]:
            history = (*history, (old, taken))
        if len(history) > MAX_RESIZES:
            raise StateError(
                f"This epoch has been resumed at {MAX_RESIZES} different sizes, which is the limit. "
                f"Finish it at world size {old.world_size} with the batch limits it had."
            )
        moved = Position(epoch, 0, layout, history)
        return replace(moved, step=self.bounds(moved)[0])

    def bounds(self, position: Position) -> tuple[int, int]:
        """Return the first step of a position's epoch, and the one after its last."""
        assert position.layout is not None
        if not position.history:
            return 0, self.steps(position.layout)
        epoch = self.epoch(position.epoch, position.layout, position.history)
        return epoch.first, epoch.stop

    def _plan(self, epoch: int, layout: Layout, history: History) -> Epoch:
        original = history[0][0] if history else layout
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
        return Epoch(self._batches(order, layout, drawn, steps), self.steps(layout), drawn)

    def _batches(
        self, order: Order, layout: Layout, drawn: Ints | None, steps: int | None
    ) -> Batches:
        if layout.budget is None or layout.length is None:
            return FixedBatches(order, layout, shuffle=self._blocks is not None)
        if self._in_order:
            lengths, budget = self._lengths(layout.length), layout.budget
            limit = layout.batch_size or self.size
            return GreedyBatches(order, layout, lambda some: capacity(lengths[some], budget, limit))
        buckets = self.buckets(layout)
        if drawn is not None:
            buckets = buckets._replace(of=buckets.of[drawn])
        return BucketBatches(order, layout, buckets, steps)
