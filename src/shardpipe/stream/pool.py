"""The trainer's side of the workers: keep them busy ahead of it, and collect results in order."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import select
import signal
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from shardpipe import system
from shardpipe.errors import UsageError, WorkerError
from shardpipe.stream.handover import FILE_BYTES, SlotReader
from shardpipe.stream.maker import BatchMaker, Lane, Made
from shardpipe.stream.worker import Failure, Task, serve

# Cheap batches travel several to a task, so that waking a process costs little per batch.
_TASK_SECONDS = 0.008
_TASK_BYTES = 5 << 20
_TASK_STEPS = 256
# Once the trainer holds this many slots, further batches are copied out of theirs.
_MOST_HELD = 32
# Each slot's mapping costs the trainer a descriptor.
_MOST_PENDING = 128


class _Worker:
    def __init__(self, maker: BatchMaker, context: Any) -> None:
        self._file = system.SharedFile(FILE_BYTES)
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(maker, theirs, self._file), daemon=True)
        with theirs:
            self.process.start()
        self.free: list[SlotReader] = []
        self.slots = 0
        self.events = select.poll()
        self.events.register(self.connection, select.POLLIN)

    def free_slot(self) -> SlotReader:
        if self.free:
            return self.free.pop()  # the latest, whose pages are the likeliest to be in cache
        self.slots += 1
        return SlotReader(self._file, self.slots - 1)


class Pool:
    """Worker processes that make one lane's batches, then the next epoch's."""

    def __init__(
        self,
        maker: BatchMaker,
        workers: int,
        prefetch: int,
        start_method: str | None,
        seconds: Counter[str],
    ) -> None:
        if multiprocessing.current_process().daemon:
            raise UsageError(
                "This is a daemonic process, such as a worker of a DataLoader or of a "
                "multiprocessing.Pool, and may not start workers of its own. Use num_workers=0."
            )
        #: Called with each slot that has just been read.
        self.on_slot: Callable[[SlotReader], object] | None = None
        self._seconds = seconds
        self._depth = min(workers * prefetch, max(_MOST_PENDING, 2 * workers))
        self._workers: list[_Worker] = []
        self._pending: deque[tuple[Task, _Worker, SlotReader]] = deque()
        self._stale = 0  # how many of the pending tasks nobody wants any more
        self._ready: deque[Made | Failure] = deque()
        self._turn = 0
        self._span = 1
        self._head: tuple[Lane, int] | None = None  # what `take` returns next
        self._tail: tuple[Lane, int] | None = None  # what is asked for next
        self._stop = self._whole_steps = 0
        self._lane: Lane | None = None
        self._cross_epochs = False
        self._local = not maker.view.prefetch_bytes
        self.close = weakref.finalize(
            self, _stop_workers, self._workers, self._pending, os.getpid()
        )
        context = system.process_context(start_method)
        try:
            self._workers.extend(_Worker(maker, context) for _ in range(workers))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            self.close()
            raise UsageError(
                f"Workers that start by {context.get_start_method()} need a transform and collate_fn "
                f"that can be pickled: {error}. Define them at the top level of a module, or pass "
                "multiprocessing_context='fork' or num_workers=0."
            ) from None
        except OSError as error:
            self.close()
            raise WorkerError(f"Cannot start a worker: {error}. Use fewer num_workers.") from None

    def begin(self, lane: Lane, step: int, stop: int, whole_steps: int) -> None:
        """Say what the trainer takes next. Work on anything else is thrown away."""
        # A single pass over remote shards should not pay for an epoch that never comes.
        self._cross_epochs = self._local or self._lane is not None
        if self._head != (lane, step):
            self._stale = len(self._pending)
            self._ready.clear()
            self._head = self._tail = lane, step
        self._lane, self._stop, self._whole_steps = lane, stop, whole_steps

    def take(self) -> Made:
        """Return the next batch, or raise what its worker raised."""
        assert self._head is not None
        while not self._ready:
            self._dispatch()
            self._collect()
        self._dispatch()
        self._head = self._after(*self._head, 1)
        result = self._ready.popleft()
        if isinstance(result, Failure):
            raise result.exception()
        return result.completed()

    def _end_of(self, lane: Lane) -> int:
        return self._stop if lane == self._lane else self._whole_steps

    def _after(self, lane: Lane, step: int, steps: int) -> tuple[Lane, int]:
        if step + steps < self._end_of(lane):
            return lane, step + steps
        return lane._replace(epoch=lane.epoch + 1, history=()), 0

    def _dispatch(self) -> None:
        while len(self._pending) < self._depth:
            assert self._tail is not None and self._lane is not None
            lane, start = self._tail
            if lane.epoch > self._lane.epoch + self._cross_epochs:
                return
            worker = self._workers[self._turn % len(self._workers)]
            slot = worker.free_slot()
            stop = min(start + self._span, self._end_of(lane))
            task = Task(lane, start, stop, slot.number, early=lane != self._lane)
            self._pending.append((task, worker, slot))
            self._tail = self._after(lane, start, stop - start)
            self._turn += 1
            try:
                worker.connection.send_bytes(pickle.dumps(task))
            except OSError:
                raise _died(worker) from None

    def _collect(self) -> None:
        task, worker, slot = self._pending[0]
        try:
            while not worker.events.poll(250):
                if not self.close.alive:  # by another thread
                    raise WorkerError("The Loader's workers were stopped.")
                for each in self._workers:
                    if not each.process.is_alive():
                        raise _died(each)
            (start, stop), seconds = worker.connection.recv()
        except (EOFError, OSError):
            raise _died(worker) from None
        self._pending.popleft()
        if self._stale:
            self._stale -= 1
            worker.free.append(slot)
            return
        self._seconds.update(seconds)
        busy = max(sum(seconds.values()) - seconds["idle"], 1e-6)
        fitting = (task.stop - task.start) * min(_TASK_SECONDS / busy, _TASK_BYTES / stop)
        self._span = max(1, min(int(fitting), 2 * self._span, _TASK_STEPS))
        held = sum(each.slots - len(each.free) for each in self._workers) - len(self._pending)
        release = functools.partial(worker.free.append, slot)
        self._ready.extend(slot.load(start, stop, release, copy=held > _MOST_HELD))
        if self.on_slot:
            self.on_slot(slot)


def _died(worker: _Worker) -> WorkerError:
    worker.process.join(1)
    code = worker.process.exitcode or 0
    how = f"exited with status {code}"
    remedy = "See what it printed above; num_workers=0 runs the same code in this process."
    if code < 0:
        how = f"was killed by {signal.Signals(-code).name}"
    if code == -signal.SIGKILL:
        remedy = "That usually means too little memory: use fewer num_workers or smaller batches."
    return WorkerError(f"The Loader's worker (process {worker.process.pid}) {how}. {remedy}")


def _stop_workers(
    workers: list[_Worker], pending: deque[tuple[Task, _Worker, SlotReader]], owner: int
) -> None:
    if os.getpid() != owner:  # a forked child has let go of its copy of the pool
        return
    for worker in workers:
        worker.process.kill()
    unread = list(pending)  # the trainer's thread may still be taking batches
    for worker in workers:
        worker.process.join()
        # Another thread may have reaped it, and not yet recorded that it has ended.
        with contextlib.suppress(ValueError):
            worker.process.close()
        worker.connection.close()
        for slot in (*worker.free, *(slot for _, each, slot in unread if each is worker)):
            slot.discard()
        worker.free.clear()
    workers.clear()
    pending.clear()
