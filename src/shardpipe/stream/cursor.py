"""The one place where a position is kept, and the one loop that delivers batches and moves it.

A `Cursor` holds the position that was last set, and the latest `Pass`, which is one iteration. Where
the next pass starts follows from those two, in `Cursor.upcoming`.
"""

import copy
import gc
import itertools
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import Any, Self

from msgspec.structs import replace
from torch.utils.data import get_worker_info

from shardpipe.errors import StateError, UsageError
from shardpipe.plan.state import Position
from shardpipe.stream.agreement import Agreement
from shardpipe.stream.meter import log
from shardpipe.stream.pipeline import BatchResult
from shardpipe.stream.samples import too_damaged
from shardpipe.stream.schedule import Schedule

#: Marks the state of a single worker of a `StatefulDataLoader`.
_ONE_WORKER = "one_worker"

_uses = itertools.count()


class Pass:
    """One iteration: where it began, and how far it has come.

    In a `DataLoader`'s worker, it has only that worker's steps, since those are asked in turn.
    """

    def __init__(self, schedule: Schedule, position: Position, *, follows_look: bool) -> None:
        self.start, self.lane = schedule.start(position)
        worker = get_worker_info()
        self._in_worker = worker is not None
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        self.steps = range(self.start.step + number, self.lane.stop, workers)
        #: The first step that has not been delivered.
        self.step = self.start.step
        #: False if the trainer gets something other than the batches in order, so `step` is unknown.
        self.is_counted = True
        self.is_open = True
        self.has_ended = False
        #: Whether `set_epoch` has chosen this pass's epoch again since its latest batch.
        self.is_rewound = False
        self.follows_look = follows_look
        #: Counts the trainer's batches, if a `DataLoader` makes them out of this pass's items.
        self.outer_count: Callable[[], int] | None = None
        self.asked = 0
        self._process = os.getpid()
        self._agreement = Agreement.of(schedule, self.start)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "is_open": False, "_agreement": None, "outer_count": None}

    @property
    def is_look(self) -> bool:
        """Whether only one batch was asked for, as by `next(iter(loader))`."""
        return self.asked <= 1 and not self.has_ended and self.start.step < self.lane.stop

    @property
    def position(self) -> Position:
        """The position after the last batch that was delivered."""
        if self.has_ended and not self._in_worker:  # other workers may not have ended
            return self.start.at(self.start.epoch + 1)
        return replace(self.start, step=self.step)

    def deliver(
        self, results: Iterator[BatchResult], max_errors: int, totals: defaultdict[str, float]
    ) -> Iterator[Any]:
        """Yield the batches of `steps`, and add their counts and seconds to `totals`."""
        errors, asked = 0, perf_counter()
        for _ in self.steps:
            self.ask()
            try:
                # In a list, because a variable would keep the batch's memory for one more step.
                box = [next(results)]
            finally:  # another thread may have closed or moved the Loader
                self._check_open()
            for error in box[0].damage:
                if (errors := errors + 1) > max_errors:
                    raise too_damaged(error, max_errors)
                log.warning("Dropped sample %d of %d allowed: %s", errors, max_errors, error)
            totals["batches"] += 1
            totals["samples"] += len(box[0].fillers)
            totals["skipped"] += len(box[0].lost) - len(box[0].damage)
            totals["damaged"] += len(box[0].damage)
            self.count()
            handed = perf_counter()
            totals["waited"] += handed - asked
            yield box.pop().batch
            asked = perf_counter()
            totals["trainer"] += asked - handed
        self.end()

    def ask(self) -> None:
        """Note that the trainer wants another batch, and raise if this pass must not give one."""
        self._check_open()
        before = self.asked
        self.asked = self.outer_count() + 1 if self.outer_count else before + 1
        if self._agreement and self.asked > max(before, 1):
            self._agreement.check()

    def count(self) -> None:
        """Note that a batch is being delivered."""
        stop = self.lane.stop
        self.step = min(self.step + self.steps.step, stop) if self.is_counted else stop
        self.is_rewound = False

    def end(self) -> None:
        """Note that the trainer has asked beyond the last batch."""
        self.step, self.has_ended = self.lane.stop, True
        if self._agreement:
            self._agreement.check(last=True)
        self.close()

    def close(self) -> None:
        self.is_open, self._agreement = False, None

    def _check_open(self) -> None:
        if self._process != os.getpid():  # a forked child would take batches meant for its parent
            raise UsageError(
                "This iterator was started before the process forked. Start a new iteration here."
            )
        if not self.is_open:
            raise UsageError(
                "This iterator's Stream or Loader has since failed, or was since closed, set to "
                "another position or iterated anew. Call set_epoch and load_state_dict before "
                "iter(), and start a new iteration. To run two at once, use two Loaders."
            ) from None


