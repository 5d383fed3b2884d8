"""Tell remote storage what a lane reads next."""

import bisect

from shardpipe.dataset.view import View
from shardpipe.plan.draws import Ints
from shardpipe.plan.planner import Epoch


class Lookahead:
    """Keeps the present stretch of steps, and the one after, announced."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._has_read = False
        self._lane: object = None
        self._stretches: list[int] = []
        self._step = self._until = 0  # when it last announced, and up to which step

    def before(self, lane: object, positions: Ints) -> None:
        """Have samples that were not announced fetched at once, not member after member."""
        if lane != self._lane:
            self._view.prefetch(positions)

    def after(self, lane: object, epoch: Epoch, rank: int, step: int, step_bytes: float) -> None:
        """Announce what follows a step that has been read."""
        # Not at once, so that fetching ahead takes neither network nor cores from a first batch.
        if not self._has_read:
            self._has_read = True
            return
        if lane != self._lane or step < self._step:
            longest = max(1, int(self._view.prefetch_bytes / step_bytes))
            self._lane, self._until = lane, step + 1
            self._stretches = epoch.stretches(rank, longest)
        self._step, current = step, bisect.bisect(self._stretches, step)
        for end in self._stretches[current : current + 2]:
            if self._until < end:
                self._view.prefetch(epoch.positions(rank, max(self._until, step + 1), end))
                self._until = end
