"""`Stream`: one rank's batches of a dataset, as a PyTorch `IterableDataset`."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, get_worker_info

from shardpipe import system
from shardpipe.dataset.dataset import Dataset
from shardpipe.dataset.mixture import Mixture
from shardpipe.errors import StateError, UsageError
from shardpipe.plan.batches import Layout, Split
from shardpipe.plan.state import Position, dump_state, malformed, parse_state
from shardpipe.stream import misuse, options, planning, ranks
from shardpipe.stream.collate import Collate
from shardpipe.stream.cursor import Cursor
from shardpipe.stream.maker import BatchMaker, ErrorBudget, Lane
from shardpipe.stream.options import Function, whole_number


class Stream(IterableDataset[Any]):
    """This rank's batches, for `Loader` or `DataLoader(stream, batch_size=None)`.

    In an epoch every sample comes once across all ranks, and every rank takes `len(stream)` steps.
    With neither `batch_size` nor `max_batch_length`, it yields single samples.

    Args:
        data: What `open` or `mix` returned.
        batch_size: The most samples in a batch.
        max_batch_length: The most *samples x longest* in a batch, in the dataset's unit.
        length: The index column that `max_batch_length` counts instead.
        shuffle: Whether each epoch has an order of its own.
        shuffle_window: How many bytes are shuffled at a time; None is all. The default is 512 MiB,
            or all for segments.
        seed: Decides the order and every transform's random numbers. The same on all ranks.
        drop_last: Whether to give full batches only.
        split: How ranks share an unshuffled epoch: in turns, or in blocks filled at the end.
        transform: A function from sample to sample, or a list of them.
        collate_fn: A function from a list of samples to a batch; `Collate()` by default.
        max_errors: How many damaged samples are logged and dropped, per rank and epoch.
        rank: The data-parallel rank; by default the process group's, then torchrun's.
        world_size: The number of data-parallel ranks, with the same defaults.
    """

    def __init__(
        self,
        data: Dataset | Mixture,
        *,
        batch_size: int | None = None,
        max_batch_length: float | None = None,
        length: str | None = None,
        shuffle: bool = False,
        shuffle_window: int | Literal["auto"] | str | None = "auto",
        seed: int = 0,
        drop_last: bool = False,
        split: Split = "strided",
        transform: Function | Sequence[Function] | None = None,
        collate_fn: Function | None = None,
        max_errors: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if batch_size is not None:
            batch_size = whole_number("batch_size", batch_size, 1)
        if split not in get_args(Split):
            raise UsageError(f"split is {split!r}. Use 'strided' or 'contiguous'.")
        self._batched = batch_size is not None or max_batch_length is not None
        if collate_fn is not None and not self._batched:
            raise UsageError("collate_fn needs batches. Pass batch_size or max_batch_length too.")
        if length is not None and max_batch_length is None:
            raise UsageError("length names what max_batch_length counts. Pass that too.")
        self._rank = None if rank is None else whole_number("rank", rank, 0)
        self._world = None if world_size is None else whole_number("world_size", world_size, 1)
        if self._rank is not None and self._world is not None:
            ranks.check(self._rank, self._world)
        seed = whole_number("seed", seed, -(1 << 63), (1 << 64) - 1)
        transforms = options.functions("transform", transform)
        (collate,) = options.functions("collate_fn", collate_fn or Collate())

        view, planner, self._identity = planning.make_planner(
            data, shuffle=bool(shuffle), shuffle_window=shuffle_window, seed=seed
        )
        if max_batch_length is not None:
            length = planning.budget_column(view, max_batch_length, length)
            max_batch_length = float(max_batch_length)
        self._layout = Layout(1, batch_size, max_batch_length, length, bool(drop_last), split)
        planner.prepare(self._layout)
        if self._batched and batch_size != 1 and not transforms:
            planning.same_fields(view, collate)
        view.load()
        max_errors = whole_number("max_errors", max_errors, 0)
        self._maker = BatchMaker(
            view, planner, seed, transforms, collate if self._batched else None, max_errors
        )
        self._cursor = Cursor(Position())
        self._moves = self._iterations = 0
        self._progress: Position | None = None  # of the iteration in this process
        self._worker_start: Position | None = None  # restored into this DataLoader worker alone
        self._spawned_from: dict[int, tuple[int, int]] = {}  # that process's rank and world size

    def __getstate__(self) -> dict[str, Any]:
        # A DataLoader worker will have no process group to ask. But the child may also be a rank
        # of `torch.multiprocessing.spawn`, which must find its own place.
        found = {}
        if system.is_spawning():
            with contextlib.suppress(UsageError):  # raised again where the answer is needed
                found[os.getpid()] = ranks.detect()
            world_size = self._world or found.get(os.getpid(), (0, 1))[1]
            misuse.check_callers(batched=False, world_size=world_size)
        return {**self.__dict__, "_spawned_from": found}

    def __len__(self) -> int:
        """The steps in a whole epoch: the same on every rank and in every epoch."""
        return self._steps(self._place()[1])

    @property
    def epoch(self) -> int:
        """The epoch that `iter()` yields."""
        return self._cursor.upcoming.epoch

    def set_epoch(self, epoch: int, step: int | None = None) -> None:
        """Choose the next iteration's epoch, and perhaps its first step. Workers hear of it too.

        Setting the current epoch changes nothing, so it keeps a restored position.
        """
        if position := self._sought(self._cursor.upcoming, epoch, step):
            self._move(position)

    def indices(self, step: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Return the `__index__` and `__filler__` of a step of `self.epoch`, reading no sample."""
        position, lane, stop = self._start(self._cursor.start)
        epoch = self._maker.planner.epoch(lane.epoch, lane.layout, lane.history)
        if not epoch.first <= step < stop:
            raise IndexError(
                f"Epoch {position.epoch} has steps {epoch.first} to {stop - 1}, not {step}."
            )
        planned = epoch.step(lane.rank, step)
        fillers = np.arange(len(planned.positions)) >= planned.real
        return self._maker.view.indices(planned.positions), fillers

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch yielded, as a small dict of JSON's types."""
        in_worker = get_worker_info() is not None
        if not in_worker and self._cursor.in_workers:
            raise UsageError(
                "This Stream runs in DataLoader workers, so it cannot know how many batches have "
                "reached you. Use shardpipe.Loader or StatefulDataLoader and save its state, or "
                "resume with stream.set_epoch(epoch, step=batches_done)."
            )
        state = dump_state(
            self._identity, self._worker_start or self._progress or self._cursor.upcoming
        )
        return state | {"one_worker": True} if in_worker else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next iteration yield what remained, at any world size and batch limits."""
        position = self._restored(state)
        if get_worker_info() is None:
            self._move(position)
        else:
            self._worker_start = position

    def __iter__(self) -> Iterator[Any]:
        misuse.check_callers(batched=self._batched, world_size=self._place()[1].world_size)
        worker = get_worker_info()
        self._progress = None
        if worker is None:
            return self._iterate_here()
        # Workers join at once, so that one which is never asked for a batch has joined too.
        self._iterations += 1
        token = f"{worker.seed - worker.id}/{worker.num_workers}/{self._moves}/{self._iterations}"
        start, self._worker_start = self._worker_start or self._begin(token, worker.id), None
        self._progress = start
        return self._iterate(start, worker.id, worker.num_workers)

    def _iterate_here(self) -> Iterator[Any]:
        self._progress = start = self._begin(None, 0)
        moves = self._moves
        yield from self._iterate(start, 0, 1)
        if moves == self._moves:
            self._progress = Position(start.epoch + 1)

    def _iterate(self, start: Position, worker: int, workers: int) -> Iterator[Any]:
        """Worker w takes every step w past a multiple of `workers`, as DataLoader asks in turn."""
        position, lane, stop = self._start(start)
        maker, moves = self._maker, self._moves
        make = maker.make_here if get_worker_info() is None else maker.make_to_send
        errors = ErrorBudget(maker.max_errors)
        steps = range(position.step + worker, stop, workers)
        for step, made in zip(steps, make(lane, steps), strict=True):
            errors.spend(made.damage)
            if moves == self._moves:
                self._progress = replace(position, step=min(step - worker + workers, stop))
            yield made.batch

    def _begin(self, token: str | None, worker: int) -> Position:
        start, repeated = self._cursor.begin(token, worker)
        if repeated and self._identity.shuffle:
            warnings.warn(
                f"Epoch {start.epoch} of a shuffled Stream starts again, in the same order. Call "
                "stream.set_epoch(epoch) before each epoch, or use shardpipe.Loader.",
                stacklevel=3,
            )
        return start

    def _move(self, position: Position) -> None:
        self._cursor.move(position)
        self._progress = None
        self._moves += 1

    # Positions are values, so that each Loader can keep its own with the methods below.

    def _place(self) -> tuple[int, Layout]:
        """Look the rank up at each use: an answer kept from before the process group is wrong."""
        rank, world = self._rank, self._world
        if rank is None and world == 1:
            rank = 0
        if rank is None or world is None:
            found_rank, found_world = self._spawned_from.get(ranks.trainer_id()) or ranks.detect()
            if rank is None and world != found_world and world is not None:
                raise UsageError(
                    f"world_size={world} is not the job's {found_world}. Pass rank= too."
                )
            rank, world = found_rank if rank is None else rank, world or found_world
        ranks.check(rank, world)
        return rank, replace(self._layout, world_size=world)

    def _steps(self, layout: Layout) -> int:
        steps = self._maker.planner.steps(layout)
        if not steps:
            raise UsageError(
                f"With drop_last=True, {self._identity.samples:,} samples do not make one full batch "
                f"for each of {layout.world_size} ranks. Use smaller batches, or drop_last=False."
            )
        return steps

    def _start(self, position: Position) -> tuple[Position, Lane, int]:
        """Return a position under today's layout, this rank's lane, and where the lane ends."""
        rank, layout = self._place()
        self._steps(layout)
        position = self._maker.planner.resize(position, layout)
        lane = Lane(position.epoch, layout, position.history, rank)
        return position, lane, self._maker.planner.bounds(position)[1]

    def _sought(self, current: Position, epoch: int, step: int | None) -> Position | None:
        """Return where `set_epoch` leads; None if that changes nothing."""
        epoch = whole_number("epoch", epoch, 0)
        if step is None:
            return None if epoch == current.epoch else Position(epoch)
        if epoch == current.epoch and current.history and step:
            position, _, stop = self._start(current)
            first = self._maker.planner.bounds(position)[0]
            return replace(position, step=whole_number("step", step, first, stop))
        layout = self._place()[1]
        step = whole_number("step", step, 0, self._steps(layout))
        return Position(epoch, step, layout if step else None)

    def _restored(self, state: Mapping[str, Any]) -> Position:
        position = parse_state(state, self._identity)
        for layout in (position.layout, *(layout for layout, _ in position.history)):
            if layout is not None and layout.budget is not None:
                planning.budget_column(self._maker.view, layout.budget, layout.length)
        if position.layout is not None:
            first, stop = self._maker.planner.bounds(position)
            if not first <= position.step <= stop:
                raise malformed(f"its step is {position.step:,}, outside {first:,} to {stop:,}")
        if state.get("one_worker") and (
            get_worker_info() is None or position.layout not in (None, self._place()[1])
        ):
            raise StateError(
                f"The state is one StatefulDataLoader worker's, under {position.layout}, and resumes "
                f"only there; this stream has {self._place()[1]}. Resume as it was saved. To change "
                "the world size or batch size, save the state of a shardpipe.Loader."
            )
        return position