class Cursor:
    def __init__(self, schedule: Schedule, position: Position) -> None:
        self.schedule = schedule
        self.latest: Pass | None = None
        #: Whether a state was ever loaded.
        self.restored = False
        #: The process that has set the position since the latest pass began, if one has.
        self.set_by: int | None = None
        self.last_use = next(_uses)
        self._set = position  # where `set_epoch` of the current epoch leads

    @property
    def position(self) -> Position:
        return self.latest.position if self.latest else self._set

    @property
    def upcoming(self) -> Position:
        """Where a pass would start now."""
        latest, shuffles = self.latest, self.schedule.identity.shuffle
        if latest is None or latest.is_rewound:
            return self._set
        if latest.is_look and not (shuffles and latest.follows_look):
            return latest.start
        if latest.step == latest.lane.stop:
            return latest.start.at(latest.start.epoch + 1)
        return latest.position if shuffles else latest.start.at(latest.start.epoch)

    @property
    def next_batch(self) -> Position:
        """Where the next batch comes from: the open pass, or else the upcoming one."""
        if self.latest and self.latest.is_open:
            return self.schedule.rolled_over(self.latest.position)
        return self.upcoming

    def steps_left(self) -> int:
        """Return how many batches remain of the next batch's epoch."""
        position, lane = self.schedule.start(self.next_batch)
        return lane.stop - position.step

    def begin(self) -> Pass:
        """Start a pass, which ends the one before."""
        self.schedule.place.check_split()
        before, position = self.latest, self.upcoming
        if before:
            before.close()
        follows_look = bool(before and before.is_look and not before.is_rewound)
        self.latest = Pass(self.schedule, position, follows_look=follows_look)
        self.set_by, self.last_use = None, next(_uses)
        if not position.has_begun:
            self._set = position
        return self.latest

    def move(self, position: Position) -> None:
        """Have the next pass start here."""
        if self.latest:
            self.latest.close()
        self._set, self.latest, self.set_by = position, None, os.getpid()
        self.last_use = next(_uses)

    def seek(self, epoch: int, step: int | None) -> None:
        """Carry out `set_epoch`."""
        latest, self.set_by = self.latest, os.getpid()
        if position := self.schedule.seek(latest.start if latest else self._set, epoch, step):
            self.move(position)
        elif latest and latest.step == latest.lane.stop and not latest.is_look:
            self.move(latest.start.at(epoch))
        elif latest and latest.is_open:  # its iterator may still go on
            latest.is_rewound = True
        else:
            self.move(self._set)

    def state(self, *, roll_over: bool) -> dict[str, Any]:
        """Return the saved state. With `roll_over`, an epoch's end is the next one's start."""
        if self.latest and not (self.latest.is_counted or self.latest.has_ended):
            raise UsageError(
                "This Stream's batches are read ahead, reordered or regrouped on their way, "
                "so it cannot know how many have reached you. Use shardpipe.Loader or "
                "StatefulDataLoader, and save its state."
            )
        position = self.schedule.rolled_over(self.position) if roll_over else self.position
        return self.schedule.state(position) | ({_ONE_WORKER: True} if get_worker_info() else {})

    def restore(self, state: Mapping[str, Any], *, strict: bool, roll_over: bool) -> None:
        """Move to a saved state, if it can be resumed here."""
        position = self.schedule.parse(state, strict=strict)
        if state.get(_ONE_WORKER):
            sizing = self.schedule.sizing
            if not get_worker_info() or position.sizing not in (None, sizing):
                raise StateError(
                    "The state is from one worker of a StatefulDataLoader, and resumes only in such "
                    f"a worker with the same sizes. It has {position.sizing}, and this stream has "
                    f"{sizing}. Resume as it was saved. To change the world size or batch size, "
                    "save the state of a shardpipe.Loader."
                )
        self.move(self.schedule.rolled_over(position) if roll_over else position)
        self.restored = True

    def branch(self) -> Self:
        """Return a cursor that goes on from here by itself."""
        other = copy.copy(self)
        other.latest = copy.copy(self.latest)
        return other


class Cursors:
    """A stream's cursor. A Loader uses that very cursor, and only a second Loader gets another."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor, self._newest, self._had_loader = cursor, cursor, False
        self._loaders: weakref.WeakKeyDictionary[object, Cursor] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursors, (self.own,)

    @property
    def has_loader(self) -> bool:
        return bool(self._loaders)

    @property
    def own(self) -> Cursor:
        """The stream's cursor, which is its Loader's if it has exactly one."""
        if len(theirs := list(self._loaders.values())) == 1:
            self._cursor = theirs[0]
        elif not theirs and self._newest.last_use > self._cursor.last_use:
            self._cursor = self._newest
        return self._cursor

    def attach(self, loader: object) -> Cursor:
        """Return a new Loader's cursor. Loops before the first Loader have used nothing up."""
        if not self._had_loader and (latest := self._cursor.latest):
            self._cursor.seek(latest.start.epoch, None)
        self._had_loader = True
        if not self._loaders:
            self._newest = self.own
        else:  # go on from the latest, even if its Loader is gone
            known = self._cursor, self._newest, *self._loaders.values()
            used = max(known, key=lambda each: each.last_use)
            self._cursor, self._newest = used.branch(), used.branch()
        self._loaders[loader] = self._newest
        return self._newest

    def only(self, method: str) -> Cursor:
        """Return the cursor that a method of the stream means, unless several Loaders have one."""
        if len(self._loaders) > 1:
            gc.collect()  # a Loader that only garbage refers to does not count
        if len(self._loaders) > 1:
            raise UsageError(
                f"This Stream has {len(self._loaders)} Loaders, each with its own position, so "
                f"stream.{method}() could mean any of them. Ask the Loader itself, or give each "
                "Loader its own Stream."
            )
        return self.own
