"""Hold only the rows of a large index that a rank needs now, and load the next in the background.

An excerpt is the index rows of some consecutive steps.
"""

import contextlib
import os
import threading
from typing import Any, NamedTuple

import numpy as np

from shardpipe.errors import ShardpipeError
from shardpipe.plan.draws import Ints
from shardpipe.reading.view import View
from shardpipe.stream.schedule import Lane, Schedule

#: Rows of the index. The first excerpt is small, so that the first batch comes soon.
_FIRST_ROWS, _GROWTH, _MOST_ROWS = 1 << 11, 4, 1 << 18


class _Steps(NamedTuple):
    lane: Lane
    start: int
    stop: int
    beyond: int  # how many steps after `stop` are included too, for prefetching

    def include(self, lane: Lane, step: int) -> bool:
        return self.start <= step < self.stop and self.lane == lane


class _Excerpt(NamedTuple):
    steps: _Steps
    positions: Ints  # ascending
    view: View  # of only those positions


class Excerpts:
    """One process's excerpts. Rows outside them can still be read, but only a batch at a time."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._owner = os.getpid()
        self._rows = _FIRST_ROWS
        self._current: _Excerpt | None = None
        self._next: tuple[_Steps, threading.Thread, list[_Excerpt]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Excerpts, (self._schedule,)

    def reach(self, lane: Lane, step: int, beyond: int) -> None:
        """Make sure that the rows of a step are loaded, and those of the `beyond` steps after it."""
        is_loaded = self._current and self._current.steps.include(lane, step)
        if is_loaded or not self._schedule.view.is_lazy:
            return
        following, self._current, self._next = self._next, None, None
        if following and self._owner == os.getpid() and following[0].include(lane, step):
            following[1].join()
            self._current = next(iter(following[2]), None)
        if self._current is None:
            self._rows = _FIRST_ROWS
            self._current = self._load(self._steps(lane, step, min(beyond, 64)))
        self._rows = min(self._rows * _GROWTH, _MOST_ROWS)
        start = self._schedule.following(lane, self._current.steps.stop)
        steps, box = self._steps(*start, beyond), list[_Excerpt]()
        thread = threading.Thread(target=self._load_into, args=(steps, box), name="shardpipe-index")
        self._owner, self._next = os.getpid(), (steps, thread, box)
        thread.start()

    def find(self, positions: Ints) -> tuple[View, Ints]:
        """Return a view that has the samples at these positions, and their positions in that view."""
        for excerpt in filter(None, (self._current, *(self._next[2] if self._next else ()))):
            places = excerpt.positions.searchsorted(positions)
            if np.array_equal(excerpt.positions.take(places, mode="clip"), positions):
                return excerpt.view, places
        return self._schedule.view, positions

    def _steps(self, lane: Lane, start: int, beyond: int) -> _Steps:
        rows_per_step = self._schedule.samples_per_step(lane) * self._schedule.view.rows_per_sample
        count = max(1, int(self._rows / rows_per_step))
        return _Steps(lane, start, min(start + count, lane.stop), beyond)

    def _load_into(self, steps: _Steps, box: list[_Excerpt]) -> None:
        with contextlib.suppress(ShardpipeError):  # raised again if these rows are needed
            box.append(self._load(steps))

    def _load(self, steps: _Steps) -> _Excerpt:
        lane, plan = steps.lane, self._schedule.plan(steps.lane)
        first, last = (lane.virtual(each)[1] for each in (steps.start, steps.stop + steps.beyond))
        each_lane = [plan.positions(rank, first, min(last + 1, plan.stop)) for rank in lane.ranks]
        positions = np.unique(np.concatenate([[0], *each_lane]))  # never empty
        view = self._schedule.view.narrowed(positions)
        view.load()
        return _Excerpt(steps, positions, view)
