"""Make one batch: read, decode, transform and collate. Every executor runs this same code."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from shardpipe.dataset.reading import Allocate, Reading, has_columns
from shardpipe.dataset.sample import Batching, Context
from shardpipe.dataset.view import View
from shardpipe.errors import DamagedSampleError, UsageError
from shardpipe.plan.batches import Layout
from shardpipe.plan.draws import derive
from shardpipe.plan.planner import Planner, Step
from shardpipe.plan.state import History
from shardpipe.stream import callables
from shardpipe.stream.collate import Collate, cut
from shardpipe.stream.lookahead import Lookahead
from shardpipe.stream.tensors import pool_small

STAGES = ("read", "decode", "transform", "collate")
_SAMPLE, _FILLER, _BATCH = 2, 3, 4  # kinds of random keys; the planner has the first two
_READ_BYTES, _READ_STEPS = 4 << 20, 64

log = logging.getLogger("shardpipe")


class Lane(NamedTuple):
    """One rank's part of one epoch."""

    epoch: int
    layout: Layout
    history: History
    rank: int
    unfinished: bool = False  # the trainer's device does the collate's last step


class Made(NamedTuple):
    """A batch, and the damaged samples that it lacks."""

    batch: Any
    samples: int
    damage: list[str]
    # Where it starts in arrays that it still shares. One of those is cheaper to hand over than a
    # small tensor for each batch.
    start: int | None = None

    def completed(self) -> "Made":
        """Return the batch as its user gets it."""
        if self.start is not None:
            cut(self.batch, slice(self.start, self.start + self.samples))
        return self


