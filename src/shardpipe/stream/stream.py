"""`Stream`: one rank's batches of a dataset, as a PyTorch `IterableDataset`."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, get_worker_info

from shardpipe import options, system
from shardpipe.dataset.dataset import Dataset
from shardpipe.dataset.mixture import Mixture
from shardpipe.errors import UsageError
from shardpipe.options import Function, whole_number
from shardpipe.plan.batches import Sizing, Split
from shardpipe.plan.state import Position
from shardpipe.stream import dataloader, rates
from shardpipe.stream.agreement import Agreement
from shardpipe.stream.collate import Collate
from shardpipe.stream.cursor import Cursor
from shardpipe.stream.meter import Meter
from shardpipe.stream.pipeline import ErrorBudget, Pipeline
from shardpipe.stream.ranks import Place
from shardpipe.stream.schedule import Lane, Schedule
from shardpipe.stream.stages import Stages, check_same_fields

MAX_VIRTUAL_RANKS = 1 << 16

_MOST_PREFETCH = 16  # the batches that a DataLoader's worker may still make after a `break`


class Stream(IterableDataset[Any]):
    """One rank's batches, with every sample once per epoch across ranks.

    Every rank takes `len(stream)` steps. The stream is an `IterableDataset`: iterate it with
    `Loader`, directly, or with `DataLoader(stream, batch_size=None)`. All three give the same
    batches, though a `DataLoader`'s workers put a batch's tensors under 16 KiB in one storage per
    type. With neither `batch_size` nor `max_batch_length`, the stream yields single samples.

    With the default collate, a batch is a dict of the samples' fields. It also has `__key__`,
    `__index__` (each sample's position in the opened dataset) and `__filler__`, which is true for
    a sample that is repeated only to keep ranks in step or to replace a lost one. A transform that
    builds a new dict must copy these keys if you need them.

    Args:
        data: A `Dataset` or a `Mixture`.
        batch_size: The most samples in a batch. Some batches are smaller, so that all ranks take
            the same number of steps.
        max_batch_length: The limit on a batch's samples times its longest sample, in the dataset's
            unit: seconds, frames or tokens. It counts stored lengths, before any transform. A
            shuffled batch has lengths within 5 % of each other, or further apart where too few
            samples are that close. An unshuffled one takes the next samples as long as they fit.
        length: The index column that `max_batch_length` counts, instead of the dataset's length.
        shuffle: Whether each epoch has a new random order.
        shuffle_window: How much data is shuffled at a time, in bytes or as a size such as "2GB".
            Each window takes blocks of about 1 MiB from all over the dataset, which keeps reads
            large. None shuffles everything at once. The default is 512 MiB, or None for segments.
        seed: Decides the order and the transforms' random numbers. Use the same on every rank.
        drop_last: Whether to yield only full batches. A skipped or damaged sample is then replaced
            by a filler.
        split: How W ranks share an unshuffled epoch of N samples. With "strided", rank r takes
            positions r, r + W and so on. With "contiguous", each rank takes a block of
            ceil(N / W) samples, and short blocks end with fillers.
        transform: A function from sample to sample, or a list of them to run in order. `random`,
            `numpy.random` and torch are seeded for each sample; see also `context`. A transform
            may raise `Skip` to leave its sample out; returning None is an error.
        collate_fn: A function from a list of samples to a batch. The default is `Collate()`.
        batch_transform: A function from batch to batch, or a list of them, run in the worker
            after collating. The random generators are seeded for each batch.
        device_transform: Like `batch_transform`, but run last. It runs on the GPU if a `Loader`
            moves the batches to one, and otherwise in the worker.
        max_errors: How many damaged samples to log and drop before raising, per rank and epoch.
            The count starts again on resuming, and under a `DataLoader` it is per worker. Skips
            and damaged fillers do not count.
        rank: The data-parallel rank. The default is the process group's, or else torchrun's
            `RANK`. It is looked up at each use, so the group may be started later.
        world_size: The number of data-parallel ranks, with the same defaults.
        virtual_ranks: Plan the epoch for this many ranks, and let each real rank take its share of
            them in turn. The world size must divide it. If you accumulate gradients over
            `virtual_ranks // world_size` batches, each optimizer step has the same batches at any
            world size. `len()` and `max_errors` still count per real rank. `shuffle_window` is
            divided among the virtual ranks, so that one rank's cache can hold all their windows;
            by default each gets at least 32 MiB.
        group_by: An index column, or "__source__" in a mixture. All samples of a batch then have
            the same value in it, and samples without a value form one group. Each group's last
            batch may be small, and `drop_last` is refused if a group could never fill a batch.
            Without shuffling, each rank takes a contiguous run of the batches. There may be 65,536
            groups, or fewer if groups times shuffle windows would exceed 2**26.

    Raises:
        ShardpipeError: If the data is empty, an argument does not fit it, or a sample is longer
            than `max_batch_length`. While iterating, if more than `max_errors` samples are damaged
            or a transform raises. That error names the sample, and the transform's own exception
            is its `__cause__`.

    Example:
        >>> stream = sp.Stream(data, batch_size=32, shuffle=True)
        >>> [len(batch["label"]) for batch in stream]
        [32, 32, 32, 4]
        >>> by_length = sp.Stream(data, max_batch_length=200, shuffle=True)
        >>> all(batch["input_ids"].numel() <= 200 for batch in by_length)
        True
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
        batch_transform: Function | Sequence[Function] | None = None,
        device_transform: Function | Sequence[Function] | None = None,
        max_errors: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        virtual_ranks: int | None = None,
        group_by: str | None = None,
    ) -> None:
        if batch_size is not None:
            batch_size = whole_number("batch_size", batch_size, 1)
        if split not in get_args(Split):
            raise UsageError(f"split is {split!r}. Use 'strided' or 'contiguous'.")
        self._batched = batch_size is not None or max_batch_length is not None
        if virtual_ranks is not None:
            virtual_ranks = whole_number("virtual_ranks", virtual_ranks, 1, MAX_VIRTUAL_RANKS)
        on_batches = {
            "group_by": group_by,
            "collate_fn": collate_fn,
            "batch_transform": batch_transform,
            "device_transform": device_transform,
        }
        for name, given in on_batches.items():
            if given is not None and not self._batched:
                raise UsageError(f"{name} needs batches. Pass batch_size or max_batch_length too.")
        if length is not None and max_batch_length is None:
            raise UsageError("length has no effect without max_batch_length. Pass that too.")
        place = Place(rank, world_size)
        seed = whole_number("seed", seed, -(1 << 63), (1 << 64) - 1)
        transforms = options.functions("transform", transform)
        (collate,) = options.functions("collate_fn", collate_fn or Collate())

        sizing = Sizing(1, batch_size, max_batch_length, length, bool(drop_last), split)
        schedule = Schedule(
            data,
            sizing,
            place,
            shuffle=bool(shuffle),
            shuffle_window=shuffle_window,
            seed=seed,
            virtual_ranks=virtual_ranks,
            group_by=group_by,
        )
        if self._batched and batch_size != 1 and not transforms:
            check_same_fields(schedule.view, collate)
        schedule.view.load()
        stages = Stages(
            schedule.view,
            transforms,
            collate if self._batched else None,
            options.functions("batch_transform", batch_transform),
            options.functions("device_transform", device_transform),
        )
        rates.check_index(data, schedule.view, stages, mixes=batch_size != 1 and group_by is None)
        if rank is not None and world_size is not None:
            _ = schedule.sizing  # raises early if the world size does not divide virtual_ranks
        self._schedule = schedule
        self._pipeline = Pipeline(schedule, stages, whole_number("max_errors", max_errors, 0))
        self._cursor = dataloader.SharedCursor(schedule)
        self._loader_cursors: weakref.WeakSet[Cursor] = weakref.WeakSet()
        self._agreement = Agreement(schedule)
        self._agreement.check()

    def __getstate__(self) -> dict[str, Any]:
        if system.is_spawning():  # a spawned worker cannot see this stack, so check it here
            world_size = 1
            with contextlib.suppress(UsageError):  # raised again where the answer is needed
                world_size = self._schedule.sizing.real_ranks
            dataloader.check_callers(batched=False, world_size=world_size)
        return {**self.__dict__, "_loader_cursors": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _loader_cursors=weakref.WeakSet())

    def __len__(self) -> int:
        """Return the steps in a whole epoch, which are the same on every rank and in every epoch."""
        return self._schedule.steps()

    @property
    def epoch(self) -> int:
        """The epoch of the next iteration.

        Unlike a `Loader`'s epoch, it does not advance by itself.
        """
        return self._cursor.upcoming.epoch

    def set_epoch(self, epoch: int, step: int | None = None) -> None:
        """Choose where the next iteration starts.

        This also reaches a `DataLoader`'s persistent workers. Setting the current epoch without a
        step changes nothing, so a restored position is kept. A `Loader` has its own position: call
        `Loader.set_epoch` to move that.

        Args:
            epoch: The epoch, counted from 0.
            step: The step to start at. It applies to the next iteration only.

        Raises:
            ShardpipeError: If the epoch is negative, or the step is outside the epoch.

        Example:
            >>> stream = sp.Stream(data, batch_size=25, shuffle=True)
            >>> stream.set_epoch(3, step=1)
            >>> stream.epoch, sum(1 for _ in stream)
            (3, 3)
        """
        self._agreement.check()
        if position := self._schedule.seek(self._cursor.upcoming, epoch, step):
            self._cursor.move(position)
        self._warn_of_loaders("set_epoch", epoch, step)

    def indices(self, step: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Return a batch's `__index__` and `__filler__` without reading it.

        The two arrays come from the plan of the stream's own epoch, not a `Loader`'s. They do not
        account for samples that turn out to be skipped or damaged.

        Args:
            step: The batch's step in the epoch, counted from 0.

        Raises:
            IndexError: If the epoch has no such step.

        Example:
            >>> stream = sp.Stream(data, batch_size=4, rank=1, world_size=2)
            >>> indices, fillers = stream.indices(0)
            >>> indices.tolist()
            [1, 3, 5, 7]
        """
        with self._cursor.start() as start:
            position = start.position
        lane = self._schedule.start(position)[1]
        if not lane.first <= step < lane.stop:
            raise IndexError(
                f"Epoch {lane.epoch} has steps {lane.first} to {lane.stop - 1}, not {step}."
            )
        planned = self._schedule.plan(lane).step(*lane.virtual(step))
        fillers = np.arange(len(planned.positions)) >= planned.real
        return self._schedule.view.indices(planned.positions), fillers

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch yielded.

        It is a small dict that JSON can store. A `Loader` has its own position: call
        `Loader.state_dict` to save that.

        Raises:
            ShardpipeError: If the stream runs in a plain `DataLoader`'s workers, where it cannot
                know which batches were delivered. Use `Loader` or `StatefulDataLoader`.

        Example:
            >>> stream = sp.Stream(data, batch_size=25)
            >>> first = next(iter(stream))
            >>> stream.state_dict()["step"]
            1
        """
        state = self._cursor.state()
        self._warn_of_loaders("state_dict", state["epoch"], state["step"])
        return state

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Resume, at any world size and batch size.

        Args:
            state: What `state_dict` returned, on any rank.
            strict: If false, a state from between two epochs gives its epoch even if the data or
                options differ.

        Raises:
            ShardpipeError: If the state does not fit this stream; see `Loader.load_state_dict`.

        Example:
            >>> stream = sp.Stream(data, batch_size=60)
            >>> first = next(iter(stream))
            >>> resumed = sp.Stream(data, batch_size=20)
            >>> resumed.load_state_dict(stream.state_dict())
            >>> [len(batch["label"]) for batch in resumed]
            [20, 20]
        """
        self._cursor.restore(state, strict=strict)
        self._warn_of_loaders("load_state_dict", state["epoch"], state["step"])

    def __iter__(self) -> Iterator[Any]:
        dataloader.check_callers(batched=self._batched, world_size=self._schedule.sizing.real_ranks)
        self._agreement.check()
        worker = get_worker_info()
        if worker is None:
            self._cursor.reach(None)
            return self._iterate_here()
        # Begin now and not at the first batch, because a worker may never be asked for one.
        return self._iterate(*self._begin(), worker.id, worker.num_workers)

    def _iterate_here(self) -> Iterator[Any]:
        # Read the position at the first batch, because some trainers set it after iter().
        first, lane = self._begin()
        turn = self._cursor.turn
        yield from self._iterate(first, lane, 0, 1)
        if turn == self._cursor.turn:
            self._cursor.reach(Position(lane.epoch + 1, sources=lane.sources))

    def _begin(self) -> tuple[int, Lane]:
        self._schedule.place.warn_if_unsplit()
        position, lane, earlier = self._cursor.begin()
        if earlier and self._schedule.identity.shuffle:
            warnings.warn(
                f"Epoch {lane.epoch} of a shuffled Stream starts again, in the same order. Call "
                "stream.set_epoch(epoch) before each epoch, or use shardpipe.Loader.",
                stacklevel=3,
            )
        return position.step, lane

    def _iterate(self, first: int, lane: Lane, worker: int, workers: int) -> Iterator[Any]:
        """Yield every `workers`-th batch, because a DataLoader asks its workers in turn."""
        pipeline, turn, in_worker = self._pipeline, self._cursor.turn, bool(get_worker_info())
        errors = ErrorBudget(pipeline.max_errors)
        steps = range(first + worker, lane.stop, workers)
        results = (pipeline.run if in_worker else pipeline.run_here)(lane, steps, Meter())
        pooled = in_worker and pipeline.stages.takes_columns
        # A position set by halfway, in an epoch that still runs to its end, was not set after a `break`.
        halfway = steps[len(steps) // 2] if in_worker and len(steps) > 2 * _MOST_PREFETCH else None
        too_late = False
        for step, result in zip(steps, results, strict=True):
            errors.spend(result.damage)
            too_late |= step == halfway and self._cursor.was_moved()
            if turn == self._cursor.turn:
                self._cursor.reach_step(min(step - worker + workers, lane.stop))
            yield dataloader.pool_small(result.batch) if pooled else result.batch
        if too_late:
            warnings.warn(
                f"The Stream's position was set after DataLoader's workers had begun epoch "
                f"{lane.epoch}, so ranks may have read different epochs. Call set_epoch and "
                "load_state_dict before iter(), or use shardpipe.Loader.",
                stacklevel=1,
            )

    def _warn_of_loaders(self, method: str, epoch: int, step: int | None) -> None:
        """Warn if the call was probably meant for a Loader, whose own position differs."""
        for cursor in [] if get_worker_info() else list(self._loader_cursors):
            theirs = cursor.position
            if theirs.epoch != epoch or step not in (None, theirs.step):
                warnings.warn(
                    f"stream.{method}() applies only to the Stream's own position. A Loader of this "
                    f"Stream keeps its own, and is at epoch {theirs.epoch}, step {theirs.step}. "
                    f"Call loader.{method}() instead.",
                    stacklevel=3,
                )
                return


def attach(stream: Stream) -> tuple[Pipeline, Agreement, Cursor]:
    """Return what a new `Loader` needs, with a cursor of its own at the stream's position."""
    cursor = Cursor(stream._schedule, stream._cursor.upcoming)  # noqa: SLF001
    stream._loader_cursors.add(cursor)  # noqa: SLF001
    return stream._pipeline, stream._agreement, cursor  # noqa: SLF001
