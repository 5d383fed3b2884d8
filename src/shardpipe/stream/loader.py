"""`Loader`: run a stream ahead of the trainer in worker processes, and keep its place."""

import contextlib
import os
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, Self

import torch
from msgspec.structs import replace

from shardpipe.errors import UsageError
from shardpipe.plan.state import Position, dump_state
from shardpipe.stream import callables, options, ranks
from shardpipe.stream.device import CudaMover, Mover, parse_device
from shardpipe.stream.maker import STAGES, ErrorBudget, Lane, Made
from shardpipe.stream.options import Function, whole_number
from shardpipe.stream.pool import Pool
from shardpipe.stream.stream import Stream


class Loader:
    """The fast way to iterate a `Stream`, and the supported way into trainers.

    It yields the same batches as `DataLoader(stream, batch_size=None)`, and moves to the next
    epoch as it hands over the last one. A batch that you keep is never overwritten. Workers stay
    across epochs, and end with `close()`, with the Loader, or when an epoch is abandoned.

    Args:
        stream: What to iterate. The Loader starts at its epoch, then keeps its own.
        num_workers: Processes; 0 works in this one. By default, this rank's share of the cores.
        device: Where the batches' tensors go.
        device_transform: A function from batch to batch, or a list of them, run after the move.
        prefetch: How many batches each worker makes ahead (more, if they are very cheap).
        multiprocessing_context: "fork", "spawn" or "forkserver". By default the program's choice,
            else fork on Linux.
    """

    def __init__(
        self,
        stream: Stream,
        *,
        num_workers: int | None = None,
        device: str | int | torch.device | None = None,
        device_transform: Function | Sequence[Function] | None = None,
        prefetch: int = 2,
        multiprocessing_context: str | None = None,
    ) -> None:
        if not isinstance(stream, Stream):
            raise UsageError(
                f"Loader takes a Stream, not a {type(stream).__name__}. Use "
                "Loader(Stream(data, batch_size=32))."
            )
        if multiprocessing_context not in (None, "fork", "spawn", "forkserver"):
            raise UsageError("multiprocessing_context must be 'fork', 'spawn' or 'forkserver'.")
        #: The stream.
        self.dataset = stream
        #: The number of worker processes.
        self.num_workers = (
            ranks.default_workers()
            if num_workers is None
            else whole_number("num_workers", num_workers, 0)
        )
        self._device = None if device is None else parse_device(device)
        self._device_transforms = options.functions("device_transform", device_transform)
        self._prefetch = whole_number("prefetch", prefetch, 1, 64)
        self._start_method = multiprocessing_context
        self._position = stream._cursor.upcoming
        self._pending = True  # no iteration has started from `_position` yet
        self._resumed = False
        self._iteration = 0
        self._running = _Running()
        self._counts: Counter[str] = Counter()
        self._seconds: Counter[str] = Counter()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_running": _Running()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """The steps in a whole epoch, even when resuming within one."""
        return len(self.dataset)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._position.epoch

    @property
    def sampler(self) -> "_Sampler":
        """For trainers that call `loader.sampler.set_epoch`. It never rewinds a resumed run."""
        return _Sampler(self)

    def set_epoch(self, epoch: int, step: int | None = None) -> None:
        """Choose the next iteration's epoch, and perhaps its first step.

        Setting the current epoch changes nothing, so it keeps a restored position.
        """
        if position := self.dataset._sought(self._position, epoch, step):
            self._move(position)

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch delivered: small, JSON, the same on all ranks."""
        return dump_state(self.dataset._identity, self._position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next iteration yield what remained, at any world size and batch limits."""
        position = self.dataset._restored(state)
        finished = (
            position.layout and position.step == self.dataset._maker.planner.bounds(position)[1]
        )
        self._move(Position(position.epoch + 1) if finished else position)
        self._resumed = True

    def __iter__(self) -> Iterator[Any]:
        # A generator: the position is read at the first batch, as trainers set it after iter().
        start = self._position if self._pending else Position(self.epoch)
        position, lane, stop = self.dataset._start(start)
        lane = lane._replace(unfinished=self._device is not None and self._device.type != "cpu")
        self._iteration += 1
        iteration, process, finished = self._iteration, os.getpid(), False
        self._position, self._pending = position, False
        errors = ErrorBudget(self.dataset._maker.max_errors)
        try:
            asked = perf_counter()
            if position.step < stop:
                self._prepare(lane, position.step, stop)
            else:
                finished, self._position = True, Position(lane.epoch + 1)
            steps, pool = range(position.step, stop), self._running.pool
            here = self.dataset._maker.make_here(lane, steps)
            for step in steps:
                self._check_current(iteration, process)
                try:
                    made = pool.take() if pool else self._make_here(here)
                finally:  # another thread may have closed or moved it meanwhile
                    self._check_current(iteration, process)
                errors.spend(made.damage)
                # Popped as it is yielded: a name for it here would hold its memory a step longer.
                box = [self._on_device(made.batch, lane, step, stop)]
                self._counts["batches"] += 1
                self._counts["samples"] += made.samples
                self._counts["damaged"] += len(made.damage)
                del made
                finished = step + 1 == stop
                self._position = (
                    Position(lane.epoch + 1) if finished else replace(position, step=step + 1)
                )
                handed = perf_counter()
                self._spend("waited", handed - asked)
                yield box.pop()
                asked = perf_counter()
                self._spend("trainer", asked - handed)
        finally:
            if not finished and iteration == self._iteration:
                self._running.stop()

    def forever(self) -> Iterator[Any]:
        """Yield batches without end, epoch after epoch."""
        while True:
            yield from self

    def stats(self, *, reset: bool = False) -> dict[str, Any]:
        """Return how long the trainer waited, and where the workers' time went, in seconds.

        The figures count from the start, or from the last call with `reset`.
        """
        waited, trainer = float(self._seconds["waited"]), float(self._seconds["trainer"])
        stats = {
            **{name: self._counts[name] for name in ("batches", "samples", "damaged")},
            "num_workers": self.num_workers,
            "wait_seconds": waited,
            "trainer_seconds": trainer,
            "wait_share": waited / (waited + trainer) if waited else 0.0,
            "worker_seconds": {s: float(self._seconds[s]) for s in (*STAGES, "handover", "idle")},
        }
        if reset:
            self._counts.clear()
            self._seconds.clear()
        return stats

    def close(self) -> None:
        """End the workers. Iterating again starts new ones."""
        self._iteration += 1
        self._running.stop()

    def _check_current(self, iteration: int, process: int) -> None:
        if process != os.getpid():  # it would take the parent's batches from the workers
            raise UsageError(
                "This iterator was started before the process forked. Start a new iteration here."
            )
        if iteration != self._iteration:
            raise UsageError(
                "This iterator's Loader was since closed, moved or iterated anew. Start a new "
                "iteration, or use a second Loader for a second one at once."
            ) from None

    def _move(self, position: Position) -> None:
        self._position, self._pending = position, True
        self._iteration += 1

    def _spend(self, what: str, seconds: float) -> None:
        self._seconds[what] += seconds  # type: ignore[assignment]

    def _prepare(self, lane: Lane, step: int, stop: int) -> None:
        if self._running.owner != os.getpid():
            self._running = _Running()
        running, maker = self._running, self.dataset._maker
        if self.num_workers and running.pool is None:
            maker.planner.epoch(lane.epoch, lane.layout, lane.history)  # once, for all workers
            running.pool = Pool(
                maker, self.num_workers, self._prefetch, self._start_method, self._seconds
            )
        if self._device is not None and running.mover is None:
            running.mover = (CudaMover if self._device.type == "cuda" else Mover)(self._device)
            running.release = weakref.finalize(running, _close_mover, running.mover, running.owner)
        if running.pool is not None:
            running.pool.on_slot = running.mover.pin if running.mover else None
            running.pool.begin(lane, step, stop, maker.planner.steps(lane.layout))

    def _make_here(self, batches: Iterator[Made]) -> Made:
        maker = self.dataset._maker
        maker.seconds = dict.fromkeys(STAGES, 0.0)
        made = next(batches)
        self._seconds.update(maker.seconds)
        return made

    def _on_device(self, batch: Any, lane: Lane, step: int, stop: int) -> Any:
        if self._running.mover is not None:
            batch = self._running.mover.move(batch)
        if lane.unfinished:
            batch = self.dataset._maker.finish(batch)
        for stage, function in enumerate(self._device_transforms, 1):
            context = self.dataset._maker.batch_context(lane, step, stop, {}, stage)
            seed = callables.is_users(function)
            with callables.generators_kept() if seed else contextlib.nullcontext():
                batch = callables.call(
                    function,
                    batch,
                    context,
                    seed=seed,
                    describe=lambda: f"device_transform failed at step {step}",
                )
        return batch


class _Running:
    """What a Loader holds only while it runs, and only in the process that started it."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.pool: Pool | None = None
        self.mover: Mover | None = None
        self.release: Any = None

    def stop(self) -> None:
        release, pool = self.release, self.pool
        self.pool = self.mover = self.release = None
        if release is not None:
            release()
        if pool is not None:
            pool.close()


def _close_mover(mover: Mover, owner: int) -> None:
    if os.getpid() == owner:
        mover.close()


class _Sampler:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        # Resumed twice from an epoch's last batch, Lightning counts one epoch too few from then on.
        if not self._loader._resumed or epoch > self._loader.epoch:
            self._loader.set_epoch(epoch)