class BatchMaker:
    """Everything about a stream that does not change as it runs. Without `collate`, samples."""

    def __init__(
        self,
        view: View,
        planner: Planner,
        seed: int,
        transforms: Sequence[Callable[[Any], Any]],
        collate: Callable[[Any], Any] | None,
        max_errors: int,
    ) -> None:
        self.view = view
        self.planner = planner
        self.max_errors = max_errors
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self._seed = seed
        self._transforms = list(transforms)
        self._collate = collate
        self._seed_samples = any(map(callables.is_users, transforms))
        # Only the built-in collate may fill reused memory: another might keep what it made.
        plain = isinstance(collate, Collate) and type(collate).__call__ is Collate.__call__
        self._built_in = collate if plain and isinstance(collate, Collate) else None
        self._has_last_step = getattr(type(collate), "_on_device", None) is not Collate._on_device
        own_finish = getattr(type(collate), "_finish", None) is not Collate._finish
        self._reshapes = own_finish or self._has_last_step
        #: Whether batches take more than copying.
        self.computes = bool(transforms) or (collate is not None and not plain)
        self._by_columns = plain and not transforms and has_columns(view)
        sampled = view.sample_bytes(np.arange(0, view.size, 1 + view.size // 256))
        self._sample_bytes = float(sampled.mean())
        self._lookahead = Lookahead(view) if view.prefetch_bytes else None

    def make_here(self, lane: Lane, steps: range) -> Iterator[Made]:
        """Make batches in the trainer's own process, just as a worker would."""
        users_collate = self._collate is not None and self._built_in is None
        batches = map(Made.completed, self.draft(lane, steps, np.empty))
        for _ in steps:
            with contextlib.ExitStack() as stack:
                if self._seed_samples or users_collate:
                    stack.enter_context(callables.generators_kept())
                if self.computes:
                    stack.enter_context(callables.one_thread())
                made = next(batches)
            yield made

    def make_to_send(self, lane: Lane, steps: range) -> Iterator[Made]:
        """Make batches in a worker of a `DataLoader`."""
        for made in map(Made.completed, self.draft(lane, steps, np.empty)):
            yield made._replace(batch=pool_small(made.batch)) if self._built_in else made

    def draft(
        self, lane: Lane, steps: range, allocate: Allocate, *, look_ahead: bool = True
    ) -> Iterator[Made]:
        """Make batches that are yet to be `completed`, with large arrays in memory from `allocate`.

        Small batches are read several at a time, since much of a reading's cost is fixed.
        """
        epoch = self.planner.epoch(lane.epoch, lane.layout, lane.history)
        step_bytes = self._sample_bytes * self.planner.size / lane.layout.world_size / epoch.stop
        together = max(1, min(int(_READ_BYTES / step_bytes), _READ_STEPS))
        last_step = self._has_last_step and not lane.unfinished
        for first in range(0, len(steps), together):
            started, some = perf_counter(), steps[first : first + together]
            planned = [epoch.step(lane.rank, step) for step in some]
            if some[-1] >= epoch.stop // 2:
                self.planner.plan_ahead(lane.epoch + 1, lane.layout)
            positions = np.concatenate([each.positions for each in planned])
            if self._lookahead:
                self._lookahead.before(lane, positions)
            reading = Reading(self.view, positions, allocate if self._by_columns else np.empty)
            started = self._spent("read", started)
            columns = _columns(reading, planned) if self._by_columns else None
            self._spent("decode", started)
            start = 0
            for step, each in zip(some, planned, strict=True):
                run = slice(start, start := start + len(each.positions))
                if columns is None:
                    made = self._from_samples(lane, step, epoch.stop, each, reading, run, allocate)
                else:
                    made = self._from_columns(columns, run, allocate)
                yield made._replace(batch=self.finish(made.batch, allocate)) if last_step else made
            if self._lookahead and look_ahead:
                self._lookahead.after(lane, epoch, lane.rank, some[-1], step_bytes)

    def finish(self, batch: Any, allocate: Allocate = np.empty) -> Any:
        """Do the collate's last step."""
        started = perf_counter()
        batch = self._built_in._on_device(batch, allocate) if self._built_in else batch
        self._spent("collate", started)
        return batch

    def _from_columns(self, columns: dict[str, Any], run: slice, allocate: Allocate) -> Made:
        assert self._built_in is not None
        started, count = perf_counter(), run.stop - run.start
        batch = self._built_in._from_columns(columns, run, self.view.batching, allocate)
        if self._reshapes:
            made = Made(self._built_in._finish(cut(batch, run), allocate), count, [])
        else:
            made = Made(batch, count, [], run.start)
        self._spent("collate", started)
        return made

    def _from_samples(
        self,
        lane: Lane,
        step: int,
        stop: int,
        planned: Step,
        reading: Reading,
        run: slice,
        allocate: Allocate,
    ) -> Made:
        started = perf_counter()
        batching, progress = dict(self.view.batching), step / stop
        sample_key = derive(self._seed, _SAMPLE, lane.epoch)
        samples, keys = [], []
        for place, sample in self._decode(reading, run.start, planned):
            started = self._spent("decode", started)
            keys.append(sample["__key__"])
            if sample["__filler__"]:
                seed = derive(self._seed, _FILLER, lane.epoch, lane.rank, step, place)
            else:
                seed = derive(sample_key, int(planned.slots[place]))
            samples.append(self._transform(sample, Context(seed, lane.epoch, progress, batching)))
            started = self._spent("transform", started)
        context = self.batch_context(lane, step, stop, batching)
        batch = self._collated(samples, keys, context, allocate)
        self._spent("collate", started)
        return Made(batch, len(samples), reading.damage_in(run.start, run.start + planned.real))

    def batch_context(
        self, lane: Lane, step: int, stop: int, batching: dict[str, Batching], stage: int = 0
    ) -> Context:
        """Return the context for a function that takes a whole batch."""
        seed = derive(self._seed, _BATCH, lane.epoch, lane.rank, step, stage)
        return Context(seed, lane.epoch, step / stop, batching)

    def _decode(self, reading: Reading, start: int, planned: Step) -> Iterator[tuple[int, Any]]:
        """Yield the sound samples or, if there is none, the next sound one as a filler."""
        sound, (positions, _, real) = 0, planned
        for place in range(len(positions)):
            if (sample := reading.sample(start + place)) is not None:
                sample["__filler__"] = place >= real
                sound += 1
                yield place, sample
            elif len(damage := reading.damage_in(start, start + real)) > self.max_errors:
                raise too_damaged(damage[0], self.max_errors)
        if sound:
            return
        # Leaps that double soon get clear of a lost shard; the sweep after them misses nothing.
        size = self.view.size
        for distance in (*(1 << n for n in range(size.bit_length())), *range(min(size, 1 << 16))):
            position = (int(positions[0]) + distance) % size
            if (sample := Reading(self.view, np.array([position])).sample(0)) is not None:
                sample["__filler__"] = True
                yield 0, sample
                return
        raise DamagedSampleError(f"{reading.damage[start]} No sound sample was found to stand in.")

    def _transform(self, sample: Any, context: Context) -> Any:
        if not self._transforms:
            return sample
        key = sample["__key__"]
        return callables.call(
            self._apply,
            sample,
            context,
            seed=self._seed_samples,
            describe=lambda: f"The transform failed on sample {key!r}",
        )

    def _apply(self, sample: Any) -> Any:
        for transform in self._transforms:
            sample = transform(sample)
            if sample is None:
                raise UsageError("it returned None. Return the sample; to filter, use where().")
        return sample

    def _collated(
        self, samples: list[Any], keys: list[str], context: Context, allocate: Allocate
    ) -> Any:
        if self._collate is None:
            return samples[0]
        built_in = self._built_in
        return callables.call(
            (lambda each: built_in._from_samples(each, allocate)) if built_in else self._collate,
            samples,
            context,
            seed=built_in is None,
            describe=lambda: (
                f"Collating failed on the batch of {', '.join(map(repr, keys[:4]))}"
                + ", ..." * (len(keys) > 4)
            ),
        )

    def _spent(self, stage: str, since: float) -> float:
        now = perf_counter()
        self.seconds[stage] += now - since
        return now


def _columns(reading: Reading, planned: list[Step]) -> dict[str, Any] | None:
    columns = reading.columns()
    if columns is not None:
        columns["__filler__"] = fillers = np.zeros(len(columns["__key__"]), bool)
        stop = 0
        for positions, _, real in planned:
            stop += len(positions)
            if real < len(positions):
                fillers[stop - len(positions) + real : stop] = True
    return columns


class ErrorBudget:
    """Counts one epoch's damaged samples, in the order of delivery."""

    def __init__(self, max_errors: int) -> None:
        self._max_errors = max_errors
        self._count = 0

    def spend(self, damage: list[str]) -> None:
        """Log dropped samples, or raise if they are too many."""
        for message in damage:
            self._count += 1
            if self._count > self._max_errors:
                raise too_damaged(message, self._max_errors)
            log.warning(
                "Dropped sample %d of %d allowed: %s", self._count, self._max_errors, message
            )


def too_damaged(message: str, max_errors: int) -> DamagedSampleError:
    """Word the error for damage beyond `max_errors`."""
    more = f" This epoch has more damaged samples than max_errors={max_errors}." * bool(max_errors)
    return DamagedSampleError(message + more)
