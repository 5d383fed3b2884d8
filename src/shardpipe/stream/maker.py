"""Make one batch: read, decode, transform and collate. Every executor runs this same code."""

import bisect
import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from shardpipe.dataset.reading import Allocate, Reading, has_columns
from shardpipe.dataset.sample import Batching, Context
from shardpipe.dataset.view import View
from shardpipe.errors import DamagedSampleError, UsageError
from shardpipe.plan.batches import Layout
from shardpipe.plan.draws import Ints, derive
from shardpipe.plan.planner import Epoch, Planner, Step
from shardpipe.plan.state import History
from shardpipe.stream import callables
from shardpipe.stream.collate import Collate

STAGES = ("read", "decode", "transform", "collate")
_SAMPLE, _FILLER, _BATCH = 2, 3, 4  # kinds of random keys; the planner has the first two
_READ_BYTES, _READ_STEPS = 2 << 20, 64

log = logging.getLogger("shardpipe")


class Lane(NamedTuple):
    """One rank's part of one epoch."""

    epoch: int
    layout: Layout
    history: History
    rank: int
    unfinished: bool = False  # the trainer's device does the collate's last step


class Made(NamedTuple):
    """A finished batch, and the damaged samples that it lacks."""

    batch: Any
    samples: int
    damage: list[str]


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
        #: Whether batches take more than copying.
        self.computes = bool(transforms) or (collate is not None and not plain)
        self._by_columns = plain and not transforms and has_columns(view)
        sampled = view.sample_bytes(np.arange(0, view.size, 1 + view.size // 256))
        self._sample_bytes = float(sampled.mean())
        self._has_read = False
        self._stretches: list[int] = []
        self._announced: tuple[Lane, int, int] | None = None  # at which step, and up to which

    def make_here(self, lane: Lane, steps: range) -> Iterator[Made]:
        """Make batches in the trainer's own process, just as a worker would."""
        users_collate = self._collate is not None and self._built_in is None
        batches = self.make(lane, steps)
        for _ in steps:
            with contextlib.ExitStack() as stack:
                if self._seed_samples or users_collate:
                    stack.enter_context(callables.generators_kept())
                if self.computes:
                    stack.enter_context(callables.one_thread())
                made = next(batches)
            yield made

    def make(
        self, lane: Lane, steps: range, allocate: Allocate = np.empty, *, look_ahead: bool = True
    ) -> Iterator[Made]:
        """Make batches, putting their large arrays in memory from `allocate`.

        Small batches are read several at a time, since much of a reading's cost is fixed.
        """
        epoch = self.planner.epoch(lane.epoch, lane.layout, lane.history)
        step_bytes = self._sample_bytes * self.planner.size / lane.layout.world_size / epoch.stop
        remote = bool(self.view.prefetch_bytes)
        together = max(1, min(int(_READ_BYTES / step_bytes), _READ_STEPS))
        for first in range(0, len(steps), together):
            started, some = perf_counter(), steps[first : first + together]
            planned = [epoch.step(lane.rank, step) for step in some]
            if some[-1] >= epoch.stop // 2:
                self.planner.plan_ahead(lane.epoch + 1, lane.layout)
            positions = np.concatenate([each.positions for each in planned])
            if remote and not (self._announced and self._announced[0] == lane):
                self.view.prefetch(positions)  # a sample's members together, not one after another
            reading = Reading(self.view, positions, allocate if self._by_columns else np.empty)
            self._spent("read", started)
            parts = reading.split([len(each.positions) for each in planned])
            for step, each, part in zip(some, planned, parts, strict=True):
                made = self._make(lane, step, epoch.stop, each, part, allocate)
                if self._has_last_step and not lane.unfinished:
                    made = made._replace(batch=self.finish(made.batch, allocate))
                yield made
            # Not at once, so that fetching ahead takes neither network nor cores from a first batch.
            if remote and look_ahead and self._has_read:
                self._announce(lane, epoch, some[-1], step_bytes)
            self._has_read = True

    def finish(self, batch: Any, allocate: Allocate = np.empty) -> Any:
        """Do the collate's last step."""
        started = perf_counter()
        batch = self._built_in._on_device(batch, allocate) if self._built_in else batch
        self._spent("collate", started)
        return batch

    def _make(
        self, lane: Lane, step: int, stop: int, planned: Step, reading: Reading, allocate: Allocate
    ) -> Made:
        started, (positions, slots, real) = perf_counter(), planned
        if self._built_in and self._by_columns and (columns := reading.columns()) is not None:
            columns["__filler__"] = torch.from_numpy(np.arange(len(positions)) >= real)
            batch = self._built_in._from_columns(columns, self.view.batching, allocate)
            self._spent("collate", started)
            return Made(batch, len(positions), [])

        batching, progress = dict(self.view.batching), step / stop
        sample_key = derive(self._seed, _SAMPLE, lane.epoch)
        samples, keys = [], []
        for place, sample in self._decode(reading, positions, real):
            started = self._spent("decode", started)
            keys.append(sample["__key__"])
            if sample["__filler__"]:
                seed = derive(self._seed, _FILLER, lane.epoch, lane.rank, step, place)
            else:
                seed = derive(sample_key, int(slots[place]))
            samples.append(self._transform(sample, Context(seed, lane.epoch, progress, batching)))
            started = self._spent("transform", started)
        context = self.batch_context(lane, step, stop, batching)
        batch = self._collated(samples, keys, context, allocate)
        self._spent("collate", started)
        damage = [str(error) for place, error in sorted(reading.damage.items()) if place < real]
        return Made(batch, len(samples), damage)

    def batch_context(
        self, lane: Lane, step: int, stop: int, batching: dict[str, Batching], stage: int = 0
    ) -> Context:
        """Return the context for a function that takes a whole batch."""
        seed = derive(self._seed, _BATCH, lane.epoch, lane.rank, step, stage)
        return Context(seed, lane.epoch, step / stop, batching)

    def _decode(self, reading: Reading, positions: Ints, real: int) -> Iterator[tuple[int, Any]]:
        """Yield the sound samples or, if there is none, the next sound one as a filler."""
        sound = 0
        for place in range(len(positions)):
            if (sample := reading.sample(place)) is not None:
                sample["__filler__"] = place >= real
                sound += 1
                yield place, sample
            elif sum(each < real for each in reading.damage) > self.max_errors:
                raise too_damaged(str(reading.damage[min(reading.damage)]), self.max_errors)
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
        raise DamagedSampleError(f"{reading.damage[0]} No sound sample was found to stand in.")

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

    def _announce(self, lane: Lane, epoch: Epoch, step: int, step_bytes: float) -> None:
        """Tell remote storage what the lane reads next: this stretch of steps, and the one after."""
        view = self.view
        if self._announced is None or self._announced[0] != lane or step < self._announced[1]:
            self._stretches = epoch.stretches(
                lane.rank, max(1, int(view.prefetch_bytes / step_bytes))
            )
            self._announced = lane, step, step + 1
        start, current = self._announced[2], bisect.bisect(self._stretches, step)
        for end in self._stretches[current : current + 2]:
            if start < end:
                view.prefetch(epoch.positions(lane.rank, max(start, step + 1), end))
                start = end
        self._announced = lane, step, start

    def _spent(self, stage: str, since: float) -> float:
        now = perf_counter()
        self.seconds[stage] += now - since
        return now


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
