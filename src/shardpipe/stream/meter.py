"""Time a pipeline's stages, and report what it is working on when a batch takes too long."""

import contextlib
import logging
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from shardpipe.errors import WorkerError
from shardpipe.reading.view import View

STAGES = ("read", "decode", "transform", "collate")
WARN_SECONDS = 30
#: Waits are counted in ticks and not by the clock, so that a suspended job does not time out.
TICK_SECONDS = 0.25

log = logging.getLogger("shardpipe")


class Meter:
    """One process's seconds in each stage, and the step and sample that it is working on.

    `doing` holds the step and the sample's position. A worker keeps it in shared memory.
    """

    def __init__(self, seconds: defaultdict[str, float] | None = None, doing: Any = None) -> None:
        self.seconds = defaultdict(float) if seconds is None else seconds
        self.doing = [-1, -1] if doing is None else doing
        self._since = 0.0

    def begin(self, step: int) -> None:
        """Start on a step, and start the clock."""
        self.doing[0], self.doing[1], self._since = step, -1, perf_counter()

    def work_on(self, position: int) -> None:
        """Start on the sample at a position; -1 stands for the batch as a whole."""
        self.doing[1] = position

    def lap(self, stage: str) -> None:
        """Add the time since the last call to a stage's total."""
        now = perf_counter()
        self.seconds[stage] += now - self._since
        self._since = now


class Wait:
    """A wait for one batch. It warns after 30 s, 60 s, 120 s and so on, and raises at `timeout`."""

    def __init__(self, view: View, doing: Any, timeout: float | None = None) -> None:
        self._view = view
        self._doing = doing
        self._timeout = timeout
        self.restart()

    def restart(self) -> None:
        self._step, self._waited, self._warn_at = self._doing[0], 0.0, WARN_SECONDS

    def tick(self, who: str, stack: Callable[[], str]) -> None:
        """Count a tick, unless the work has moved on to another batch."""
        if self._doing[0] != self._step:
            self.restart()
        self._waited += TICK_SECONDS
        if self._timeout is not None and self._waited >= self._timeout:
            raise WorkerError(
                f"No batch came within timeout={self._timeout:g} s. {self._activity(who)} Fix the "
                f"cause of the delay, or raise the timeout.\n{stack()}"
            )
        if self._waited >= self._warn_at:
            log.warning("No batch for %g s. %s\n%s", self._warn_at, self._activity(who), stack())
            self._warn_at *= 2

    def _activity(self, who: str) -> str:
        step, position = self._doing
        if step < 0:
            return f"{who} has not started on a batch."
        sample = "" if position < 0 else f", sample {self._view.key(position)!r}"
        return f"{who} is at step {step}{sample}."


def watched(results: Iterator[Any], view: View, meter: Meter) -> Iterator[Any]:
    """Yield results made in this process, while a thread warns of any that takes too long."""
    wait, done, asking = Wait(view, meter.doing), threading.Event(), list[int]()

    def stack() -> str:
        frames = sys._current_frames()  # noqa: SLF001
        return "".join(line for each in asking for line in traceback.format_stack(frames[each]))

    def watch() -> None:
        while not done.wait(TICK_SECONDS):
            if asking:
                wait.tick("The training process itself", stack)
            else:
                wait.restart()

    threading.Thread(target=watch, name="shardpipe-watch", daemon=True).start()
    try:
        with contextlib.suppress(StopIteration):
            while True:
                asking.append(threading.get_ident())
                box = [next(results)]
                asking.clear()
                yield box.pop()
    finally:
        done.set()
